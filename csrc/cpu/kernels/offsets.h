// Checking and searching the offsets that bound segments.
#pragma once

#include "cpu/kernels/kernels.h"

namespace mi::cpu::MI_LEVEL {

// The lines of `offsets`, leaving out the copies that broadcasting made.
inline Space distinct_lines(const Tensor& offsets) {
  Space lines = lines_of({&offsets});
  std::erase_if(lines, [](const Dim& dim) { return dim.size > 0 && dim.step[0] == 0; });
  return lines;
}

// If an offset is invalid, fills `out` with `bits` and returns true.
inline bool fill_if_bad(const Tensor& offsets, int64_t limit, const Tensor& out, uint64_t bits) {
  bool is_bad = first_bad_offset(offsets, limit) >= 0;
  if (is_bad) fill_line(out.data, out.width(), bits, out.size());
  return is_bad;
}

// How many of the first `count` offsets are at most `entry`.
inline int64_t offsets_up_to(Line offsets, int64_t count, int64_t entry) {
  int64_t low = 0, high = count;
  while (low < high) {
    int64_t middle = (low + high) / 2;
    if (read_one<int64_t>(offsets.from(middle)) <= entry) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// Lists the segment of each entry in [begin, end), as a SegmentIdsJob does. The offsets are valid.
void find_segments(Line offsets, int64_t offset_count, int64_t begin, int64_t end, int32_t* ids);

}  // namespace mi::cpu::MI_LEVEL
