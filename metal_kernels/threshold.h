// The threshold search that TopK and Sample share. Going down from a row's largest key, it finds
// the key at which the entries' weights reach a target. Nothing is sorted or moved.
//
// It settles one digit of that key in each pass, from the top. In weigh_span a threadgroup makes a
// histogram of the weights in its span, among the keys that start with the digits found so far, and
// adds it to the row's. No threadgroup can wait for another, so each starts the next dispatch by
// picking the bin in which the target falls. It leaves out the buckets below that bin (see
// maxima.h), and its whole span if that put nothing there.
//
// A Source has a `row` and a function weight(source, key, position). Weights are integers, so that
// the order in which they are added does not matter.
#pragma once

#include "maxima.h"

namespace mi {

// A histogram holds the low words of kBins sums and then their high words, because Metal has no
// 64-bit atomic sum.
MI_CONSTANT uint kHistogramWords = 2 * kBins;

// What the threads of a search tell one another.
struct SearchNotes {
  ulong sums[kSimdgroups];
  Progress earlier, chosen;
  uint span_has_weight;
};

struct SearchMemory {
  device atomic_uint* histograms;  // [row, pass, word], all 0 before the first pass
  device uint* span_bins;          // [row, span, bin]: a count, or not 0 if there is any weight
  device Progress* progress;       // [row, 2]: a pass reads one and writes the other
  threadgroup SearchNotes* notes;
};

inline uint passes_of(constant RowArgs& args) { return args.key_bits / kDigitBits; }

inline SearchMemory for_row(SearchMemory memory, constant RowArgs& args, uint row) {
  return {memory.histograms + ulong(row) * (passes_of(args) * kHistogramWords),
          memory.span_bins + ulong(row) * (args.spans * kBins), memory.progress + 2 * ulong(row),
          memory.notes};
}

inline void clear_histograms(device atomic_uint* histograms, uint count, uint tid) {
  for (uint i = tid; i < count * kHistogramWords; i += kThreads)
    atomic_store_explicit(histograms + i, 0U, memory_order_relaxed);
}

// The lowest key that starts with the first `passes` digits.
template <typename Key>
inline Key lowest_key(Progress progress, uint passes) {
  return passes == 0 ? Key(0) : Key(progress.prefix) << (8 * sizeof(Key) - kDigitBits * passes);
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

// Picks the digit of pass `pass` from its histogram. Thread t takes the t-th bin from the top.
inline Progress progress_after(SearchMemory memory, uint pass, Target target, uint tid) {
  uint bin = kBins - 1 - tid;
  device atomic_uint* low = memory.histograms + pass * kHistogramWords + bin;
  ulong weight = atomic_load_explicit(low, memory_order_relaxed);
  // A row has fewer than 2^32 entries, so a count needs only the low words.
  if (target.is_share)
    weight |= ulong(atomic_load_explicit(low + kBins, memory_order_relaxed)) << 32;
  Progress progress = {0, 0};
  if (pass > 0) progress = read_once(memory.progress + pass % 2, &memory.notes->earlier, tid);
  Prefix<ulong> above = group_sum(weight, memory.notes->sums, tid);
  if (pass == 0) progress.wanted = wanted_weight(target, above.total);
  // Where nothing has any weight, the top bin stands in.
  ulong wanted = progress.wanted < above.total ? progress.wanted : above.total;
  Progress mine = {progress.prefix << kDigitBits | bin, wanted - above.before};
  return broadcast(wanted == 0 ? tid == 0 : crosses(above.before, weight, wanted), mine,
                   &memory.notes->chosen);
}

// The same for the threadgroups of all spans, of which the first stores it for the next dispatch.
inline Progress progress_before(SearchMemory memory, uint pass, Target target, uint span,
                                uint tid) {
  Progress progress = {0, 0};
  if (pass > 0) progress = progress_after(memory, pass - 1, target, tid);
  if (span == 0 && tid == 0) memory.progress[pass % 2] = progress;
  return progress;
}

// `low` points to the bin's low word, in threadgroup or device memory.
template <typename Pointer>
inline void add_to_bin(Pointer low, uint count) {
  atomic_fetch_add_explicit(low, count, memory_order_relaxed);
}

template <typename Pointer>
inline void add_to_bin(Pointer low, ulong amount) {
  uint part = uint(amount);
  // The low word wraps if what it held was above ~part.
  uint carry = uint(atomic_fetch_add_explicit(low, part, memory_order_relaxed) > ~part);
  uint high = uint(amount >> 32) + carry;
  if (high != 0) add_to_bin(low + kBins, high);
}

// `bins` is a histogram. With `finds_maxima`, the first pass stores the row's `maxima`.
template <typename Key, typename Source>
inline void weigh_span(thread const Source& source, SearchMemory memory, device Key* maxima,
                       bool finds_maxima, uint pass, Target target, threadgroup atomic_uint* bins,
                       uint span, uint tid) {
  constant RowArgs& args = *source.row.args;
  Progress progress = progress_before(memory, pass, target, span, tid);
  device uint* span_bins = memory.span_bins + span * kBins;
  if (tid == 0) memory.notes->span_has_weight = pass > 0 ? span_bins[progress.prefix % kBins] : 1;
  atomic_store_explicit(bins + tid, 0U, memory_order_relaxed);
  atomic_store_explicit(bins + kBins + tid, 0U, memory_order_relaxed);
  threadgroup_barrier(mem_flags::mem_threadgroup);

  Floor<Key> lowest = {maxima, lowest_key<Key>(progress, pass)};
  uint shift = 8 * sizeof(Key) - kDigitBits * (pass + 1);
  uint end = memory.notes->span_has_weight != 0 ? span_end(args, span) : 0;
  for (uint tile = span * args.span; tile < end; tile += kTile) {
    uint first = tile + tid * kRun;
    KeyRun<Key, kRun> keys = keys_from(lowest, source.row, first);
    if (finds_maxima && pass == 0) store_maxima<Key>(keys, maxima, first);
    MI_UNROLL for (int j = 0; j < kRun; ++j) {
      Key leading = keys.of[j] >> shift;
      if (keys.present != 0 && leading >> kDigitBits == Key(progress.prefix))
        add_to_bin(bins + uint(leading) % kBins, weight(source, keys.of[j], first + j));
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  uint low = atomic_load_explicit(bins + tid, memory_order_relaxed);
  uint high = atomic_load_explicit(bins + kBins + tid, memory_order_relaxed);
  span_bins[tid] = low | high;
  if ((low | high) != 0)
    add_to_bin(memory.histograms + pass * kHistogramWords + tid, ulong(high) << 32 | low);
}

template <typename Key, typename Source>
inline ulong weigh_run(thread const Source& source, KeyRun<Key, kRun> keys, uint first) {
  ulong total = 0;
  MI_UNROLL for (int j = 0; j < kRun; ++j) { total += weight(source, keys.of[j], first + j); }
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
    Progress found = broadcast(has_found, Progress{begin, wanted - before}, chosen);
    wanted = found.wanted;
    stretch = stretch <= kThreads ? 1 : (stretch + kTile - 1) / kTile * kRun;
    begin = uint(found.prefix) + tid * stretch;
    mine = 0;
    if (stretch > 1) {
      for (uint first = begin; first < begin + stretch; first += kRun)
        mine += weigh_run<Key>(source, keys_at<Key, kRun>(source.row, first), first);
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

// One threadgroup stores the cut once all passes are done, and leaves the memory ready for another
// search. A share keeps all entries that tie with the threshold, and a count only as many as it
// needs.
template <typename Key>
inline void finish_search(Row row, SearchMemory memory, constant RowArgs& args, Target target,
                          device Cut<Key>* cut, uint tid) {
  Progress progress = progress_after(memory, passes_of(args) - 1, target, tid);
  clear_histograms(memory.histograms, passes_of(args), tid);
  Cut<Key> found = {lowest_key<Key>(progress, passes_of(args)), kAllTies};
  if (target.is_share) {
    if (tid == 0) *cut = found;
    return;
  }
  Ties<Key> ties = {row, found.key};
  // The last pass has counted each span's ties.
  ulong mine = tid < args.spans ? memory.span_bins[tid * kBins + progress.prefix % kBins] : 0;
  found.last = find_crossing<Key>(ties, args, mine, progress.wanted, memory.notes->sums,
                                  &memory.notes->chosen, tid);
  if (found.last != kAllTies) *cut = found;
}

}  // namespace mi
