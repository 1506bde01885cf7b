// What a dispatch has cost so far. emulator.py reads these into a Counts, by position.
#pragma once

#include <stdint.h>

// include/metal_simdgroup counts the first three, and code from instrument.py the next two.
enum Counter {
  kComputedShuffles,
  kFixedShuffles,
  kSimdFolds,
  kWideDivisions,
  kWideMultiplications,
  kBytesRead,
  kBytesWritten,
  kCounters
};

inline uint64_t counters[kCounters];
