// Copying many rows of one size, for Gather and Scatter.
#pragma once

#include "cpu/kernels/prefetch.h"

namespace mi::cpu::MI_LEVEL {

MI_FUNC void move_vector(void* to, const void* from, int64_t offset) {
  store<uint8_t>(static_cast<uint8_t*>(to) + offset,
                 load<uint8_t>(static_cast<const uint8_t*>(from) + offset));
}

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
      for (int64_t i = 0; i < bytes - kVectorBytes; i += kVectorBytes) move_vector(to, from, i);
      move_vector(to, from, bytes - kVectorBytes);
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

// Copies a row of at least one cache line, and all but its ends to whole lines. With each line, it
// asks for the same part of the row at `later` in `rows`, and for a line that is soon written.
template <typename T>
MI_FUNC void copy_and_prefetch(T* to, const T* from, int64_t bytes, const T* rows, int64_t later) {
  auto move = [=](int64_t i) MI_INLINE {
    prefetch(rows, later, i);
    prefetch(to, 0, i + tuning::kStreamBytesAhead);
    for (int j = 0; j < kCacheLineBytes; j += kVectorBytes) move_vector(to, from, i + j);
  };
  move(0);
  int64_t last = bytes - kCacheLineBytes;
  for (int64_t i = kCacheLineBytes - uintptr_t(to) % kCacheLineBytes; i < last;
       i += kCacheLineBytes)
    move(i);
  move(last);
  prefetch(rows, later, bytes - 1);
}

}  // namespace mi::cpu::MI_LEVEL
