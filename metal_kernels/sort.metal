// A stable sort of rows of keys with their positions, and Search. MI_VARIANT is the key type.
//
// Where only values or their order are wanted, rows that fit in a tile take one dispatch:
//   sort_short_rows  is a merge sort in threadgroup memory
//
// Otherwise the keys are first put in scratch:
//   read_keys      from values
//   read_groups    from the ids of groups
//
// Short rows are then sorted in one dispatch:
//   sort_by_rank   counts the keys that come before each
// Others get a radix sort, in which threadgroup (x, y) takes span x of row y. For each digit:
//   count_digits   makes a histogram of each span
//   sum_digits     turns those into running sums, if the row has many spans
//   sort_by_digit  moves each key to its place
// With few spans, sort_by_digit also makes the next digit's histograms, which follow its own. Only
// the first digit then needs count_digits.
//
// Three kernels read sorted rows:
//   take_sorted    copies the values in their order
//   flag_firsts    flags each key that differs from the one before
//   search_sorted  is Search, and also finds where each group starts
#include "group.h"
#include "rows.h"

using namespace mi;
using namespace operand::search;

using Key = MI_VARIANT;

inline void copy_value(device char* out, long number, Row row, uint position) {
  constant Strand& data = row.args->data;
  store_bits(out + number * data.width, data.width,
             load_bits(row.data + row.location + position * data.step, data.width));
}

// A thread's run of a row, with the position that each key came from.
struct SortedRun {
  Key keys[kRun];
  ushort positions[kRun];
};

// Only neighbours are exchanged, so that ties keep their order.
inline SortedRun sorted_run(Row row, uint first) {
  KeyRun<Key, kRun> loaded = keys_at<Key, kRun>(row, first);
  SortedRun run;
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    // What lies past the row's end stays there.
    run.keys[j] = has_bit(loaded.present, j) ? loaded.of[j] : ~Key(0);
    run.positions[j] = ushort(first + j);
  }
  MI_UNROLL for (int round = 0; round < kRun; ++round) {
    MI_UNROLL for (int j = round % 2; j + 1 < kRun; j += 2) {
      Key low = run.keys[j];
      Key high = run.keys[j + 1];
      ushort of_low = run.positions[j];
      ushort of_high = run.positions[j + 1];
      run.keys[j] = high < low ? high : low;
      run.keys[j + 1] = high < low ? low : high;
      run.positions[j] = high < low ? of_high : of_low;
      run.positions[j + 1] = high < low ? of_low : of_high;
    }
  }
  return run;
}

// The run at `first` in the merge of sorted entries [begin, middle) and [middle, end).
inline SortedRun merged_run(const threadgroup Key* keys, const threadgroup ushort* positions,
                            uint begin, uint middle, uint end, uint first) {
  // A binary search for where the left side stands when the merge reaches `first`.
  uint left = max(first + middle, end + begin) - end;
  uint limit = min(first, middle);
  while (left < limit) {
    uint probe = (left + limit) / 2;
    if (keys[probe] <= keys[middle + first - probe - 1]) {
      left = probe + 1;
    } else {
      limit = probe;
    }
  }
  uint right = middle + first - left;
  // A side that has run out is never taken, so any key can stand for its next.
  Key of_left = keys[left];
  Key of_right = keys[min(right, end - 1)];
  SortedRun run;
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    bool is_left = right == end || (left < middle && of_left <= of_right);
    uint taken = is_left ? left : right;
    run.keys[j] = is_left ? of_left : of_right;
    run.positions[j] = positions[taken];
    Key next = keys[min(taken + 1, end - 1)];
    of_left = is_left ? next : of_left;
    of_right = is_left ? of_right : next;
    left += uint(is_left);
    right += uint(!is_left);
  }
  return run;
}

// A threadgroup takes as many whole rows as fit in a tile, each padded to whole runs.
kernel void sort_short_rows(device char* out [[buffer(0)]], const device char* data [[buffer(1)]],
                            constant RowArgs& args [[buffer(2)]],
                            constant ShortSortArgs& results [[buffer(3)]],
                            const device uint* origins [[buffer(4)]],
                            uint2 group [[threadgroup_position_in_grid]],
                            uint tid [[thread_index_in_threadgroup]]) {
  threadgroup Key keys[kTile];
  threadgroup ushort positions[kTile];
  uint runs = (args.length + kRun - 1) / kRun;
  uint rows_per_group = kThreads / runs;
  long row_number = thread_number(group, 0) / kThreads * rows_per_group + tid / runs;
  bool has_run = tid / runs < rows_per_group && row_number < args.rows;
  Row row = row_at(data, args, row_number);
  uint first = tid % runs * kRun;
  uint padded = runs * kRun;
  uint row_start = tid * kRun - first;

  SortedRun run = sorted_run(row, has_run ? first : args.length);
  for (uint sorted = kRun; sorted < padded; sorted *= 2) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    MI_UNROLL for (int j = 0; j < kRun; ++j) {
      keys[tid * kRun + j] = run.keys[j];
      positions[tid * kRun + j] = run.positions[j];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (!has_run) continue;
    uint begin = first & ~(2 * sorted - 1);
    run = merged_run(keys + row_start, positions + row_start, begin, min(begin + sorted, padded),
                     min(begin + 2 * sorted, padded), first);
  }

  if (!has_run) return;
  long first_result = row_number * results.kept + first;
  origins += row_number * args.length;
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    if (first + j >= results.kept) continue;
    uint position = run.positions[j];
    if (results.gives_values != 0) {
      copy_value(out, first_result + j, row, position);
    } else {
      if (results.has_origins != 0) position = origins[position];
      store_as(out + (first_result + j) * sizeof(uint), position);
    }
  }
}

kernel void read_keys(device Key* keys [[buffer(0)]], const device char* data [[buffer(1)]],
                      constant RowArgs& args [[buffer(2)]],
                      uint2 group [[threadgroup_position_in_grid]],
                      uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  Split item = split(number, args.length);
  long row = item.quotient;
  if (row >= args.rows) return;
  keys[number] = key_at<Key>(row_at(data, args, row), uint(item.remainder));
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
  long row = item.quotient;
  if (row >= args.rows) return;
  long id = load<long>(data + location_of(args.walk, 0, row), args.data, item.remainder);
  long position = resolve(id, args.data.type, groups.groups, bounds_of(groups.bounds));
  keys[number] = Key(position);
  if (position < 0 && raises(groups.bounds.mode)) raise_flag(flag);
}

// A thread, or a simdgroup, counts the keys that come before its own.
kernel void sort_by_rank(device Key* sorted_keys [[buffer(0)]],
                         device uint* sorted_positions [[buffer(1)]],
                         const device Key* keys [[buffer(2)]],
                         const device uint* positions [[buffer(3)]],
                         constant SortArgs& args [[buffer(4)]],
                         uint2 group [[threadgroup_position_in_grid]],
                         uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid) >> ctz(args.threads_per_key);
  Split item = split(number, args.length);
  long row = item.quotient;
  if (row >= args.rows) return;
  const device Key* row_keys = keys + row * args.length;
  uint place = uint(item.remainder);
  Key key = row_keys[place];
  uint rank = 0;
  for (uint i = tid % args.threads_per_key; i < args.length; i += args.threads_per_key) {
    Key other = row_keys[i];
    rank += uint(other < key || (other == key && i < place));
  }
  if (args.threads_per_key > 1) rank = simd_sum(rank);
  if (tid % args.threads_per_key != 0) return;
  sorted_keys[row * args.length + rank] = key;
  sorted_positions[row * args.length + rank] =
      args.makes_positions != 0 ? place : positions[number];
}

inline uint digit_of(Key key, constant SortArgs& args) { return uint(key >> args.shift) % kBins; }

inline long words_of_histograms(constant SortArgs& args) { return args.rows * args.spans * kBins; }

kernel void count_digits(device uint* histograms [[buffer(0)]],
                         const device Key* keys [[buffer(1)]],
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
  histograms += (long(group.y) * args.spans + group.x) * kBins + tid;
  *histograms = atomic_load_explicit(bins + tid, memory_order_relaxed);
  for (uint pass = 1; pass <= args.counted_ahead; ++pass)
    histograms[pass * words_of_histograms(args)] = 0;
}

// Threadgroup (d, y) adds to each span's count of digit d those of the spans before it in row y.
kernel void sum_digits(device uint* histograms [[buffer(0)]], constant SortArgs& args [[buffer(1)]],
                       uint2 group [[threadgroup_position_in_grid]],
                       uint tid [[thread_index_in_threadgroup]]) {
  threadgroup uint totals[kSimdgroups];
  histograms += long(group.y) * args.spans * kBins + group.x;
  uint before = 0;
  for (uint first = 0; first < args.spans; first += kThreads) {
    uint span = first + tid;
    uint count = span < args.spans ? histograms[span * kBins] : 0;
    Prefix<uint> prefix = group_sum(count, totals, tid);
    if (span < args.spans) histograms[span * kBins] = before + prefix.before + count;
    before += prefix.total;
  }
}

// The sum of one bin over `count` histograms.
inline uint sum_of_bin(const device uint* bin, uint count) {
  uint sum = 0;
  for (uint first = 0; first < count; first += 2 * kRun) {
    uint parts[2 * kRun] = {};
    MI_UNROLL for (uint j = 0; j < 2 * kRun; ++j) {
      if (first + j < count) parts[j] = bin[(first + j) * kBins];
    }
    MI_UNROLL for (uint j = 0; j < 2 * kRun; ++j) sum += parts[j];
  }
  return sum;
}

// How often one digit occurs in the spans before `span`. `bin` is its bin in the first histogram.
inline uint count_before(const device uint* bin, constant SortArgs& args, uint span) {
  if (args.has_running_sums == 0) return sum_of_bin(bin, span);
  return span == 0 ? 0 : bin[(span - 1) * kBins];
}

// How many earlier keys of the simdgroup have this digit. `digit_counts` counts them from call to
// call.
inline uint rank_in_simdgroup(uint digit, bool is_key, threadgroup ushort* digit_counts,
                              uint lane) {
  // The lanes that have the same digit, narrowed a bit at a time.
  uint peers = lanes_where(is_key);
  MI_UNROLL for (uint bit = 1; bit < kBins; bit *= 2) {
    uint set = lanes_where((digit & bit) != 0);
    peers &= (digit & bit) != 0 ? set : ~set;
  }
  uint rank = popcount(peers & ((1U << lane) - 1));
  simdgroup_barrier(mem_flags::mem_threadgroup);
  uint earlier = digit_counts[digit];
  simdgroup_barrier(mem_flags::mem_threadgroup);
  if (is_key && rank == 0) digit_counts[digit] = ushort(earlier + popcount(peers));
  return earlier + rank;
}

// A tile is sorted in threadgroup memory first, so that neighbouring threads write neighbours.
kernel void sort_by_digit(
    device Key* sorted_keys [[buffer(0)]], device uint* sorted_positions [[buffer(1)]],
    const device Key* keys [[buffer(2)]], const device uint* positions [[buffer(3)]],
    constant SortArgs& args [[buffer(4)]], device uint* histograms [[buffer(5)]],
    uint2 group [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]]) {
  threadgroup uint totals[kSimdgroups];
  threadgroup ushort digit_counts[kSimdgroups * kBins];
  threadgroup uint tile_to_row[kBins];
  threadgroup Key tile_keys[kTile];
  threadgroup uint tile_positions[kTile];
  histograms += long(group.y) * args.spans * kBins;
  device atomic_uint* next_histograms =
      reinterpret_cast<device atomic_uint*>(histograms + words_of_histograms(args));
  histograms += tid;
  // Thread d keeps the row's next free place for digit d. Before it come all smaller digits, and
  // digit d of the earlier spans.
  uint next = count_before(histograms, args, group.x) +
              group_sum(count_before(histograms, args, args.spans), totals, tid).before;

  long row_start = long(group.y) * args.length;
  uint end = min((group.x + 1) * args.span, args.length);
  uint lane = tid % kSimdWidth;
  threadgroup ushort* own_counts = digit_counts + tid / kSimdWidth * kBins;
  for (uint tile = group.x * args.span; tile < end; tile += kTile) {
    // Each simdgroup loads its part of the tile, and ranks each key among those of the same digit.
    for (uint digit = lane; digit < kBins; digit += kSimdWidth) own_counts[digit] = 0;
    uint first = tile + (tid - lane) * kRun + lane;
    Key mine[kRun] = {};
    uint origins[kRun];
    uint ranks[kRun];
    MI_UNROLL for (uint j = 0; j < kRun; ++j) {
      uint i = first + j * kSimdWidth;
      origins[j] = i;
      if (i < end) mine[j] = keys[row_start + i];
      if (i < end && args.makes_positions == 0) origins[j] = positions[row_start + i];
    }
    MI_UNROLL for (uint j = 0; j < kRun; ++j) {
      ranks[j] = rank_in_simdgroup(digit_of(mine[j], args), first + j * kSimdWidth < end,
                                   own_counts, lane);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    // Thread d turns the simdgroups' counts of digit d into where those keys start in the tile.
    uint size = 0;
    for (uint s = 0; s < kSimdgroups; ++s) size += digit_counts[s * kBins + tid];
    uint start = group_sum(size, totals, tid).before;
    tile_to_row[tid] = next - start;
    next += size;
    for (uint s = 0; s < kSimdgroups; ++s) {
      uint count = digit_counts[s * kBins + tid];
      digit_counts[s * kBins + tid] = ushort(start);
      start += count;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    // The keys go to their places in the tile, and from there to those in the row.
    MI_UNROLL for (uint j = 0; j < kRun; ++j) {
      if (first + j * kSimdWidth >= end) continue;
      uint place = own_counts[digit_of(mine[j], args)] + ranks[j];
      tile_keys[place] = mine[j];
      tile_positions[place] = origins[j];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    for (uint i = tid; i < min(end - tile, uint(kTile)); i += kThreads) {
      Key key = tile_keys[i];
      uint place = tile_to_row[digit_of(key, args)] + i;
      sorted_keys[row_start + place] = key;
      sorted_positions[row_start + place] = tile_positions[i];
      if (args.counted_ahead == 0) continue;
      uint bin = place / args.span * kBins + digit_of(key >> kDigitBits, args);
      atomic_fetch_add_explicit(next_histograms + bin, 1U, memory_order_relaxed);
    }
  }
}

kernel void take_sorted(device char* out [[buffer(0)]], const device char* data [[buffer(1)]],
                        constant RowArgs& args [[buffer(2)]],
                        const device uint* order [[buffer(3)]],
                        uint2 group [[threadgroup_position_in_grid]],
                        uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  long row = split(number, args.length).quotient;
  if (row >= args.rows) return;
  copy_value(out, number, row_at(data, args, row), order[number]);
}

// As in MLX, every NaN differs from the one before.
kernel void flag_firsts(device uchar* firsts [[buffer(0)]], const device Key* keys [[buffer(1)]],
                        constant RowArgs& args [[buffer(2)]],
                        uint2 group [[threadgroup_position_in_grid]],
                        uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  Split item = split(number, args.length);
  long row = item.quotient;
  if (row >= args.rows) return;
  Key key = keys[number];
  bool is_nan = is_inexact(args.data.type) && key == ~Key(0) << (8 * sizeof(Key) - args.key_bits);
  firsts[number] = uchar(item.remainder == 0 || is_nan || key != keys[number - 1]);
}

// How many keys of a sorted line are below `key`, or with `right` not above it.
inline uint count_below(const device char* line, constant Strand& strand, uint length, Key key,
                        bool right) {
  uint found = 0;
  while (length > 0) {
    uint stride = (length + 1) / 2;
    Key probed = load_key<Key>(line, strand, found + stride - 1);
    if (probed < key || (right && probed == key)) found += stride;
    length -= stride;
  }
  return found;
}

// If the values are left out, it looks for 0, 1, 2 and so on. A boolean result is membership.
kernel void search_sorted(device char* out [[buffer(0)]], const device char* sequence [[buffer(1)]],
                          const device char* values [[buffer(2)]],
                          constant SearchArgs& args [[buffer(3)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  Split item = split(thread_number(group, tid), args.lines.length);
  long row = item.quotient;
  long i = item.remainder;
  if (row >= args.lines.count) return;
  Locations<kOperandCount> at = locate<kOperandCount>(args.lines.walk, row);
  Key key = Key(i);
  if (is_present(args.lines.strand[kValues]))
    key = load_key<Key>(values + at.of[kValues], args.lines.strand[kValues], i);
  const device char* line = sequence + at.of[kSequence];
  constant Strand& strand = args.lines.strand[kSequence];
  uint length = uint(args.sequence_length);
  uint place = count_below(line, strand, length, key, args.right != 0);
  out += at.of[kOut] + i * args.lines.strand[kOut].step;
  if (args.lines.strand[kOut].type == Type::bool_) {
    // NaNs share a key, but equal nothing.
    bool is_nan = is_inexact(strand.type) && key == ~Key(0);
    store_as(out, uchar(place < length && !is_nan && load_key<Key>(line, strand, place) == key));
  } else {
    store_as(out, place);
  }
}
