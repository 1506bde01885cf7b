// RunStarts. Elements are equal where their keys are, except for NaNs.
#include "cpu/kernels/keys.h"

namespace mi::cpu::MI_LEVEL {

namespace {

// Flags `count` elements, which follow the one at `before`.
template <typename Key>
void flag_changes(Line before, int64_t count, uint8_t* flags) {
  Buffer<Key> keys;
  read_keys<Key>(before, count + 1, /*flip=*/0, keys);
  const bool has_nans = is_inexact(before.type);
  for (int64_t i = 0; i < count; ++i) {
    Key key = keys.items[i + 1];
    flags[i] = (key != keys.items[i]) | (has_nans & (key == ~Key(0)));
  }
}

}  // namespace

bool run(const RunStartsJob& job) {
  using namespace operand::run_starts;
  int64_t size = job.out.size();
  if (size == 0) return false;
  Space lines = lines_of(job.operands());
  auto flag = with_key_type(job.x.type, []<typename Key>(Key) { return flag_changes<Key>; });
  parallel_ranges(size, tuning::kReadKeyCost * size, [&](int64_t first, int64_t last) {
    for_line_parts(lines, job.out.length(), first, last, [&](auto& line, int64_t i, int64_t end) {
      uint8_t* flags = reinterpret_cast<uint8_t*>(job.out.at(line[kOut]));
      if (i == 0) flags[i++] = 1;
      for (; i < end; i += kBlock)
        flag(line_at(job.x, line[kX]).from(i - 1), std::min(kBlock, end - i), flags + i);
    });
  });
  return false;
}

}  // namespace mi::cpu::MI_LEVEL
