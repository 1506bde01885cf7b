// Scans and sums across a simdgroup and across a threadgroup. All of its threads must call them
// together.
#pragma once

#include "grid.h"
#include "shared/scaled.h"

namespace mi {

// The lane from which each takes a value: the one below it, or the one whose number differs in the
// bits of `flipped`. Apple's GPUs take many times longer to shuffle from a lane that is computed.
struct Partner {
  bool is_below;
  ushort flipped;
};
inline Partner lane_below() { return {true, 0}; }
inline Partner lane_across(uint flipped) { return {false, ushort(flipped)}; }

template <typename T>
struct Shuffle {
  static inline T from(T value, Partner partner) {
    return partner.is_below ? simd_shuffle_up(value, ushort(1))
                            : simd_shuffle_xor(value, partner.flipped);
  }
};

template <typename T>
inline T shuffled(T value, Partner partner) {
  return Shuffle<T>::from(value, partner);
}

// Metal shuffles nothing wider than 32 bits, so larger values go a field at a time.
template <>
struct Shuffle<ulong> {
  static inline ulong from(ulong value, Partner partner) {
    uint high = shuffled(uint(value >> 32), partner);
    return ulong(high) << 32 | shuffled(uint(value), partner);
  }
};

template <>
struct Shuffle<long> {
  static inline long from(long value, Partner partner) {
    return long(shuffled(ulong(value), partner));
  }
};

template <>
struct Shuffle<Complex> {
  static inline Complex from(Complex value, Partner partner) {
    return {shuffled(value.re, partner), shuffled(value.im, partner)};
  }
};

template <typename V>
struct Shuffle<Scaled<V>> {
  static inline Scaled<V> from(Scaled<V> value, Partner partner) {
    return {shuffled(value.mantissa, partner), shuffled(value.exponent, partner)};
  }
};

template <typename A, typename B>
struct Shuffle<Pair<A, B>> {
  static inline Pair<A, B> from(Pair<A, B> value, Partner partner) {
    return {shuffled(value.first, partner), shuffled(value.second, partner)};
  }
};

// The fold of this lane's state and those of the lanes below it. Each round doubles the blocks of
// lanes that are scanned: two blocks swap their totals, and the lower one's is combined with every
// state of the upper. Unlike a shift by 1, 2, 4 and so on, this nests sums as scan.metal needs, and
// Metal does not say how its own prefix sum nests them.
template <typename Op>
inline typename Op::State simd_scan(typename Op::State state, uint lane) {
  using State = typename Op::State;
  State total = state;
  MI_UNROLL for (uint size = 1; size < kSimdWidth; size *= 2) {
    State lower = total;
    State upper = shuffled(total, lane_across(size));
    if ((lane & size) != 0) {
      lower = upper;
      upper = total;
      state = Op::combine(lower, state);
    }
    total = Op::combine(lower, upper);
  }
  return state;
}

// Integer sums are exact in any order, so the hardware takes them. One of 64 bits goes in three
// parts, of which the lower two have room for their carries.
template <>
inline uint simd_scan<Sum<uint>>(uint value, uint) {
  return simd_prefix_inclusive_sum(value);
}

template <>
inline ulong simd_scan<Sum<ulong>>(ulong value, uint) {
  ulong high = simd_prefix_inclusive_sum(uint(value >> 32));
  ulong middle = simd_prefix_inclusive_sum(uint(value) >> 16);
  return (high << 32) + (middle << 16) + simd_prefix_inclusive_sum(uint(value) & 0xffff);
}

// The fold of all lanes' states, for an operator that commutes.
template <typename Op>
inline typename Op::State simd_fold(typename Op::State state) {
  MI_UNROLL for (uint size = 1; size < kSimdWidth; size *= 2) {
    state = Op::combine(state, shuffled(state, lane_across(size)));
  }
  return state;
}

template <>
inline uint simd_fold<Sum<uint>>(uint value) {
  return simd_sum(value);
}

template <>
inline ulong simd_fold<Sum<ulong>>(ulong value) {
  ulong high = simd_sum(uint(value >> 32));
  ulong middle = simd_sum(uint(value) >> 16);
  return (high << 32) + (middle << 16) + simd_sum(uint(value) & 0xffff);
}

template <>
inline uint simd_fold<Max<uint>>(uint value) {
  return simd_max(value);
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
  State below = shuffled(state, lane_below());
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

// Only the total, for an operator that commutes.
template <typename Op>
inline typename Op::State group_fold(typename Op::State state,
                                     threadgroup typename Op::State* totals, uint tid) {
  using State = typename Op::State;
  state = simd_fold<Op>(state);
  if (tid % kSimdWidth == 0) totals[tid / kSimdWidth] = state;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  State total = totals[0];
  for (uint i = 1; i < kSimdgroups; ++i) {
    State next = totals[i];
    total = Op::combine(total, next);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return total;
}

template <typename T>
inline T group_total(T value, threadgroup T* totals, uint tid) {
  return group_fold<Sum<T>>(value, totals, tid);
}

inline uint group_count(uint count, threadgroup uint* totals, uint tid) {
  return group_total(count, totals, tid);
}

inline uint lanes_where(bool condition) { return uint(simd_vote::vote_t(simd_ballot(condition))); }

// Hands the value of the one thread that has it to all.
template <typename T>
inline T broadcast(bool has_value, T value, threadgroup T* shared) {
  if (has_value) *shared = value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return *shared;
}

// One thread loads what all of them need.
template <typename T>
inline T read_once(const device T* from, threadgroup T* shared, uint tid) {
  T value = {};
  if (tid == 0) value = *from;
  return broadcast(tid == 0, value, shared);
}

// The sum of the first `count` of `values`.
template <typename T>
inline T sum_of(const device T* values, long count, threadgroup T* totals, uint tid) {
  T sum = 0;
  for (long i = tid; i < count; i += kThreads) sum += values[i];
  return group_total(sum, totals, tid);
}

}  // namespace mi
