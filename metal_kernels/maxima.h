// A row is cut into buckets of kBucket entries, and the dispatch that first reads it stores the
// largest key of each. Later ones look for large keys, and leave out the buckets that have none.
#pragma once

#include "group.h"
#include "rows.h"

namespace mi {

// Neighbouring threads share a bucket, where each takes a run.
MI_CONSTANT uint kRunsPerBucket = kBucket / kRun;

inline long maxima_before(constant RowArgs& args, long row) {
  return row * maxima_per_row(args.length);
}

// A threadgroup stores the maxima of the buckets of one tile. Each thread brings the run that
// starts at `first`, and gets its largest key.
template <typename Key>
inline Key store_maxima(KeyRun<Key, kRun> keys, device Key* maxima, uint first) {
  Key mine = 0;
  MI_UNROLL for (int j = 0; j < kRun; ++j) mine = max(mine, keys.of[j]);
  Key most = mine;
  MI_UNROLL for (uint distance = 1; distance < kRunsPerBucket; distance *= 2) {
    most = max(most, shuffled(most, lane_across(distance)));
  }
  if (first % kBucket == 0 && keys.present != 0) maxima[first / kBucket] = most;
  return mine;
}

// Keys below `key` do not matter. If it is 0, the row's `maxima` are not read.
template <typename Key>
struct Floor {
  const device Key* maxima;
  Key key;
};

// A threadgroup reads a tile, each thread the run at `first`. A run whose bucket lies below the
// floor reads as if it were beyond the row's end.
template <typename Key>
inline KeyRun<Key, kRun> keys_from(Floor<Key> lowest, Row row, uint first) {
  if (lowest.key != 0) {
    uint buckets = lanes_where(first % kBucket == 0 && first < row.args->length &&
                               lowest.maxima[first / kBucket] >= lowest.key);
    KeyRun<Key, kRun> none = {};
    if (!has_bit(buckets, first / kBucket * kRunsPerBucket % kSimdWidth)) return none;
  }
  return keys_at<Key, kRun>(row, first);
}

}  // namespace mi
