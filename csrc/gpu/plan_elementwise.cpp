// Select and Arange. See select.metal and elementwise.metal.
#include <bit>

#include "gpu/planner.h"

namespace mi::gpu {

void add(Planner& planner, const SelectJob& job) {
  require_supported(job.out);
  if (job.out.size() == 0) return;
  SelectArgs args = elementwise_args<operand::select::kOperandCount>(job.operands());
  // This kernel's piece is one vector, and not a run.
  args.pieces = ceil_div(args.length, kVectorBytes / job.out.width());
  planner.per_thread("select", "select_pieces", args.count * args.pieces)
      .output(0, job.out)
      .input(1, job.condition)
      .input(2, job.x)
      .input(3, job.y)
      .constants(4, args);
}

void add(Planner& planner, const ArangeJob& job) {
  require_supported(job.out);
  auto without_doubles = [&](uint64_t bits) -> uint64_t {
    if (!is_inexact(job.out.type)) return bits;
    return std::bit_cast<uint32_t>(float(std::bit_cast<double>(bits)));
  };
  ArangeArgs args{.size = job.out.size(),
                  .start = without_doubles(job.start),
                  .step = without_doubles(job.step),
                  .type = job.out.type};
  planner.per_quad("elementwise", "count_up", args.size).output(0, job.out).constants(1, args);
}

}  // namespace mi::gpu
