// Finding which segment an entry lies in, from the offsets that bound the segments.
#pragma once

#include "runs.h"

namespace mi {

// How many of the ascending offsets are at most `entry`. The answer is known to lie in [low, high].
inline long offsets_up_to(const device char* offsets, constant Strand& strand, long low, long high,
                          long entry) {
  while (low < high) {
    long middle = (low + high) >> 1;
    if (load<long>(offsets, strand, middle) <= entry) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// The segment of each entry of the run that starts at `first`. With `count` offsets, that is -1
// before the first segment, and `count` - 1 after the last.
inline Run<int, kRun> segments_of(const device char* offsets, constant Strand& strand,
                                  long line_location, long count, long first) {
  long passed = offsets_up_to(offsets + line_location, strand, 0, count, first);
  // Unless segments are empty, the run passes no more offsets than it has entries.
  uint wanted = within<kRun>(count - passed);
  Run<long, kRun> next =
      load_values<long>(offsets, strand, line_location + passed * strand.step, wanted);
  bool passes_more = has_bit(wanted, kRun - 1) && next.of[kRun - 1] < first + kRun;
  Run<int, kRun> segments;
  MI_UNROLL for (int j = 0; j < kRun; ++j) segments.of[j] = int(passed - 1);
  MI_UNROLL for (int i = 0; i < kRun; ++i) {
    int start = has_bit(wanted, i) && next.of[i] < first + kRun ? int(next.of[i] - first) : kRun;
    MI_UNROLL for (int j = 0; j < kRun; ++j) segments.of[j] += int(j >= start);
  }
  if (!passes_more) return segments;
  // The loaded offsets may not be all that lie inside the run, so each entry searches for itself.
  MI_UNROLL for (int j = 1; j < kRun; ++j) {
    segments.of[j] =
        int(offsets_up_to(offsets + line_location, strand, passed, count, first + j) - 1);
  }
  return segments;
}

}  // namespace mi
