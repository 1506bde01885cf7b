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

template <typename Key>
struct Shuffle<Candidate<Key>> {
  static inline Candidate<Key> from(Candidate<Key> best, ushort lane) {
    return {Shuffle<Key>::from(best.key, lane), simd_shuffle(best.position, lane)};
  }
};

}  // namespace mi
