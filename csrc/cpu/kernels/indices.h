// Checks a line of indices against one axis, and turns it into locations.
#pragma once

#include "cpu/kernels/kernels.h"

namespace mi::cpu::MI_LEVEL {

inline constexpr int64_t kLongestIndexLine = 4096;
inline constexpr int64_t kNowhere = std::numeric_limits<int64_t>::min();

// Sets locations[i] to stride times the position that index i stands for, plus starts[i] if those
// are given, or to kNowhere. Returns whether every index has a position.
bool resolve_line(Line indices, int64_t count, int64_t size, int64_t stride, Bounds bounds,
                  int64_t* locations, const int64_t* starts = nullptr);

// resolve_line in 32 bits, which gives up if an index is out of bounds. `starts` may be
// `locations`.
bool resolve_near(Line indices, int64_t count, int64_t size, int64_t stride, Bounds bounds,
                  int32_t* locations, const int32_t* starts);

// Whether every index lies in [0, size).
bool are_positions(const uint32_t* indices, int64_t count, int64_t size);

}  // namespace mi::cpu::MI_LEVEL
