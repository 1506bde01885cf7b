// TopK. MI_VARIANT is the key type.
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
  Row row = row_at(data, args, min(number, args.count - 1));
  Key keys[kShortRow / kSimdWidth];
  uint left = 0;
  for (uint j = 0; j < kShortRow / kSimdWidth; ++j) {
    keys[j] = 0;
    if (j * kSimdWidth + lane >= args.length) continue;
    keys[j] = key_at<Key>(row, j * kSimdWidth + lane);
    left |= 1U << j;
  }
  uint mine = 0;
  for (uint place = 0; place < cut.k; ++place) {
    Best::State best = {0, 0};
    for (uint j = 0; j < kShortRow / kSimdWidth; ++j) {
      if (j * kSimdWidth >= args.length) break;
      if ((left >> j & 1) != 0) best = Best::combine(best, {keys[j], ~(j * kSimdWidth + lane)});
    }
    uint position = ~simd_shuffle(simd_scan<Best>(best, lane).second, ushort(kSimdWidth - 1));
    if (position % kSimdWidth == lane) left &= ~(1U << position / kSimdWidth);
    if (place == lane) mine = position;
  }
  if (number < args.count && lane < cut.k) out[number * cut.k + lane] = mine;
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
  weigh_span<Key>(source, for_row({histograms, progress, sums, &chosen}, args, group.y), args,
                  cut.pass, {cut.k, false}, bins, group.x, tid);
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
                     for_row({histograms, progress, sums, &chosen}, args, group.y), args,
                     {cut.k, false}, cuts + group.y, tid);
}

// The last tie is the k-th best, whose place is known, so it is not counted.
inline bool is_ahead(Cut<Key> cut, Key key, uint position) {
  return keeps(cut, key, position) && position != cut.last;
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
  for (uint i = group.x * args.span + tid; i < span_end(args, group.x); i += kThreads) {
    count += uint(is_ahead(boundary, key_at<Key>(row, i), i));
  }
  count = group_sum(count, totals, tid).total;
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
  for (uint tile = group.x * args.span; tile < end; tile += kThreads * kQuad) {
    uint first = tile + tid * kQuad;
    Key mine[kQuad];
    uint ahead = 0;
    for (uint j = 0; j < kQuad; ++j) {
      mine[j] = 0;
      if (first + j >= end) continue;
      mine[j] = key_at<Key>(row, first + j);
      ahead |= uint(is_ahead(boundary, mine[j], first + j)) << j;
    }
    Prefix<uint> prefix = group_sum(popcount(ahead), totals, tid);
    for (uint j = 0; j < kQuad; ++j) {
      uint i = first + j;
      uint rank = before + prefix.before + popcount(ahead & ((1U << j) - 1));
      if (i == boundary.last || (ahead >> j & 1) != 0) {
        long place = start + (i == boundary.last ? cut.k - 1 : rank);
        out[place] = i;
        if (cut.partition == 0) keys[place] = ~mine[j];
      } else if (cut.partition != 0 && i < end) {
        out[start + cut.k + (i - rank - uint(i > boundary.last))] = i;
      }
    }
    before += prefix.total;
  }
}
