// The threshold search that TopK and Sample share. Each pass weighs one more byte of the keys, a
// span of the row for each threadgroup, and the next dispatch picks the bin where the target falls.
//
// A Source has a `row` and a function weight(source, key, position). Weights are integers, so that
// the order in which they are added does not matter.
#pragma once

#include "group.h"
#include "rows.h"

namespace mi {

MI_CONSTANT uint kBins = 256;

// The leading bytes of the threshold, and the weight still to find among the keys that share them.
struct Progress {
  ulong prefix;
  ulong wanted;
};

// Scratch for one row. Passes alternate between two halves of each.
struct SearchMemory {
  device ulong* histograms;
  device Progress* progress;
  threadgroup ulong* sums;
  threadgroup Progress* chosen;
};

inline SearchMemory for_row(SearchMemory memory, constant RowArgs& args, long row) {
  return {memory.histograms + 2 * row * args.spans * kBins, memory.progress + 2 * row, memory.sums,
          memory.chosen};
}

inline device ulong* histogram_of(SearchMemory memory, constant RowArgs& args, uint pass,
                                  uint span) {
  return memory.histograms + ((pass & 1) * args.spans + span) * kBins;
}

// A count, or with `is_share` that many 2^32ths of the total weight.
struct Target {
  ulong amount;
  bool is_share;
};

inline ulong share_of(ulong total, uint share) {
  return (total >> 32) * share + ((total & 0xffffffffUL) * share >> 32);
}

// The progress after pass `pass`. Thread t stands for the t-th bin from the top.
inline Progress after_pass(SearchMemory memory, constant RowArgs& args, uint pass, Target target,
                           uint tid) {
  uint bin = kBins - 1 - tid;
  ulong weight = 0;
  for (uint span = 0; span < args.spans; ++span)
    weight += histogram_of(memory, args, pass, span)[bin];
  Prefix<ulong> above = group_sum(weight, memory.sums, tid);
  Progress progress = {
      0, target.is_share ? share_of(above.total, uint(target.amount)) + 1 : target.amount};
  if (pass > 0) progress = memory.progress[pass & 1];
  // Where nothing has any weight, the top bin stands in.
  ulong wanted = min(progress.wanted, above.total);
  if (wanted == 0 ? tid == 0 : above.before < wanted && wanted <= above.before + weight) {
    *memory.chosen = {progress.prefix << 8 | bin, wanted - above.before};
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return *memory.chosen;
}

// `bins` holds the low and the high words of kBins sums: Metal has no 64-bit atomics.
template <typename Key, typename Source>
inline void weigh_span(thread const Source& source, SearchMemory memory, constant RowArgs& args,
                       uint pass, Target target, threadgroup atomic_uint* bins, uint span,
                       uint tid) {
  Progress progress = {0, 0};
  if (pass > 0) progress = after_pass(memory, args, pass - 1, target, tid);
  if (span == 0 && tid == 0) memory.progress[pass & 1] = progress;
  atomic_store_explicit(bins + tid, 0U, memory_order_relaxed);
  atomic_store_explicit(bins + kBins + tid, 0U, memory_order_relaxed);
  threadgroup_barrier(mem_flags::mem_threadgroup);

  uint shift = 8 * (sizeof(Key) - 1 - pass);
  for (uint i = span * args.span + tid; i < span_end(args, span); i += kThreads) {
    Key key = key_at<Key>(source.row, i);
    if (key >> shift >> 8 != Key(progress.prefix)) continue;
    ulong amount = weight(source, key, i);
    if (amount == 0) continue;
    uint bin = uint(key >> shift) % kBins;
    uint low = uint(amount);
    uint carry = uint(atomic_fetch_add_explicit(bins + bin, low, memory_order_relaxed) > ~low);
    uint high = uint(amount >> 32) + carry;
    if (high != 0) atomic_fetch_add_explicit(bins + kBins + bin, high, memory_order_relaxed);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  histogram_of(memory, args, pass, span)[tid] =
      ulong(atomic_load_explicit(bins + kBins + tid, memory_order_relaxed)) << 32 |
      atomic_load_explicit(bins + tid, memory_order_relaxed);
}

// Walking the row from its start, the entry at which the weights reach `wanted`. One thread gets
// its position and the others kAllTies. `totals[span * pitch]` is each span's weight.
template <typename Key, typename Source>
inline uint find_crossing(thread const Source& source, constant RowArgs& args,
                          const device ulong* totals, uint pitch, ulong wanted,
                          threadgroup ulong* sums, uint tid) {
  uint span = 0;
  for (; span + 1 < args.spans && totals[span * pitch] < wanted; ++span)
    wanted -= totals[span * pitch];
  // Each thread weighs a run of neighbours, and only the one that holds the crossing walks its run
  // again.
  uint run = args.span / kThreads;
  uint begin = span * args.span + tid * run;
  uint end = min(begin + run, args.length);
  ulong mine = 0;
  for (uint i = begin; i < end; ++i) mine += weight(source, key_at<Key>(source.row, i), i);
  ulong reached = group_sum(mine, sums, tid).before;
  if (reached >= wanted || reached + mine < wanted) return kAllTies;
  for (;; ++begin) {
    reached += weight(source, key_at<Key>(source.row, begin), begin);
    if (reached >= wanted) return begin;
  }
}

// Weighs every entry as 1.
struct Counting {
  Row row;
};
template <typename Key>
inline ulong weight(thread const Counting&, Key, uint) {
  return 1;
}

template <typename Key>
struct Ties {
  Row row;
  Key key;
};
template <typename Key>
inline ulong weight(thread const Ties<Key>& ties, Key key, uint) {
  return key == ties.key ? 1 : 0;
}

// Stores the cut once all passes are done. A count keeps only as many ties as it needs.
template <typename Key>
inline void finish_search(Row row, SearchMemory memory, constant RowArgs& args, Target target,
                          device Cut<Key>* cut, uint tid) {
  uint pass = args.key_bits / 8 - 1;
  Progress progress = after_pass(memory, args, pass, target, tid);
  Key key = Key(progress.prefix) << (8 * sizeof(Key) - args.key_bits);
  if (target.is_share) {
    if (tid == 0) *cut = {key, kAllTies};
    return;
  }
  Ties<Key> ties = {row, key};
  uint last =
      find_crossing<Key>(ties, args, histogram_of(memory, args, pass, 0) + progress.prefix % kBins,
                         kBins, progress.wanted, memory.sums, tid);
  if (last != kAllTies) *cut = {key, last};
}

}  // namespace mi
