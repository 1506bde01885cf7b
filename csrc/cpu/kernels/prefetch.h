// Asks for memory ahead of the loops that jump about in it.
#pragma once

#include "cpu/kernels/vector.h"

namespace mi::cpu::MI_LEVEL {

// How far ahead of use a row is requested from memory, and how much of it.
inline constexpr int64_t kRowsAhead = 16;
inline constexpr int64_t kPrefetchBytes = 256;

// A prefetch cannot fault, so `location` may be anything, even kNowhere.
template <typename T>
MI_FUNC void prefetch(const T* items, int64_t location, int64_t further_bytes = 0) {
  __builtin_prefetch(
      reinterpret_cast<void*>(uintptr_t(items) + uintptr_t(location) * sizeof(T) + further_bytes));
}

template <typename T>
MI_FUNC void prefetch_row(const T* items, int64_t location, int64_t columns) {
  int64_t bytes = std::min<int64_t>(columns * sizeof(T), kPrefetchBytes);
  prefetch(items, location);
  if (bytes <= 16) return;
  for (int64_t i = 64; i < bytes; i += 64) prefetch(items, location, i);
  prefetch(items, location, bytes - 1);
}

// Calls body(i) for each i in [0, count), and per_line(i) whenever i passes a multiple of 16.
template <typename F, typename G>
MI_FUNC void for_elements(int64_t count, F body, G per_line) {
  int64_t i = 0;
  for (; i + 16 <= count; i += 16) {
    per_line(i);
#pragma GCC unroll 16
    for (int j = 0; j < 16; ++j) body(i + j);
  }
  for (; i < count; ++i) body(i);
}

// Memory that the next tile will read in one go, and that is better fetched beside this one's work.
struct Upcoming {
  const char* start = nullptr;
  int64_t entry_bytes = 0;

  MI_FUNC void fetch(int64_t entry) const {
    prefetch(start, entry * entry_bytes);
    if (entry_bytes > 4) prefetch(start, entry * entry_bytes, 64);
  }
};

}  // namespace mi::cpu::MI_LEVEL
