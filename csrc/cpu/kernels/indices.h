// Checks a line of indices against one axis, and turns it into locations.
#pragma once

#include "cpu/kernels/kernels.h"

namespace mi::cpu::MI_LEVEL {

// The location of an index that is out of bounds.
inline constexpr int64_t kNowhere = std::numeric_limits<int64_t>::min();

// Sets locations[i] to `stride` times the position that index i stands for on an axis of `size`,
// plus starts[i] if those are given, or to kNowhere. Returns whether every index has a position.
// `count` is at most tuning::kMaxTileEntries.
bool resolve_line(Line indices, int64_t count, int64_t size, int64_t stride, Bounds bounds,
                  int64_t* locations, const int64_t* starts = nullptr);

// The same in 32 bits. If any index is out of bounds, it returns false and the locations mean
// nothing. `starts` may be `locations`.
bool resolve_line_int32(Line indices, int64_t count, int64_t size, int64_t stride, Bounds bounds,
                        int32_t* locations, const int32_t* starts);

bool are_all_below(const uint32_t* indices, int64_t count, int64_t size);

}  // namespace mi::cpu::MI_LEVEL
