// Copying many rows of one size, for Gather and Scatter.
#pragma once

#include "cpu/kernels/vector.h"
#include "cpu/tuning.h"

namespace mi::cpu::MI_LEVEL {

// Calls f(copy), where copy(to, from) is a memcpy of `bytes` bytes. The way of copying is chosen
// here, once, so that the loop in `f` neither branches on the size nor, for short rows, calls.
template <typename F>
MI_FUNC void with_row_copy(int64_t bytes, F f) {
  auto both_ends = [=]<int kSize>(std::integral_constant<int, kSize>) MI_INLINE {
    f([=](void* to, const void* from) MI_INLINE { copy_both_ends(to, from, bytes, kSize); });
  };
  if (bytes > tuning::kMaxInlineCopyBytes || bytes < 4) {
    f([=](void* to, const void* from) MI_INLINE { std::memcpy(to, from, bytes); });
  } else if (bytes > 64) {
    f([=](void* to, const void* from) MI_INLINE {
      auto move = [=](int64_t i) MI_INLINE {
        store<uint8_t>(static_cast<uint8_t*>(to) + i,
                       load<uint8_t>(static_cast<const uint8_t*>(from) + i));
      };
      for (int64_t i = 0; i < bytes - kVectorBytes; i += kVectorBytes) move(i);
      move(bytes - kVectorBytes);
    });
  } else if (bytes > 32) {
    both_ends(std::integral_constant<int, 32>());
  } else if (bytes == 16) {
    f([](void* to, const void* from) MI_INLINE { std::memcpy(to, from, 16); });
  } else if (bytes > 16) {
    both_ends(std::integral_constant<int, 16>());
  } else if (bytes >= 8) {
    both_ends(std::integral_constant<int, 8>());
  } else {
    both_ends(std::integral_constant<int, 4>());
  }
}

}  // namespace mi::cpu::MI_LEVEL
