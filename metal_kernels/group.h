// Scans and sums across a simdgroup and across a threadgroup. All of its threads must call them
// together.
#pragma once

#include "grid.h"
#include "shared/scaled.h"

namespace mi {

// Metal shuffles nothing wider than 32 bits, so larger values go a field at a time.
template <typename T>
struct Shuffle {
  static inline T from(T value, ushort lane) { return simd_shuffle(value, lane); }
};

template <>
struct Shuffle<ulong> {
  static inline ulong from(ulong value, ushort lane) {
    uint high = simd_shuffle(uint(value >> 32), lane);
    return ulong(high) << 32 | simd_shuffle(uint(value), lane);
  }
};

template <>
struct Shuffle<long> {
  static inline long from(long value, ushort lane) {
    return long(Shuffle<ulong>::from(ulong(value), lane));
  }
};

template <>
struct Shuffle<Complex> {
  static inline Complex from(Complex value, ushort lane) {
    return {simd_shuffle(value.re, lane), simd_shuffle(value.im, lane)};
  }
};

template <typename V>
struct Shuffle<Scaled<V>> {
  static inline Scaled<V> from(Scaled<V> value, ushort lane) {
    return {Shuffle<V>::from(value.mantissa, lane), simd_shuffle(value.exponent, lane)};
  }
};

template <typename A, typename B>
struct Shuffle<Pair<A, B>> {
  static inline Pair<A, B> from(Pair<A, B> value, ushort lane) {
    return {Shuffle<A>::from(value.first, lane), Shuffle<B>::from(value.second, lane)};
  }
};

// The fold of this lane's state and those of the lanes below it. Each round doubles the blocks of
// lanes that are scanned, by combining the total of a lower block with every state of the block
// above. Unlike a shift by 1, 2, 4 and so on, this nests sums as scan.metal needs.
template <typename Op>
inline typename Op::State simd_scan(typename Op::State state, uint lane) {
  for (uint size = 1; size < kSimdWidth; size *= 2) {
    uint last_below = ((lane & ~(size - 1)) - 1) % kSimdWidth;
    typename Op::State below = Shuffle<typename Op::State>::from(state, ushort(last_below));
    if ((lane & size) != 0) state = Op::combine(below, state);
  }
  return state;
}

// Folds of the threads' states: exclusive, inclusive, and of all. Each thread's `before` is exactly
// the `through` of the one below.
template <typename State>
struct Prefix {
  State before;
  State through;
  State total;
};

// `empty` is the first thread's `before`. `totals` is scratch with kSimdgroups entries.
template <typename Op>
inline Prefix<typename Op::State> group_scan(typename Op::State state, typename Op::State empty,
                                             threadgroup typename Op::State* totals, uint tid) {
  using State = typename Op::State;
  uint lane = tid % kSimdWidth;
  uint simdgroup = tid / kSimdWidth;
  state = simd_scan<Op>(state, lane);
  State below = Shuffle<State>::from(state, ushort((lane - 1) % kSimdWidth));
  if (lane == kSimdWidth - 1) totals[simdgroup] = state;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  State total = totals[0];
  State earlier = total;
  for (uint i = 1; i < kSimdgroups; ++i) {
    if (i == simdgroup) earlier = total;
    State next = totals[i];
    total = Op::combine(total, next);
  }
  // The next call writes `totals` again.
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (simdgroup == 0) {
    if (lane == 0) below = empty;
    return {below, state, total};
  }
  State before = earlier;
  if (lane > 0) before = Op::combine(earlier, below);
  return {before, Op::combine(earlier, state), total};
}

template <typename T>
inline Prefix<T> group_sum(T value, threadgroup T* totals, uint tid) {
  return group_scan<Sum<T>>(value, T(0), totals, tid);
}

// Only the total, for which Metal has simd_sum.
inline uint group_count(uint count, threadgroup uint* totals, uint tid) {
  count = simd_sum(count);
  if (tid % kSimdWidth == 0) totals[tid / kSimdWidth] = count;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  uint total = 0;
  for (uint i = 0; i < kSimdgroups; ++i) total += totals[i];
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return total;
}

// The sum of the first `count` of `values`.
template <typename T>
inline T sum_of(const device T* values, long count, threadgroup T* totals, uint tid) {
  T sum = 0;
  for (long i = tid; i < count; i += kThreads) sum += values[i];
  return group_sum(sum, totals, tid).total;
}

}  // namespace mi
