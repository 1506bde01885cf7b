#include "cpu/kernels/kernels.h"

#include "cpu/levels.h"

namespace mi::cpu::MI_LEVEL {

namespace {

bool run_any(const Job& job) {
  return std::visit([](const auto& kind) { return run(kind); }, job);
}

int64_t integer_at(const Tensor& tensor, int64_t position) {
  int64_t unused;
  return read_one<int64_t>(Reader(tensor).line(position, 1, &unused));
}

}  // namespace

extern const Kernels kKernels;
const Kernels kKernels = {.run = run_any,
                          .first_bad_index = first_bad_index,
                          .first_bad_offset = first_bad_offset,
                          .first_bad_row = first_bad_row,
                          .integer_at = integer_at};

}  // namespace mi::cpu::MI_LEVEL
