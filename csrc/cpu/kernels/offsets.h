#pragma once

#include "cpu/kernels/kernels.h"

namespace mi::cpu::MI_LEVEL {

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

}  // namespace mi::cpu::MI_LEVEL
