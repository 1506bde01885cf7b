// A shortlist holds the positions of a row's best k entries, for k up to kLongestShortlist.
//
// The best k entries all lie in the k buckets with the best maxima (see maxima.h). So one
// threadgroup, whose threads hold kBucket keys each, can find first those buckets and then those
// entries, and most of the row is read only once.
#pragma once

#include "maxima.h"

namespace mi {

// The k-th largest of the threadgroup's keys, found bit by bit. It stops early at a smaller number
// that exactly k keys reach.
template <typename Key>
inline Key threshold_of(thread const KeyRun<Key, kBucket>& keys, uint key_bits, uint k,
                        threadgroup uint* totals, uint tid) {
  Key threshold = 0;
  for (uint bit = 1; bit <= key_bits; ++bit) {
    Key trial = threshold | Key(1) << (8 * sizeof(Key) - bit);
    uint4 counts = uint4(0);
    if (keys.present != 0) {
      MI_UNROLL for (uint j = 0; j < kBucket; ++j) counts[j % 4] += uint(keys.of[j] >= trial);
    }
    uint reached = group_count(counts.x + counts.y + counts.z + counts.w, totals, tid);
    if (reached >= k) threshold = trial;
    if (reached == k) break;
  }
  return threshold;
}

// Lists the positions of the best k keys, in ascending order. The thread's keys start at position
// `first`.
template <typename Key>
inline void list_best(thread const KeyRun<Key, kBucket>& keys, uint first, uint key_bits, uint k,
                      threadgroup uint* list, threadgroup uint* totals, uint tid) {
  Key threshold = threshold_of<Key>(keys, key_bits, k, totals, tid);
  Standing mine = standing_of(keys, threshold);
  Prefix<uint> both = group_sum(counts_in_halves(mine), totals, tid);
  uint ties_kept = k - (both.total >> 16);
  uint tie = both.before & 0xffff;
  uint place = (both.before >> 16) + min(tie, ties_kept);
  for (uint left = mine.above | mine.ties; left != 0; left &= left - 1) {
    uint j = ctz(left);
    if (has_bit(mine.above, j) || tie++ < ties_kept) list[place++] = first + j;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

// Fills `list` with the positions of the row's best k entries, in ascending order. A row that the
// threadgroup can hold whole needs no maxima.
template <typename Key>
inline void shortlist(Row row, const device Key* maxima, uint k, threadgroup uint* list,
                      threadgroup uint* totals, uint tid) {
  uint buckets = buckets_in(row.args->length);
  uint first = tid * kBucket;
  if (row.args->length > kLongestThreadgroupRow) {
    KeyRun<Key, kBucket> keys;
    keys.present = within<kBucket>(long(buckets) - first);
    Run<Key, kBucket> run =
        load_words<Key, Key, kBucket>(reinterpret_cast<const device char*>(maxima + first),
                                      sizeof(Key), int(keys.present == ~0U), keys.present);
    MI_UNROLL for (uint j = 0; j < kBucket; ++j) keys.of[j] = run.of[j];
    list_best<Key>(keys, first, row.args->key_bits, k, list, totals, tid);
    // Thread t goes on with the t-th of the listed buckets.
    first = tid < k ? list[tid] * kBucket : row.args->length;
  }
  KeyRun<Key, kBucket> keys = keys_at<Key, kBucket>(row, first);
  list_best<Key>(keys, first, row.args->key_bits, k, list, totals, tid);
}

template <typename Key, typename Weight>
struct ListEntry {
  Key key;
  Weight weight;
};

// Thread t brings entry t of a shortlist of k. Returns the weight of the entries that beat its own,
// which is its rank if each weighs 1.
template <typename Key, typename Weight>
inline Weight weight_ahead(Key key, Weight weight, uint k,
                           threadgroup ListEntry<Key, Weight>* entries, uint tid) {
  ListEntry<Key, Weight> mine = {key, weight};
  entries[tid] = mine;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  Weight ahead = 0;
  for (uint i = 0; i < k; ++i) {
    ListEntry<Key, Weight> other = entries[i];
    if (other.key > key || (other.key == key && i < tid)) ahead += other.weight;
  }
  return ahead;
}

}  // namespace mi
