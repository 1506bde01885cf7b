// Every number that steers the CPU kernels: strategies, sizes, prefetch distances and threading.
//
// A comment gives the trade-off behind a number. The value itself is a measured crossover or a
// round figure, not a derived one, unless the comment says otherwise. So time any change.
//
// [rounding] marks a number that decides how floats are grouped when they are combined. Changing it
// changes the last bits of results. The others change only speed and memory.
//
// tests/support/tuning.py reads this file, so that the tests stay on both sides of each threshold.
// Keep each value to integers, earlier names and arithmetic.
#pragma once

#include <cstdint>

namespace mi::cpu::tuning {

// ---- Threads (parallel.h) ----
//
// A job's cost is the bytes of memory traffic that would take as long. The constants named ...Cost
// below are rough charges in that unit, for work other than moving the data.

// A job gets one thread for each such cost. Less is done before another thread would wake.
inline constexpr int64_t kCostPerThread = 256 << 10;

// Smaller tasks leave less waiting at the end of a job, but each takes time to start.
inline constexpr int64_t kCostPerTask = 256 << 10;
inline constexpr int64_t kMinTasksPerThread = 4;
inline constexpr int64_t kMaxTasksPerThread = 32;

// A waiting thread polls for about as long as waking it would take.
inline constexpr int kSpinMicroseconds = 50;

}  // namespace mi::cpu::tuning
