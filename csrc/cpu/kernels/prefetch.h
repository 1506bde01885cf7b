// Asks for memory ahead of the loops that jump about in it.
#pragma once

#include "cpu/kernels/vector.h"
#include "cpu/tuning.h"

namespace mi::cpu::MI_LEVEL {

// A prefetch cannot fault, so `location` may be anything, even kNowhere.
template <typename T>
MI_FUNC void prefetch(const T* items, int64_t location, int64_t further_bytes = 0) {
  __builtin_prefetch(
      reinterpret_cast<void*>(uintptr_t(items) + uintptr_t(location) * sizeof(T) + further_bytes));
}

template <typename T>
MI_FUNC void prefetch_row(const T* items, int64_t location, int64_t columns) {
  int64_t bytes = std::min<int64_t>(columns * sizeof(T), tuning::kMaxPrefetchBytes);
  prefetch(items, location);
  if (bytes <= tuning::kMaxSinglePrefetchBytes) return;
  for (int64_t i = kCacheLineBytes; i < bytes; i += kCacheLineBytes) prefetch(items, location, i);
  prefetch(items, location, bytes - 1);
}

// A cache line holds this many entries of 4 bytes.
inline constexpr int kEntriesPerFetch = kCacheLineBytes / 4;

// Calls body(i) for each i in [0, count), and fetch(i) before each whole group of kEntriesPerFetch.
template <typename F, typename G>
MI_FUNC void for_each_prefetching(int64_t count, F body, G fetch) {
  int64_t i = 0;
  for (; i + kEntriesPerFetch <= count; i += kEntriesPerFetch) {
    fetch(i);
#pragma GCC unroll 16
    for (int j = 0; j < kEntriesPerFetch; ++j) body(i + j);
  }
  for (; i < count; ++i) body(i);
}

// An array that the next tile will read. It is prefetched bit by bit during this tile's work.
struct Upcoming {
  const char* start = nullptr;
  int64_t entry_bytes = 0;

  // Prefetches kEntriesPerFetch entries, from `entry` on.
  MI_FUNC void fetch(int64_t entry) const {
    prefetch(start, entry * entry_bytes);
    if (entry_bytes > 4) prefetch(start, entry * entry_bytes, kCacheLineBytes);
  }
};

}  // namespace mi::cpu::MI_LEVEL
