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
//   count_keys     once for each digit
//   finish_cut     stores the Cut that keeps the winners
//   count_winners  counts them in each span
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

kernel void count_keys(device ulong* histograms [[buffer(0)]],
                       device Progress* progress [[buffer(1)]],
                       const device char* data [[buffer(2)]], constant RowArgs& args [[buffer(3)]],
                       constant CutArgs& cut_args [[buffer(4)]],
                       uint2 group [[threadgroup_position_in_grid]],
                       uint tid [[thread_index_in_threadgroup]]) {
  threadgroup atomic_uint bins[2 * kBins];
  threadgroup ulong sums[kSimdgroups];
  threadgroup Progress chosen;
  Counting source = {row_at(data, args, group.y)};
  weigh_span<Key>(source, for_row(SearchMemory{histograms, progress, sums, &chosen}, args, group.y),
                  args, cut_args.pass, Target{cut_args.k, false}, bins, group.x, tid);
}

kernel void finish_cut(device ulong* histograms [[buffer(0)]],
                       device Progress* progress [[buffer(1)]],
                       const device char* data [[buffer(2)]], constant RowArgs& args [[buffer(3)]],
                       constant CutArgs& cut_args [[buffer(4)]],
                       device Cut<Key>* cuts [[buffer(5)]],
                       uint2 group [[threadgroup_position_in_grid]],
                       uint tid [[thread_index_in_threadgroup]]) {
  threadgroup ulong sums[kSimdgroups];
  threadgroup Progress chosen;
  finish_search<Key>(row_at(data, args, group.y),
                     for_row(SearchMemory{histograms, progress, sums, &chosen}, args, group.y),
                     args, Target{cut_args.k, false}, cuts + group.y, tid);
}

// The mask of a run's winners, but for the k-th best. That one is at `cut.last`, and always takes
// the last place.
inline uint winners_in(Cut<Key> cut, thread const KeyRun<Key, kRun>& keys, uint first) {
  uint winners = 0;
  MI_UNROLL for (uint j = 0; j < kRun; ++j) {
    winners |= uint(keeps(cut, keys.of[j], first + j) && first + j != cut.last) << j;
  }
  return winners;
}

kernel void count_winners(device uint* counts [[buffer(0)]], const device char* data [[buffer(1)]],
                          constant RowArgs& args [[buffer(2)]],
                          const device Cut<Key>* cuts [[buffer(3)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  threadgroup uint totals[kSimdgroups];
  Row row = row_at(data, args, group.y);
  Cut<Key> cut = cuts[group.y];
  uint count = 0;
  for (uint first = group.x * args.span + tid * kRun; first < span_end(args, group.x);
       first += kTile) {
    KeyRun<Key, kRun> keys = keys_at<Key, kRun>(row, first);
    count += popcount(winners_in(cut, keys, first));
  }
  count = group_count(count, totals, tid);
  if (tid == 0) counts[long(group.y) * args.spans + group.x] = count;
}

// Writes the winners' positions. In a partition the other positions follow them. Otherwise the
// winners' keys are written too, flipped so that a sort puts the best first.
kernel void write_winners(device uint* out [[buffer(0)]], const device char* data [[buffer(1)]],
                          constant RowArgs& args [[buffer(2)]],
                          const device Cut<Key>* cuts [[buffer(3)]],
                          const device uint* counts [[buffer(4)]],
                          constant CutArgs& cut_args [[buffer(5)]], device Key* keys [[buffer(6)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  threadgroup uint totals[kSimdgroups];
  Row row = row_at(data, args, group.y);
  Cut<Key> cut = cuts[group.y];
  long start = long(group.y) * (cut_args.partition != 0 ? args.length : cut_args.k);
  uint before = sum_of(counts + long(group.y) * args.spans, group.x, totals, tid);
  uint end = span_end(args, group.x);
  for (uint tile = group.x * args.span; tile < end; tile += kTile) {
    uint first = tile + tid * kRun;
    KeyRun<Key, kRun> mine = keys_at<Key, kRun>(row, first);
    uint winners = winners_in(cut, mine, first);
    Prefix<uint> prefix = group_sum(popcount(winners), totals, tid);
    MI_UNROLL for (uint j = 0; j < kRun; ++j) {
      uint i = first + j;
      uint rank = before + prefix.before + popcount(winners & ((1U << j) - 1));
      if (i == cut.last || has_bit(winners, j)) {
        long place = start + (i == cut.last ? cut_args.k - 1 : rank);
        out[place] = i;
        if (cut_args.partition == 0) keys[place] = ~mine.of[j];
      } else if (cut_args.partition != 0 && i < end) {
        out[start + cut_args.k + (i - rank - uint(i > cut.last))] = i;
      }
    }
    before += prefix.total;
  }
}
