// The threshold search that TopK and Sample share. Going down from a row's largest key, it finds
// the key at which the entries' weights reach a target. Nothing is sorted or moved.
//
// It settles one digit of that key in each pass, from the top:
//   1. weigh_span     once for each digit. Among the keys that start with the digits found so far,
//                     a threadgroup makes a histogram of the weights in its span.
//   2. finish_search  one threadgroup stores the row's Cut.
// No threadgroup can wait for another, so each step starts by adding up the histograms of the pass
// before, and picks the bin in which the target falls.
//
// A Source has a `row` and a function weight(source, key, position). Weights are integers, so that
// the order in which they are added does not matter.
#pragma once

#include "group.h"
#include "rows.h"

namespace mi {

// A pass reads what the one before wrote, so passes alternate between two halves of a row's
// scratch.
struct SearchMemory {
  device ulong* histograms;      // [row, half, span, bin]
  device Progress* progress;     // [row, half]
  threadgroup ulong* sums;       // for group_sum
  threadgroup Progress* chosen;  // for broadcast
};

inline SearchMemory for_row(SearchMemory memory, constant RowArgs& args, long row) {
  return {memory.histograms + 2 * row * args.spans * kBins, memory.progress + 2 * row, memory.sums,
          memory.chosen};
}

inline device ulong* histogram_of(SearchMemory memory, constant RowArgs& args, uint pass,
                                  uint span) {
  return memory.histograms + ((pass & 1) * args.spans + span) * kBins;
}

// The weight to reach: `amount` itself, or with `is_share` more than amount / 2^32 of the total.
struct Target {
  ulong amount;
  bool is_share;
};

// total * share / 2^32, without overflow.
inline ulong share_of(ulong total, uint share) {
  return (total >> 32) * share + ((total & 0xffffffffUL) * share >> 32);
}

inline ulong wanted_weight(Target target, ulong total) {
  return target.is_share ? share_of(total, uint(target.amount)) + 1 : target.amount;
}

// Whether a running sum reaches `wanted` as `weight` is added to it.
inline bool crosses(ulong before, ulong weight, ulong wanted) {
  return before < wanted && wanted <= before + weight;
}

// Hands the progress of the one thread that has found it to all.
inline Progress broadcast(bool has_found, ulong prefix, ulong wanted,
                          threadgroup Progress* chosen) {
  Progress progress = {prefix, wanted};
  if (has_found) *chosen = progress;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return *chosen;
}

// Picks the digit of pass `pass` from its histograms. Thread t takes the t-th bin from the top.
inline Progress progress_after(SearchMemory memory, constant RowArgs& args, uint pass,
                               Target target, uint tid) {
  uint bin = kBins - 1 - tid;
  ulong weight = sum_of_bin(histogram_of(memory, args, pass, 0) + bin, args.spans);
  Prefix<ulong> above = group_sum(weight, memory.sums, tid);
  Progress progress = {0, wanted_weight(target, above.total)};
  if (pass > 0) progress = memory.progress[pass & 1];
  // Where nothing has any weight, the top bin stands in.
  ulong wanted = progress.wanted < above.total ? progress.wanted : above.total;
  return broadcast(wanted == 0 ? tid == 0 : crosses(above.before, weight, wanted),
                   progress.prefix << kDigitBits | bin, wanted - above.before, memory.chosen);
}

// `bins` holds the low and the high words of kBins sums: Metal has no 64-bit atomic sum.
inline void add_to_bin(threadgroup atomic_uint* bins, uint bin, ulong amount) {
  uint low = uint(amount);
  // The low word wraps if what it held was above ~low.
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
  if (pass > 0) progress = progress_after(memory, args, pass - 1, target, tid);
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

// Finds the entry at which the weights reach `wanted`, in the order of the row and not that of the
// keys. Thread t brings the weight of span t as `mine`. One thread gets the entry's position, and
// the others kAllTies.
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
    // Here the prefix carries the start of the stretch.
    Progress found = broadcast(has_found, begin, wanted - before, chosen);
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

// Weighs the entries that have this key as 1, and the others as 0.
template <typename Key>
struct Ties {
  Row row;
  Key key;
};
template <typename Key>
inline ulong weight(thread const Ties<Key>& ties, Key key, uint) {
  return key == ties.key ? 1 : 0;
}

// Stores the cut once all passes are done. A share keeps all entries that tie with the threshold,
// and a count only as many as it needs.
template <typename Key>
inline void finish_search(Row row, SearchMemory memory, constant RowArgs& args, Target target,
                          device Cut<Key>* cut, uint tid) {
  uint pass = args.key_bits / kDigitBits - 1;
  Progress progress = progress_after(memory, args, pass, target, tid);
  Key key = Key(progress.prefix) << (8 * sizeof(Key) - args.key_bits);
  Cut<Key> found = {key, kAllTies};
  if (target.is_share) {
    if (tid == 0) *cut = found;
    return;
  }
  Ties<Key> ties = {row, key};
  // The last pass has counted each span's ties.
  ulong mine =
      tid < args.spans ? histogram_of(memory, args, pass, tid)[progress.prefix % kBins] : 0;
  found.last =
      find_crossing<Key>(ties, args, mine, progress.wanted, memory.sums, memory.chosen, tid);
  if (found.last != kAllTies) *cut = found;
}

}  // namespace mi
