// Transposing squares of elements in registers.
#pragma once

#include "cpu/kernels/vector.h"
#include "cpu/tuning.h"

namespace mi::cpu::MI_LEVEL {

template <typename Bits>
inline constexpr int kSquareSide = std::min(kLanes<Bits>, tuning::kMaxSquareSide);

// Lanes from kFirst on, taken from the two vectors in turn.
template <int kFirst, typename V>
MI_FUNC V interleave(V even, V odd) {
  constexpr int kCount = sizeof(V) / sizeof(even[0]);
  return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) MI_INLINE {
    return rearrange<(kFirst + kIndex / 2 + kIndex % 2 * kCount)...>(even, odd);
  }(std::make_integer_sequence<int, kCount>());
}

template <typename Bits>
struct Square {
  static constexpr int kCount = kSquareSide<Bits>;
  using Row = Pack<Bits, kCount>;
  Row rows[kCount];

  // The transpose of the square at `from`, whose rows lie `step` apart.
  MI_FUNC Square(const Bits* from, int64_t step) {
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) std::memcpy(rows + i, from + i * step, sizeof(Row));
    // Each round interleaves the upper half of the rows with the lower half, which rotates the bits
    // of an element's index (row, column) by one. After log2(kCount) rounds the two have swapped.
#pragma GCC unroll 4
    for (int round = 1; round < kCount; round *= 2) {
      Row mixed[kCount];
#pragma GCC unroll 8
      for (int i = 0; i < kCount / 2; ++i) {
        mixed[2 * i] = interleave<0>(rows[i], rows[i + kCount / 2]);
        mixed[2 * i + 1] = interleave<kCount / 2>(rows[i], rows[i + kCount / 2]);
      }
#pragma GCC unroll 16
      for (int i = 0; i < kCount; ++i) rows[i] = mixed[i];
    }
  }

  MI_FUNC void store(Bits* to, int64_t step) const {
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) std::memcpy(to + i * step, rows + i, sizeof(Row));
  }
};

}  // namespace mi::cpu::MI_LEVEL
