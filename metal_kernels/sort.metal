// A stable radix sort of rows of keys with their positions, and searches in sorted rows.
// MI_VARIANT is the key type.
#include "group.h"
#include "rows.h"

using namespace mi;
using namespace operand::search;

using Key = MI_VARIANT;

kernel void read_keys(device Key* keys [[buffer(0)]], const device char* data [[buffer(1)]],
                      constant RowArgs& args [[buffer(2)]],
                      uint2 group [[threadgroup_position_in_grid]],
                      uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  Split item = split(number, args.length);
  if (item.quotient >= args.rows) return;
  keys[number] = key_at<Key>(row_at(data, args, item.quotient), uint(item.remainder));
}

// Ids that belong to no group resolve to -1, which sorts after all the others.
kernel void read_groups(device Key* keys [[buffer(0)]], const device char* data [[buffer(1)]],
                        constant RowArgs& args [[buffer(2)]],
                        constant GroupArgs& groups [[buffer(3)]],
                        device atomic_uint* flag [[buffer(4)]],
                        uint2 group [[threadgroup_position_in_grid]],
                        uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  Split item = split(number, args.length);
  if (item.quotient >= args.rows) return;
  long id = load<long>(data + location_of(args.walk, 0, item.quotient), args.data, item.remainder);
  long position = resolve(id, args.data.type, groups.groups, bounds_of(groups.bounds));
  keys[number] = Key(position);
  if (position < 0 && raises(groups.bounds.mode)) raise_flag(flag);
}

// For short rows: a thread, or a simdgroup, counts the keys that come before its own.
kernel void sort_by_rank(device Key* sorted_keys [[buffer(0)]],
                         device uint* sorted_positions [[buffer(1)]],
                         const device Key* keys [[buffer(2)]],
                         const device uint* positions [[buffer(3)]],
                         constant SortArgs& args [[buffer(4)]],
                         uint2 group [[threadgroup_position_in_grid]],
                         uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid) >> ctz(args.threads_per_key);
  Split item = split(number, args.length);
  if (item.quotient >= args.rows) return;
  const device Key* row = keys + item.quotient * args.length;
  uint place = uint(item.remainder);
  Key key = row[place];
  uint rank = 0;
  for (uint i = tid % args.threads_per_key; i < args.length; i += args.threads_per_key) {
    Key other = row[i];
    rank += uint(other < key || (other == key && i < place));
  }
  if (args.threads_per_key > 1) rank = simd_sum(rank);
  if (tid % args.threads_per_key != 0) return;
  sorted_keys[item.quotient * args.length + rank] = key;
  if (rank < args.kept)
    sorted_positions[item.quotient * args.kept + rank] =
        args.makes_positions != 0 ? place : positions[number];
}

inline uint digit_of(Key key, constant SortArgs& args) { return uint(key >> args.shift) % kBins; }

kernel void count_digits(device uint* counts [[buffer(0)]], const device Key* keys [[buffer(1)]],
                         constant SortArgs& args [[buffer(2)]],
                         uint2 group [[threadgroup_position_in_grid]],
                         uint tid [[thread_index_in_threadgroup]]) {
  threadgroup atomic_uint bins[kBins];
  atomic_store_explicit(bins + tid, 0U, memory_order_relaxed);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  keys += long(group.y) * args.length;
  uint end = min((group.x + 1) * args.span, args.length);
  for (uint first = group.x * args.span + tid; first < end; first += kTile) {
    Key mine[kRun] = {};
    MI_UNROLL for (uint j = 0; j < kRun; ++j) {
      if (first + j * kThreads < end) mine[j] = keys[first + j * kThreads];
    }
    MI_UNROLL for (uint j = 0; j < kRun; ++j) {
      if (first + j * kThreads < end)
        atomic_fetch_add_explicit(bins + digit_of(mine[j], args), 1U, memory_order_relaxed);
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  counts[(long(group.y) * args.spans + group.x) * kBins + tid] =
      atomic_load_explicit(bins + tid, memory_order_relaxed);
}

// For a row of many spans, adds to each count of one digit those of the spans before.
kernel void sum_digits(device uint* counts [[buffer(0)]], constant SortArgs& args [[buffer(1)]],
                       uint2 group [[threadgroup_position_in_grid]],
                       uint tid [[thread_index_in_threadgroup]]) {
  threadgroup uint totals[kSimdgroups];
  counts += long(group.y) * args.spans * kBins + group.x;
  uint before = 0;
  for (uint first = 0; first < args.spans; first += kThreads) {
    uint span = first + tid;
    uint count = span < args.spans ? counts[span * kBins] : 0;
    Prefix<uint> prefix = group_sum(count, totals, tid);
    if (span < args.spans) counts[span * kBins] = before + prefix.before + count;
    before += prefix.total;
  }
}

inline uint count_before(const device uint* column, constant SortArgs& args, uint span) {
  if (args.has_running_sums == 0) return sum_of_bin(column, span);
  return span == 0 ? 0 : column[(span - 1) * kBins];
}

inline uint lanes_where(bool condition) { return uint(simd_vote::vote_t(simd_ballot(condition))); }

// How many earlier keys of the simdgroup have this digit. `sizes` counts them from call to call.
inline uint rank_in_simdgroup(uint digit, bool is_key, threadgroup ushort* sizes, uint lane) {
  uint peers = lanes_where(is_key);
  MI_UNROLL for (uint bit = 1; bit < kBins; bit *= 2) {
    uint set = lanes_where((digit & bit) != 0);
    peers &= (digit & bit) != 0 ? set : ~set;
  }
  uint rank = popcount(peers & ((1U << lane) - 1));
  simdgroup_barrier(mem_flags::mem_threadgroup);
  uint earlier = sizes[digit];
  simdgroup_barrier(mem_flags::mem_threadgroup);
  if (is_key && rank == 0) sizes[digit] = ushort(earlier + popcount(peers));
  return earlier + rank;
}

// Thread d keeps the next free place for digit d. A tile is sorted in threadgroup memory first, so
// that neighbouring threads write neighbours.
kernel void sort_by_digit(
    device Key* sorted_keys [[buffer(0)]], device uint* sorted_positions [[buffer(1)]],
    const device Key* keys [[buffer(2)]], const device uint* positions [[buffer(3)]],
    constant SortArgs& args [[buffer(4)]], const device uint* counts [[buffer(5)]],
    uint2 group [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]]) {
  threadgroup uint totals[kSimdgroups];
  threadgroup ushort sizes[kSimdgroups * kBins];
  threadgroup uint shifts[kBins];
  threadgroup Key tile_keys[kTile];
  threadgroup uint tile_positions[kTile];
  counts += long(group.y) * args.spans * kBins + tid;
  uint next = count_before(counts, args, group.x) +
              group_sum(count_before(counts, args, args.spans), totals, tid).before;

  long row = long(group.y) * args.length;
  uint end = min((group.x + 1) * args.span, args.length);
  uint lane = tid % kSimdWidth;
  threadgroup ushort* own_sizes = sizes + tid / kSimdWidth * kBins;
  for (uint tile = group.x * args.span; tile < end; tile += kTile) {
    for (uint digit = lane; digit < kBins; digit += kSimdWidth) own_sizes[digit] = 0;
    uint first = tile + (tid - lane) * kRun + lane;
    Key mine[kRun] = {};
    uint origins[kRun];
    uint ranks[kRun];
    MI_UNROLL for (uint j = 0; j < kRun; ++j) {
      uint i = first + j * kSimdWidth;
      origins[j] = i;
      if (i < end) mine[j] = keys[row + i];
      if (i < end && args.makes_positions == 0) origins[j] = positions[row + i];
    }
    MI_UNROLL for (uint j = 0; j < kRun; ++j) {
      ranks[j] =
          rank_in_simdgroup(digit_of(mine[j], args), first + j * kSimdWidth < end, own_sizes, lane);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    uint size = 0;
    for (uint s = 0; s < kSimdgroups; ++s) size += sizes[s * kBins + tid];
    uint start = group_sum(size, totals, tid).before;
    shifts[tid] = next - start;
    next += size;
    for (uint s = 0; s < kSimdgroups; ++s) {
      uint some = sizes[s * kBins + tid];
      sizes[s * kBins + tid] = ushort(start);
      start += some;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    MI_UNROLL for (uint j = 0; j < kRun; ++j) {
      if (first + j * kSimdWidth >= end) continue;
      uint place = own_sizes[digit_of(mine[j], args)] + ranks[j];
      tile_keys[place] = mine[j];
      tile_positions[place] = origins[j];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    for (uint i = tid; i < min(end - tile, uint(kTile)); i += kThreads) {
      Key key = tile_keys[i];
      uint place = shifts[digit_of(key, args)] + i;
      sorted_keys[row + place] = key;
      sorted_positions[row + place] = tile_positions[i];
    }
  }
}

// As in MLX, every NaN differs from the one before.
kernel void flag_firsts(device uchar* firsts [[buffer(0)]], const device Key* keys [[buffer(1)]],
                        constant RowArgs& args [[buffer(2)]],
                        uint2 group [[threadgroup_position_in_grid]],
                        uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  Split item = split(number, args.length);
  if (item.quotient >= args.rows) return;
  Key key = keys[number];
  bool is_nan = is_inexact(args.data.type) && key == ~Key(0) << (8 * sizeof(Key) - args.key_bits);
  firsts[number] = uchar(item.remainder == 0 || is_nan || key != keys[number - 1]);
}

// How many keys of a sorted line are below `key`, or with `right` not above it.
inline uint count_below(const device char* line, constant Strand& strand, uint length, Key key,
                        bool right) {
  uint found = 0;
  while (length > 0) {
    uint some = (length + 1) / 2;
    Key probed = load_key<Key>(line, strand, found + some - 1);
    if (probed < key || (right && probed == key)) found += some;
    length -= some;
  }
  return found;
}

// Values that are left out count up from 0, which finds where each group starts.
kernel void search_sorted(device char* out [[buffer(0)]], const device char* sequence [[buffer(1)]],
                          const device char* values [[buffer(2)]],
                          constant SearchArgs& args [[buffer(3)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  Split item = split(thread_number(group, tid), args.lines.length);
  if (item.quotient >= args.lines.count) return;
  Locations<kOperandCount> at = locate<kOperandCount>(args.lines.walk, item.quotient);
  Key key = Key(item.remainder);
  if (is_present(args.lines.strand[kValues]))
    key = load_key<Key>(values + at.of[kValues], args.lines.strand[kValues], item.remainder);
  store_as(out + at.of[kOut] + item.remainder * args.lines.strand[kOut].step,
           count_below(sequence + at.of[kSequence], args.lines.strand[kSequence],
                       uint(args.sequence_length), key, args.right != 0));
}
