// TopK. MI_VARIANT is the key type. The winners are a row's best k entries, and keys are flipped so
// that the best is the largest. The plan takes one of three ways, or has sort.metal sort short
// rows.
//
// A few winners of a short row:
//   pick_winners   a simdgroup takes the row's best remaining entry k times
//
// Winners that fit a shortlist (see shortlist.h):
//   find_maxima    stores the maximum of each bucket, if the row is long
//   list_winners   a threadgroup lists the winners, and writes each at its rank
//
// Any others, by a threshold search (see threshold.h):
//   clear_counts   clears the histograms
//   count_keys     once for each digit
//   count_winners  counts each span's keys above the threshold, and its ties
//   write_winners  writes them side by side, for sort.metal to order unless a partition is enough
#include "candidates.h"
#include "shortlist.h"
#include "threshold.h"

using namespace mi;

using Key = MI_VARIANT;

// Lane l holds entries l, l + 32 and so on in registers, and keeps the winner of place l.
kernel void pick_winners(device uint* out [[buffer(0)]], const device char* data [[buffer(1)]],
                         constant RowArgs& args [[buffer(2)]],
                         constant CutArgs& cut_args [[buffer(3)]],
                         uint2 group [[threadgroup_position_in_grid]],
                         uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid) / kSimdWidth;
  uint lane = tid % kSimdWidth;
  // A simdgroup beyond the last row repeats it, since all must reach the folds.
  Row row = row_at(data, args, min(number, args.rows - 1));
  Key keys[kLongestSimdgroupRow / kSimdWidth];
  uint left = 0;  // bit j says whether keys[j] is still to be picked
  MI_UNROLL for (uint j = 0; j < kLongestSimdgroupRow / kSimdWidth; ++j) {
    keys[j] = 0;
    if (j * kSimdWidth + lane >= args.length) continue;
    keys[j] = key_at<Key>(row, j * kSimdWidth + lane);
    left |= 1U << j;
  }
  uint mine = 0;
  for (uint place = 0; place < cut_args.k; ++place) {
    Candidate<Key> best = Best<Key>::none();
    for (uint j = 0; j < kLongestSimdgroupRow / kSimdWidth; ++j) {
      if (j * kSimdWidth >= args.length) break;
      Candidate<Key> entry = {keys[j], j * kSimdWidth + lane};
      if (has_bit(left, j)) best = Best<Key>::combine(best, entry);
    }
    uint position = simd_fold<Best<Key>>(best).position;
    if (position % kSimdWidth == lane) left &= ~(1U << position / kSimdWidth);
    if (place == lane) mine = position;
  }
  if (number < args.rows && lane < cut_args.k) out[number * cut_args.k + lane] = mine;
}

kernel void find_maxima(device Key* maxima [[buffer(0)]], const device char* data [[buffer(1)]],
                        constant RowArgs& args [[buffer(2)]],
                        uint2 group [[threadgroup_position_in_grid]],
                        uint tid [[thread_index_in_threadgroup]]) {
  uint first = group.x * kTile + tid * kRun;
  store_maxima<Key>(keys_at<Key, kRun>(row_at(data, args, group.y), first),
                    maxima + maxima_before(args, group.y), first);
}

kernel void list_winners(device uint* out [[buffer(0)]], const device char* data [[buffer(1)]],
                         constant RowArgs& args [[buffer(2)]],
                         constant CutArgs& cut_args [[buffer(3)]],
                         const device Key* maxima [[buffer(4)]],
                         uint2 group [[threadgroup_position_in_grid]],
                         uint tid [[thread_index_in_threadgroup]]) {
  threadgroup uint list[kLongestShortlist];
  threadgroup uint totals[kSimdgroups];
  threadgroup ListEntry<Key, uint> entries[kThreads];
  Row row = row_at(data, args, group.y);
  shortlist<Key>(row, maxima + maxima_before(args, group.y), cut_args.k, list, totals, tid);
  Key key = tid < cut_args.k ? key_at<Key>(row, list[tid]) : Key(0);
  uint rank = weight_ahead<Key, uint>(key, 1, cut_args.k, entries, tid);
  if (tid < cut_args.k) out[long(group.y) * cut_args.k + rank] = list[tid];
}

kernel void clear_counts(device atomic_uint* histograms [[buffer(0)]],
                         constant uint& passes [[buffer(1)]],
                         uint2 group [[threadgroup_position_in_grid]],
                         uint tid [[thread_index_in_threadgroup]]) {
  clear_histograms(histograms + long(group.y) * passes * kHistogramWords, passes, tid);
}

kernel void count_keys(device atomic_uint* histograms [[buffer(0)]],
                       device Progress* progress [[buffer(1)]],
                       const device char* data [[buffer(2)]], constant RowArgs& args [[buffer(3)]],
                       constant CutArgs& cut_args [[buffer(4)]],
                       device uint* span_bins [[buffer(5)]], device Key* maxima [[buffer(6)]],
                       uint2 group [[threadgroup_position_in_grid]],
                       uint tid [[thread_index_in_threadgroup]]) {
  threadgroup atomic_uint bins[kHistogramWords];
  threadgroup SearchNotes notes;
  SearchMemory memory = {histograms, span_bins, progress, &notes};
  Counting source = {row_at(data, args, group.y)};
  weigh_span<Key>(source, for_row(memory, args, group.y), maxima + maxima_before(args, group.y),
                  true, cut_args.pass, Target{cut_args.k, false}, bins, group.x, tid);
}

// A span's count has the keys above the threshold in its high word, and the ties in its low one.
kernel void count_winners(
    device atomic_uint* histograms [[buffer(0)]], device Progress* progress [[buffer(1)]],
    const device char* data [[buffer(2)]], constant RowArgs& args [[buffer(3)]],
    constant CutArgs& cut_args [[buffer(4)]], device uint* span_bins [[buffer(5)]],
    device Key* maxima [[buffer(6)]], device ulong* counts [[buffer(7)]],
    uint2 group [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]]) {
  threadgroup SearchNotes notes;
  SearchMemory memory = {histograms, span_bins, progress, &notes};
  Progress found = progress_before(for_row(memory, args, group.y), passes_of(args),
                                   Target{cut_args.k, false}, group.x, tid);
  Floor<Key> threshold = {maxima + maxima_before(args, group.y),
                          lowest_key<Key>(found, passes_of(args))};
  Row row = row_at(data, args, group.y);
  ulong count = 0;
  for (uint tile = group.x * args.span; tile < span_end(args, group.x); tile += kTile) {
    KeyRun<Key, kRun> keys = keys_from(threshold, row, tile + tid * kRun);
    Standing mine = standing_of(keys, threshold.key);
    count += ulong(popcount(mine.above)) << 32 | popcount(mine.ties);
  }
  count = group_total(count, notes.sums, tid);
  if (tid == 0) counts[long(group.y) * args.spans + group.x] = count;
}

// Writes the winners' positions in the order of the row, except that the k-th best, which is the
// last tie that wins, takes the last place. In a partition the other positions follow them.
// Otherwise the winners' keys are written too, flipped so that a sort puts the best first.
kernel void write_winners(
    device uint* out [[buffer(0)]], const device Progress* progress [[buffer(1)]],
    const device char* data [[buffer(2)]], constant RowArgs& args [[buffer(3)]],
    constant CutArgs& cut_args [[buffer(4)]], device Key* keys [[buffer(5)]],
    const device Key* maxima [[buffer(6)]], const device ulong* counts [[buffer(7)]],
    uint2 group [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]]) {
  threadgroup SearchNotes notes;
  threadgroup uint totals[kSimdgroups];
  Progress found =
      read_once(progress + 2 * long(group.y) + passes_of(args) % 2, &notes.earlier, tid);
  Floor<Key> threshold = {maxima + maxima_before(args, group.y),
                          lowest_key<Key>(found, passes_of(args))};
  uint last_tie = uint(found.wanted) - 1;
  Row row = row_at(data, args, group.y);
  long start = long(group.y) * (cut_args.partition != 0 ? args.length : cut_args.k);
  ulong earlier = sum_of(counts + long(group.y) * args.spans, group.x, notes.sums, tid);
  uint end = span_end(args, group.x);
  for (uint tile = group.x * args.span; tile < end; tile += kTile) {
    uint first = tile + tid * kRun;
    KeyRun<Key, kRun> run = keys_from(threshold, row, first);
    Standing mine = standing_of(run, threshold.key);
    Prefix<uint> both = group_sum(counts_in_halves(mine), totals, tid);
    // How many of each kind come before entry i.
    uint above = uint(earlier >> 32) + (both.before >> 16);
    uint ties = uint(earlier) + (both.before & 0xffff);
    MI_UNROLL for (uint j = 0; j < kRun; ++j) {
      uint i = first + j;
      uint rank = above + min(ties, last_tie);
      bool is_tie = has_bit(mine.ties, j);
      if (has_bit(mine.above, j) || (is_tie && ties <= last_tie)) {
        long place = start + (is_tie && ties == last_tie ? cut_args.k - 1 : rank);
        out[place] = i;
        if (cut_args.partition == 0) keys[place] = ~run.of[j];
      } else if (cut_args.partition != 0 && i < end) {
        out[start + cut_args.k + (i - rank - uint(ties > last_tie))] = i;
      }
      above += uint(has_bit(mine.above, j));
      ties += uint(is_tie);
    }
    earlier += ulong(both.total >> 16) << 32 | (both.total & 0xffff);
  }
}
