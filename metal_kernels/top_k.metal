// TopK. MI_VARIANT is the key type.
#include "shortlist.h"
#include "threshold.h"

using namespace mi;

using Key = MI_VARIANT;

// A key and the complement of its position, so that of two equal keys the earlier is better.
struct Best {
  using State = Pair<Key, uint>;
  static inline bool beats(State a, State b) {
    return a.first > b.first || (a.first == b.first && a.second > b.second);
  }
  static inline State combine(State a, State b) { return beats(b, a) ? b : a; }
};

// For a few winners from a short row: a simdgroup holds the row in registers and takes its best
// remaining entry k times.
kernel void pick_winners(device uint* out [[buffer(0)]], const device char* data [[buffer(1)]],
                         constant RowArgs& args [[buffer(2)]], constant CutArgs& cut [[buffer(3)]],
                         uint2 group [[threadgroup_position_in_grid]],
                         uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid) / kSimdWidth;
  uint lane = tid % kSimdWidth;
  // A simdgroup beyond the last row repeats it, since all must reach the shuffles.
  Row row = row_at(data, args, min(number, args.rows - 1));
  Key keys[kLongestSimdgroupRow / kSimdWidth];
  uint left = 0;
  MI_UNROLL for (uint j = 0; j < kLongestSimdgroupRow / kSimdWidth; ++j) {
    keys[j] = 0;
    if (j * kSimdWidth + lane >= args.length) continue;
    keys[j] = key_at<Key>(row, j * kSimdWidth + lane);
    left |= 1U << j;
  }
  uint mine = 0;
  for (uint place = 0; place < cut.k; ++place) {
    Best::State best = {0, 0};
    for (uint j = 0; j < kLongestSimdgroupRow / kSimdWidth; ++j) {
      if (j * kSimdWidth >= args.length) break;
      Best::State entry = {keys[j], ~(j * kSimdWidth + lane)};
      if (has_bit(left, j)) best = Best::combine(best, entry);
    }
    uint position = ~simd_shuffle(simd_scan<Best>(best, lane).second, ushort(kSimdWidth - 1));
    if (position % kSimdWidth == lane) left &= ~(1U << position / kSimdWidth);
    if (place == lane) mine = position;
  }
  if (number < args.rows && lane < cut.k) out[number * cut.k + lane] = mine;
}

kernel void find_maxima(device Key* maxima [[buffer(0)]], const device char* data [[buffer(1)]],
                        constant RowArgs& args [[buffer(2)]],
                        uint2 group [[threadgroup_position_in_grid]],
                        uint tid [[thread_index_in_threadgroup]]) {
  note_maxima<Key>(row_at(data, args, group.y), maxima + maxima_before(args, group.y),
                   group.x * kTile + tid * kRun, tid);
}

kernel void list_winners(device uint* out [[buffer(0)]], const device char* data [[buffer(1)]],
                         constant RowArgs& args [[buffer(2)]], constant CutArgs& cut [[buffer(3)]],
                         const device Key* maxima [[buffer(4)]],
                         uint2 group [[threadgroup_position_in_grid]],
                         uint tid [[thread_index_in_threadgroup]]) {
  threadgroup uint list[kLongestShortlist];
  threadgroup uint totals[kSimdgroups];
  threadgroup Best::State entries[kThreads];
  Row row = row_at(data, args, group.y);
  shortlist<Key>(row, maxima + maxima_before(args, group.y), cut.k, list, totals, tid);
  Key key = tid < cut.k ? key_at<Key>(row, list[tid]) : Key(0);
  uint rank = weight_ahead<Key, uint>(key, 1, cut.k, entries, tid);
  if (tid < cut.k) out[long(group.y) * cut.k + rank] = list[tid];
}

kernel void count_keys(device ulong* histograms [[buffer(0)]],
                       device Progress* progress [[buffer(1)]],
                       const device char* data [[buffer(2)]], constant RowArgs& args [[buffer(3)]],
                       constant CutArgs& cut [[buffer(4)]],
                       uint2 group [[threadgroup_position_in_grid]],
                       uint tid [[thread_index_in_threadgroup]]) {
  threadgroup atomic_uint bins[2 * kBins];
  threadgroup ulong sums[kSimdgroups];
  threadgroup Progress chosen;
  Counting source = {row_at(data, args, group.y)};
  weigh_span<Key>(source, for_row(SearchMemory{histograms, progress, sums, &chosen}, args, group.y),
                  args, cut.pass, Target{cut.k, false}, bins, group.x, tid);
}

kernel void finish_cut(device ulong* histograms [[buffer(0)]],
                       device Progress* progress [[buffer(1)]],
                       const device char* data [[buffer(2)]], constant RowArgs& args [[buffer(3)]],
                       constant CutArgs& cut [[buffer(4)]], device Cut<Key>* cuts [[buffer(5)]],
                       uint2 group [[threadgroup_position_in_grid]],
                       uint tid [[thread_index_in_threadgroup]]) {
  threadgroup ulong sums[kSimdgroups];
  threadgroup Progress chosen;
  finish_search<Key>(row_at(data, args, group.y),
                     for_row(SearchMemory{histograms, progress, sums, &chosen}, args, group.y),
                     args, Target{cut.k, false}, cuts + group.y, tid);
}

// The last tie is the k-th best, whose place is known, so it is not counted.
inline uint ahead_of(Cut<Key> cut, thread const KeyRun<Key, kRun>& keys, uint first) {
  uint ahead = 0;
  MI_UNROLL for (uint j = 0; j < kRun; ++j) {
    ahead |= uint(keeps(cut, keys.of[j], first + j) && first + j != cut.last) << j;
  }
  return ahead;
}

kernel void count_winners(device uint* counts [[buffer(0)]], const device char* data [[buffer(1)]],
                          constant RowArgs& args [[buffer(2)]],
                          const device Cut<Key>* cuts [[buffer(3)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  threadgroup uint totals[kSimdgroups];
  Row row = row_at(data, args, group.y);
  Cut<Key> boundary = cuts[group.y];
  uint count = 0;
  for (uint first = group.x * args.span + tid * kRun; first < span_end(args, group.x);
       first += kTile) {
    KeyRun<Key, kRun> keys = keys_at<Key, kRun>(row, first);
    count += popcount(ahead_of(boundary, keys, first));
  }
  count = group_count(count, totals, tid);
  if (tid == 0) counts[long(group.y) * args.spans + group.x] = count;
}

// Writes the winners' positions in order, and then either the other positions or the winners' keys.
kernel void write_winners(device uint* out [[buffer(0)]], const device char* data [[buffer(1)]],
                          constant RowArgs& args [[buffer(2)]],
                          const device Cut<Key>* cuts [[buffer(3)]],
                          const device uint* counts [[buffer(4)]],
                          constant CutArgs& cut [[buffer(5)]], device Key* keys [[buffer(6)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  threadgroup uint totals[kSimdgroups];
  Row row = row_at(data, args, group.y);
  Cut<Key> boundary = cuts[group.y];
  long start = long(group.y) * (cut.partition != 0 ? args.length : cut.k);
  uint before = sum_of(counts + long(group.y) * args.spans, group.x, totals, tid);
  uint end = span_end(args, group.x);
  for (uint tile = group.x * args.span; tile < end; tile += kTile) {
    uint first = tile + tid * kRun;
    KeyRun<Key, kRun> mine = keys_at<Key, kRun>(row, first);
    uint ahead = ahead_of(boundary, mine, first);
    Prefix<uint> prefix = group_sum(popcount(ahead), totals, tid);
    MI_UNROLL for (uint j = 0; j < kRun; ++j) {
      uint i = first + j;
      uint rank = before + prefix.before + popcount(ahead & ((1U << j) - 1));
      if (i == boundary.last || has_bit(ahead, j)) {
        long place = start + (i == boundary.last ? cut.k - 1 : rank);
        out[place] = i;
        if (cut.partition == 0) keys[place] = ~mine.of[j];
      } else if (cut.partition != 0 && i < end) {
        out[start + cut.k + (i - rank - uint(i > boundary.last))] = i;
      }
    }
    before += prefix.total;
  }
}
