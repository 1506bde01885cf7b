// The threshold search that TopK and Sample share. Each pass weighs one more byte of the keys, a
// span of the row for each threadgroup, and the next dispatch picks the bin where the target falls.
//
// A Source has a `row` and a function weight(source, key, position). Weights are integers, so that
// the order in which they are added does not matter.
#pragma once

#include "group.h"
#include "rows.h"

namespace mi {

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

inline ulong wanted_of(Target target, ulong total) {
  return target.is_share ? share_of(total, uint(target.amount)) + 1 : target.amount;
}

inline bool crosses(ulong before, ulong weight, ulong wanted) {
  return before < wanted && wanted <= before + weight;
}

// Hands the progress of the one thread that has found it to all.
inline Progress announced(bool has_found, ulong prefix, ulong wanted,
                          threadgroup Progress* chosen) {
  Progress progress = {prefix, wanted};
  if (has_found) *chosen = progress;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return *chosen;
}

// The progress after pass `pass`. Thread t stands for the t-th bin from the top.
inline Progress after_pass(SearchMemory memory, constant RowArgs& args, uint pass, Target target,
                           uint tid) {
  uint bin = kBins - 1 - tid;
  ulong weight = sum_of_bin(histogram_of(memory, args, pass, 0) + bin, args.spans);
  Prefix<ulong> above = group_sum(weight, memory.sums, tid);
  Progress progress = {0, wanted_of(target, above.total)};
  if (pass > 0) progress = memory.progress[pass & 1];
  // Where nothing has any weight, the top bin stands in.
  ulong wanted = progress.wanted < above.total ? progress.wanted : above.total;
  return announced(wanted == 0 ? tid == 0 : crosses(above.before, weight, wanted),
                   progress.prefix << kDigitBits | bin, wanted - above.before, memory.chosen);
}

// `bins` holds the low and the high words of kBins sums: Metal has no 64-bit atomic sum.
inline void add_to_bin(threadgroup atomic_uint* bins, uint bin, ulong amount) {
  uint low = uint(amount);
  uint carry = uint(atomic_fetch_add_explicit(bins + bin, low, memory_order_relaxed) > ~low);
  uint high = uint(amount >> 32) + carry;
  if (high != 0) atomic_fetch_add_explicit(bins + kBins + bin, high, memory_order_relaxed);
}

// A row has fewer than 2^32 entries, so a count needs only the low words.
inline void add_to_bin(threadgroup atomic_uint* bins, uint bin, uint count) {
  atomic_fetch_add_explicit(bins + bin, count, memory_order_relaxed);
}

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

  uint shift = 8 * sizeof(Key) - kDigitBits * (pass + 1);
  for (uint first = span * args.span + tid * kRun; first < span_end(args, span); first += kTile) {
    KeyRun<Key, kRun> keys = keys_at<Key, kRun>(source.row, first);
    MI_UNROLL for (int j = 0; j < kRun; ++j) {
      Key leading = keys.of[j] >> shift;
      if (leading >> kDigitBits == Key(progress.prefix))
        add_to_bin(bins, uint(leading) % kBins, weight(source, keys.of[j], first + j));
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  histogram_of(memory, args, pass, span)[tid] =
      ulong(atomic_load_explicit(bins + kBins + tid, memory_order_relaxed)) << 32 |
      atomic_load_explicit(bins + tid, memory_order_relaxed);
}

// The weight of the runs that start at `first`, `first + stride` and so on, below `end`.
template <typename Key, typename Source>
inline ulong weigh_runs(thread const Source& source, uint first, uint end, uint stride) {
  ulong total = 0;
  for (; first < end; first += stride) {
    KeyRun<Key, kRun> keys = keys_at<Key, kRun>(source.row, first);
    MI_UNROLL for (int j = 0; j < kRun; ++j) { total += weight(source, keys.of[j], first + j); }
  }
  return total;
}

// Walking the row from its start, the entry at which the weights reach `wanted`. One thread gets
// its position and the others kAllTies. Thread t brings the weight of span t.
template <typename Key, typename Source>
inline uint find_crossing(thread const Source& source, constant RowArgs& args, ulong mine,
                          ulong wanted, threadgroup ulong* sums, threadgroup Progress* chosen,
                          uint tid) {
  uint begin = tid * args.span;
  // Each round shares out the stretch that holds the crossing, until a thread has one entry.
  for (uint stretch = args.span;;) {
    ulong before = group_sum(mine, sums, tid).before;
    bool has_found = crosses(before, mine, wanted);
    if (stretch == 1) return has_found ? begin : kAllTies;
    Progress found = announced(has_found, begin, wanted - before, chosen);
    wanted = found.wanted;
    stretch = stretch <= kThreads ? 1 : (stretch + kTile - 1) / kTile * kRun;
    begin = uint(found.prefix) + tid * stretch;
    mine = 0;
    if (stretch > 1) {
      mine = weigh_runs<Key>(source, begin, begin + stretch, kRun);
    } else if (begin < args.length) {
      mine = weight(source, key_at<Key>(source.row, begin), begin);
    }
  }
}

// Weighs every entry as 1.
struct Counting {
  Row row;
};
template <typename Key>
inline uint weight(thread const Counting&, Key, uint) {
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
  uint pass = args.key_bits / kDigitBits - 1;
  Progress progress = after_pass(memory, args, pass, target, tid);
  Key key = Key(progress.prefix) << (8 * sizeof(Key) - args.key_bits);
  Cut<Key> found = {key, kAllTies};
  if (target.is_share) {
    if (tid == 0) *cut = found;
    return;
  }
  Ties<Key> ties = {row, key};
  ulong mine =
      tid < args.spans ? histogram_of(memory, args, pass, tid)[progress.prefix % kBins] : 0;
  found.last =
      find_crossing<Key>(ties, args, mine, progress.wanted, memory.sums, memory.chosen, tid);
  if (found.last != kAllTies) *cut = found;
}

}  // namespace mi
