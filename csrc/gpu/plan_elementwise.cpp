// Select, Binary, Arange and RunStarts. Arange is in elementwise.metal, and the others have files
// of their own.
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

void add(Planner& planner, const BinaryJob& job) {
  require_supported(job.out);
  if (job.out.size() == 0) return;
  BinaryArgs args{.lines = elementwise_args<operand::binary::kOperandCount>(job.operands()),
                  .function = job.function};
  planner.per_thread("binary", "binary_runs", args.lines.count * args.lines.pieces)
      .output(0, job.out)
      .input(1, job.x)
      .input(2, job.y)
      .constants(3, args);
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

void add(Planner& planner, const RunStartsJob& job) {
  require_supported(job.x);
  if (job.out.size() == 0) return;
  auto args =
      line_args<operand::run_starts::kOperandCount>(job.operands(), lines_of(job.operands()));
  planner.per_thread("run_starts", "flag_run_starts", args.count * args.pieces)
      .output(0, job.out)
      .input(1, job.x)
      .constants(2, args);
}

}  // namespace mi::gpu
