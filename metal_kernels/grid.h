// Which work a thread has, and where its operands lie.
#pragma once

#include "shared/arguments.h"

// An array stays in registers only if every loop over it is unrolled.
#define MI_UNROLL _Pragma("clang loop unroll(full)")

namespace mi {

// Named one by one, so that nothing which a later Metal adds can clash with a name of ours.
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
using metal::popcount;
using metal::simd_ballot;
using metal::simd_shuffle;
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

// 64-bit division is many times slower, so only large arrays pay for it.
inline Split split(long value, long divisor) {
  long quotient =
      (value | divisor) >> 32 == 0 ? long(uint(value) / uint(divisor)) : value / divisor;
  return {quotient, value - quotient * divisor};
}

struct Spot {
  long line;
  long step;
};

// Item `number` in the memory order of lines that lie `inner` side by side.
inline Spot spot_of(long number, long steps, long inner) {
  Split column = split(number, inner);
  Split step = split(column.quotient, steps);
  return {step.quotient * inner + column.remainder, step.remainder};
}

template <int kCount>
struct Locations {
  long of[kCount];
};

// The locations of the first kCount operands at a position of the walk.
template <int kCount>
inline Locations<kCount> locate(constant Walk& walk, long position) {
  Locations<kCount> at = {};
  for (int d = int(walk.rank) - 1; d > 0; --d) {
    Split parts = split(position, walk.size[d]);
    for (int i = 0; i < kCount; ++i) at.of[i] += parts.remainder * walk.step[d][i];
    position = parts.quotient;
  }
  for (int i = 0; i < kCount; ++i) at.of[i] += position * walk.step[0][i];
  return at;
}

// The same for one operand.
inline long location_of(constant Walk& walk, int operand, long position) {
  long location = 0;
  for (int d = int(walk.rank) - 1; d > 0; --d) {
    Split parts = split(position, walk.size[d]);
    location += parts.remainder * walk.step[d][operand];
    position = parts.quotient;
  }
  return location + position * walk.step[0][operand];
}

inline Bounds bounds_of(constant Bounds& bounds) { return {bounds.mode, bounds.wrap_negative}; }

inline void raise_flag(device atomic_uint* flag) {
  atomic_store_explicit(flag, 1U, memory_order_relaxed);
}

}  // namespace mi
