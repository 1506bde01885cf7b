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

// For rows of one size. Narrow rows are soon done, so they are asked for more rows ahead.
struct RowPrefetcher {
  explicit RowPrefetcher(int64_t row_bytes)
      : bytes(std::min(row_bytes, tuning::kMaxPrefetchBytes)),
        rows_ahead(tuning::kBytesAhead / std::max<int64_t>(bytes, kCacheLineBytes)) {}

  template <typename T>
  MI_FUNC void fetch(const T* items, int64_t location) const {
    prefetch(items, location);
    if (bytes <= tuning::kMaxSinglePrefetchBytes) return;
    for (int64_t i = kCacheLineBytes; i < bytes; i += kCacheLineBytes) prefetch(items, location, i);
    prefetch(items, location, bytes - 1);
  }

  const int64_t bytes, rows_ahead;
};

// A cache line holds this many entries of 4 bytes.
inline constexpr int kEntriesPerFetch = kCacheLineBytes / 4;

// Calls fetch(i) for each whole group of kEntriesPerFetch entries, and then body(i) for every kStep
// of them. Returns how many entries that covers.
template <int kStep, typename F, typename G>
MI_FUNC int64_t for_groups_prefetching(int64_t count, F body, G fetch) {
  static_assert(kEntriesPerFetch % kStep == 0);
  int64_t i = 0;
  for (; i + kEntriesPerFetch <= count; i += kEntriesPerFetch) {
    fetch(i);
#pragma GCC unroll 16
    for (int j = 0; j < kEntriesPerFetch; j += kStep) body(i + j);
  }
  return i;
}

// The same for single entries, including those after the last whole group.
template <typename F, typename G>
MI_FUNC void for_each_prefetching(int64_t count, F body, G fetch) {
  for (int64_t i = for_groups_prefetching<1>(count, body, fetch); i < count; ++i) body(i);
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

  // The same for entries of any size.
  MI_FUNC void fetch_rows(int64_t entry) const {
    for (int64_t i = 0; i < kEntriesPerFetch * entry_bytes; i += kCacheLineBytes)
      prefetch(start, entry * entry_bytes, i);
  }
};

}  // namespace mi::cpu::MI_LEVEL
