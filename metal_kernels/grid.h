// Which work a thread has, and where its operands lie. Every kernel builds on this file.
//
// In a kernel, `group` is the threadgroup's position in the grid and `tid` the thread's within it.
// Planner in csrc/gpu/planner.h says which grids there are. Arrays are bound as bytes, because
// their types and strides are known only at run time.
#pragma once

#include "shared/arguments.h"

// An array stays in registers only if every loop over it is unrolled.
#define MI_UNROLL _Pragma("clang loop unroll(full)")

namespace mi {

// Named one by one, so that nothing which a later Metal adds can clash with a name of ours.
using metal::atomic_compare_exchange_weak_explicit;
using metal::atomic_fetch_add_explicit;
using metal::atomic_fetch_max_explicit;
using metal::atomic_load_explicit;
using metal::atomic_store_explicit;
using metal::atomic_uint;
using metal::clamp;
using metal::conditional_t;
using metal::ctz;
using metal::is_same_v;
using metal::max;
using metal::mem_flags;
using metal::memory_order_relaxed;
using metal::min;
using metal::mulhi;
using metal::popcount;
using metal::simd_ballot;
using metal::simd_max;
using metal::simd_min;
using metal::simd_prefix_inclusive_sum;
using metal::simd_shuffle_up;
using metal::simd_shuffle_xor;
using metal::simd_sum;
using metal::simd_vote;
using metal::simdgroup_barrier;
using metal::threadgroup_barrier;

// In a flat grid, the thread's number, or its first of kQuad items that lie kThreads apart.
inline long thread_number(uint2 group, uint tid) {
  return (long(group.y) * kGridWidth + group.x) * kThreads + tid;
}
inline long first_item(uint2 group, uint tid) { return thread_number(group, 0) * kQuad + tid; }

struct Split {
  long quotient;
  long remainder;
};

// 64-bit arithmetic is many times slower, so only large arrays pay for it.
inline Split split(long value, long divisor) {
  if ((value | divisor) >> 32 == 0) {
    uint quotient = uint(value) / uint(divisor);
    return {quotient, uint(value) - quotient * uint(divisor)};
  }
  long quotient = value / divisor;
  return {quotient, value - quotient * divisor};
}

struct LinePosition {
  long line;
  long index;
};

// Item `number` in memory order, where lines of `length` items are interleaved `side_by_side` at a
// time. Neighbouring threads then touch neighbouring memory.
inline LinePosition in_memory_order(long number, long length, long side_by_side) {
  Split across = split(number, side_by_side);
  Split along = split(across.quotient, length);
  return {along.quotient * side_by_side + across.remainder, along.remainder};
}

template <int kCount>
struct Locations {
  long of[kCount];
};

// In 32 bits, and without dividing. The sums are unsigned, so that they may wrap at a position
// beyond the walk's end.
template <int kCount>
inline Locations<kCount> locate_narrow(constant Walk& walk, int first, uint position) {
  uint sums[kCount] = {};
  for (int d = walk.rank - 1; d > 0; --d) {
    uint outer =
        (mulhi(position, walk.reciprocal[d].factor) + position) >> walk.reciprocal[d].shift;
    uint index = position - outer * uint(walk.size[d]);
    MI_UNROLL for (int i = 0; i < kCount; ++i) sums[i] += index * uint(walk.step[d][first + i]);
    position = outer;
  }
  Locations<kCount> at;
  MI_UNROLL for (int i = 0; i < kCount; ++i) {
    at.of[i] = int(sums[i] + position * uint(walk.step[0][first + i]));
  }
  return at;
}

// The locations of kCount operands, from operand `first` on, at a position of the walk.
template <int kCount>
inline Locations<kCount> locate_from(constant Walk& walk, int first, long position) {
  if (walk.is_narrow != 0) return locate_narrow<kCount>(walk, first, uint(position));
  Locations<kCount> at = {};
  for (int d = walk.rank - 1; d > 0; --d) {
    Split parts = split(position, walk.size[d]);
    for (int i = 0; i < kCount; ++i) at.of[i] += parts.remainder * walk.step[d][first + i];
    position = parts.quotient;
  }
  for (int i = 0; i < kCount; ++i) at.of[i] += position * walk.step[0][first + i];
  return at;
}

// The same for the first kCount operands, and for one.
template <int kCount>
inline Locations<kCount> locate(constant Walk& walk, long position) {
  return locate_from<kCount>(walk, 0, position);
}
inline long location_of(constant Walk& walk, int operand, long position) {
  return locate_from<1>(walk, operand, position).of[0];
}

// Field by field, since the lint allows no copy of a whole struct out of `constant` memory.
inline Bounds bounds_of(constant Bounds& bounds) { return {bounds.mode, bounds.wrap_negative}; }

// Most bids lose, and a load tells so without waiting for other threads.
inline void raise_to(device atomic_uint* word, uint bid) {
  if (bid != 0 && bid > atomic_load_explicit(word, memory_order_relaxed))
    atomic_fetch_max_explicit(word, bid, memory_order_relaxed);
}

// Says that the job may have met a fault, which the CPU then looks for.
inline void raise_flag(device atomic_uint* flag) {
  atomic_store_explicit(flag, 1U, memory_order_relaxed);
}

}  // namespace mi
