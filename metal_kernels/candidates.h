// The best entry of a row, as a fold: the largest key, and of equal keys the earliest.
#pragma once

#include "group.h"

namespace mi {

template <typename Key>
struct Best {
  using State = Candidate<Key>;
  // Every entry beats this one.
  static inline State none() { return {0, ~0U}; }
  static inline bool beats(State a, State b) {
    return a.key > b.key || (a.key == b.key && a.position < b.position);
  }
  static inline State combine(State a, State b) { return beats(b, a) ? b : a; }
};

template <>
inline Candidate<uint> simd_fold<Best<uint>>(Candidate<uint> mine) {
  uint key = simd_max(mine.key);
  return {key, simd_min(mine.key == key ? mine.position : ~0U)};
}

template <>
inline Candidate<ulong> simd_fold<Best<ulong>>(Candidate<ulong> mine) {
  uint high = simd_max(uint(mine.key >> 32));
  Candidate<uint> low = Best<uint>::none();
  if (uint(mine.key >> 32) == high) low = {uint(mine.key), mine.position};
  low = simd_fold<Best<uint>>(low);
  return {ulong(high) << 32 | low.key, low.position};
}

}  // namespace mi
