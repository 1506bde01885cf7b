// A stable radix sort of rows of keys with their positions, and searches in sorted rows.
// MI_VARIANT is the key type.
#include "group.h"
#include "rows.h"

using namespace mi;

using Key = MI_VARIANT;

MI_CONSTANT uint kDigits = 256;

kernel void read_keys(device Key* keys [[buffer(0)]], const device char* data [[buffer(1)]],
                      constant RowArgs& args [[buffer(2)]],
                      uint2 group [[threadgroup_position_in_grid]],
                      uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  Split item = split(number, args.length);
  if (item.quotient >= args.count) return;
  keys[number] = key_at<Key>(row_at(data, args, item.quotient), uint(item.remainder));
}

// Ids that belong to no group sort after all the others.
kernel void read_groups(device Key* keys [[buffer(0)]], const device char* data [[buffer(1)]],
                        constant RowArgs& args [[buffer(2)]],
                        constant GroupArgs& groups [[buffer(3)]],
                        device atomic_uint* flag [[buffer(4)]],
                        uint2 group [[threadgroup_position_in_grid]],
                        uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  Split item = split(number, args.length);
  if (item.quotient >= args.count) return;
  long id = load<long>(row_at(data, args, item.quotient).data, args.data, item.remainder);
  long position = resolve(id, args.data.type, groups.groups, bounds_of(groups.bounds));
  keys[number] = Key(position < 0 ? groups.groups : position);
  if (position < 0 && raises(groups.bounds.mode)) raise_flag(flag);
}

// For short rows: each thread counts the keys that come before its own.
kernel void sort_by_rank(device Key* sorted_keys [[buffer(0)]],
                         device uint* sorted_positions [[buffer(1)]],
                         const device Key* keys [[buffer(2)]],
                         const device uint* positions [[buffer(3)]],
                         constant SortArgs& args [[buffer(4)]],
                         uint2 group [[threadgroup_position_in_grid]],
                         uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  Split item = split(number, args.length);
  if (item.quotient >= args.rows) return;
  const device Key* row = keys + item.quotient * args.length;
  uint place = uint(item.remainder);
  Key key = row[place];
  uint rank = 0;
  for (uint i = 0; i < args.length; ++i) rank += uint(row[i] < key || (row[i] == key && i < place));
  sorted_keys[item.quotient * args.length + rank] = key;
  if (rank < args.kept)
    sorted_positions[item.quotient * args.kept + rank] =
        args.numbered != 0 ? place : positions[number];
}

inline uint digit_of(Key key, constant SortArgs& args) { return uint(key >> args.shift) % kDigits; }

kernel void count_digits(device uint* counts [[buffer(0)]], const device Key* keys [[buffer(1)]],
                         constant SortArgs& args [[buffer(2)]],
                         uint2 group [[threadgroup_position_in_grid]],
                         uint tid [[thread_index_in_threadgroup]]) {
  threadgroup atomic_uint bins[kDigits];
  atomic_store_explicit(bins + tid, 0U, memory_order_relaxed);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  keys += long(group.y) * args.length;
  uint end = min((group.x + 1) * args.span, args.length);
  for (uint i = group.x * args.span + tid; i < end; i += kThreads) {
    atomic_fetch_add_explicit(bins + digit_of(keys[i], args), 1U, memory_order_relaxed);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  counts[(long(group.y) * args.spans + group.x) * kDigits + tid] =
      atomic_load_explicit(bins + tid, memory_order_relaxed);
}

inline uint lanes_where(bool condition) { return uint(simd_vote::vote_t(simd_ballot(condition))); }

// Thread d keeps the next free place for digit d.
kernel void sort_by_digit(
    device Key* sorted_keys [[buffer(0)]], device uint* sorted_positions [[buffer(1)]],
    const device Key* keys [[buffer(2)]], const device uint* positions [[buffer(3)]],
    constant SortArgs& args [[buffer(4)]], const device uint* counts [[buffer(5)]],
    uint2 group [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]]) {
  threadgroup uint totals[kSimdgroups];
  threadgroup uint sizes[kSimdgroups * kDigits];
  threadgroup uint places[kSimdgroups * kDigits];
  uint size = 0;
  uint next = 0;
  for (uint span = 0; span < args.spans; ++span) {
    uint count = counts[(long(group.y) * args.spans + span) * kDigits + tid];
    size += count;
    if (span < group.x) next += count;
  }
  for (uint s = 0; s < kSimdgroups; ++s) sizes[s * kDigits + tid] = 0;
  next += group_sum(size, totals, tid).before;

  long row = long(group.y) * args.length;
  uint end = min((group.x + 1) * args.span, args.length);
  for (uint tile = group.x * args.span; tile < end; tile += kThreads) {
    uint i = tile + tid;
    Key key = 0;
    uint position = i;
    if (i < end) key = keys[row + i];
    if (i < end && args.numbered == 0) position = positions[row + i];
    uint digit = digit_of(key, args);
    uint peers = lanes_where(i < end);
    for (uint bit = 1; bit < kDigits; bit *= 2) {
      uint set = lanes_where((digit & bit) != 0);
      peers &= (digit & bit) != 0 ? set : ~set;
    }
    uint rank = popcount(peers & ((1U << tid % kSimdWidth) - 1));
    uint cell = tid / kSimdWidth * kDigits + digit;
    if (i < end && rank == 0) sizes[cell] = popcount(peers);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint s = 0; s < kSimdgroups; ++s) {
      places[s * kDigits + tid] = next;
      next += sizes[s * kDigits + tid];
      sizes[s * kDigits + tid] = 0;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (i < end) {
      sorted_keys[row + places[cell] + rank] = key;
      sorted_positions[row + places[cell] + rank] = position;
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
  if (item.quotient >= args.count) return;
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
  Split item = split(thread_number(group, tid), args.on.length);
  if (item.quotient >= args.on.count) return;
  Offsets<3> at = locate<3>(args.on.lines, item.quotient);
  Key key = Key(item.remainder);
  if (args.on.strand[2].present != 0)
    key = load_key<Key>(values + at.of[2], args.on.strand[2], item.remainder);
  store_as(out + at.of[0] + item.remainder * args.on.strand[0].step,
           count_below(sequence + at.of[1], args.on.strand[1], uint(args.sequence_length), key,
                       args.right != 0));
}
