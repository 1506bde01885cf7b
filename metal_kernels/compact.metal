// Compact. Threadgroup (x, y) takes span x of batch y.
//
//   1. count_spans  counts the true entries of each span
//   2. write_spans  adds up the counts before its own span, and writes its part of the output
//
// A true entry's rank is the number of true entries before it. write_spans lists a tile's true
// entries in threadgroup memory first, so that neighbouring threads write neighbouring elements.
#include "group.h"
#include "runs.h"

using namespace mi;
using namespace operand::compact;

MI_CONSTANT ushort kNotReplaced = 0xffff;

// Bit j says whether entry first + j is true.
inline uint true_entries(const device char* mask, constant CompactArgs& args, long batch_location,
                         long first) {
  uint wanted = within<kMaskRun>(args.length - first);
  if (args.entries.rank == 1)
    return load_flags<kMaskRun>(mask, args.mask, batch_location + first * args.mask.step, wanted);
  uint flags = 0;
  for (int j = 0; has_bit(wanted, j); ++j) {
    flags |= load_flags<1>(mask, args.mask,
                           batch_location + location_of(args.entries, kMask, first + j), 1)
             << j;
  }
  return flags;
}

kernel void count_spans(device ulong* counts [[buffer(0)]], const device char* mask [[buffer(1)]],
                        constant CompactArgs& args [[buffer(2)]],
                        uint2 group [[threadgroup_position_in_grid]],
                        uint tid [[thread_index_in_threadgroup]]) {
  threadgroup uint totals[kSimdgroups];
  long batch_location = location_of(args.batches, kMask, group.y);
  long end = (group.x + 1) * args.span;
  uint count = 0;
  for (long first = group.x * args.span + tid * kMaskRun; first < end; first += kMaskTile) {
    count += popcount(true_entries(mask, args, batch_location, first));
  }
  count = group_count(count, totals, tid);
  if (tid == 0) counts[group.y * args.spans + group.x] = count;
}

inline void store_coordinates(device char* out, constant CompactArgs& args, long rank, long entry) {
  for (int d = args.dimensions - 1; d >= 0; --d) {
    Split parts = {0, entry};
    if (d > 0) parts = split(entry, args.shape[d]);
    store_as(out + (d * args.capacity + rank) * args.width, int(parts.remainder));
    entry = parts.quotient;
  }
}

// A tile of the mask, and the `count` neighbouring elements of the output that follow from it.
struct Tile {
  long first;       // its first entry
  long first_rank;  // the rank of its first true entry
  uint count;
  // For each of those elements, its entry. In an expansion, its rank or kNotReplaced. Both count
  // from the tile's first.
  const threadgroup ushort* places;
};

// Where element i of the tile's output comes from.
template <bool kOneDimension>
inline const device char* element_to_copy(const device char* values, const device char* source,
                                          constant CompactArgs& args, Tile tile, uint i) {
  bool expands = args.output == CompactOutput::expanded;
  uint place = tile.places[i];
  if (expands && place != kNotReplaced && tile.first_rank + place < args.capacity)
    return source + (tile.first_rank + place) * args.source_step;
  long entry = tile.first + (expands ? i : place);
  return values +
         (kOneDimension ? entry * args.values.step : location_of(args.entries, kValues, entry));
}

template <typename Word>
inline void move_tile(device char* out, const device char* values, const device char* source,
                      constant CompactArgs& args, Tile tile, uint tid) {
  for (uint start = tid; start < tile.count; start += kQuad * kThreads) {
    Word words[kQuad] = {};
    MI_UNROLL for (int j = 0; j < kQuad; ++j) {
      uint i = start + j * kThreads;
      if (i < tile.count)
        words[j] = load_as<Word>(element_to_copy<true>(values, source, args, tile, i));
    }
    MI_UNROLL for (int j = 0; j < kQuad; ++j) {
      uint i = start + j * kThreads;
      if (i < tile.count) store_as(out + i * sizeof(Word), words[j]);
    }
  }
}

inline void write_tile(device char* out, const device char* values, const device char* source,
                       constant CompactArgs& args, Tile tile, uint tid) {
  if (args.output == CompactOutput::coordinates) {
    for (uint i = tid; i < tile.count; i += kThreads)
      store_coordinates(out, args, tile.first_rank + i, tile.first + tile.places[i]);
    return;
  }
  out += (args.output == CompactOutput::expanded ? tile.first : tile.first_rank) * args.width;
  if (args.entries.rank > 1) {
    for (uint i = tid; i < tile.count; i += kThreads) {
      store_bits(out + i * args.width, args.width,
                 load_bits(element_to_copy<false>(values, source, args, tile, i), args.width));
    }
  } else if (args.width == 4) {
    move_tile<uint>(out, values, source, args, tile, tid);
  } else if (args.width == 2) {
    move_tile<ushort>(out, values, source, args, tile, tid);
  } else if (args.width == 1) {
    move_tile<uchar>(out, values, source, args, tile, tid);
  } else {
    move_tile<ulong>(out, values, source, args, tile, tid);
  }
}

kernel void write_spans(device char* out [[buffer(0)]], const device char* mask [[buffer(1)]],
                        constant CompactArgs& args [[buffer(2)]],
                        const device ulong* counts [[buffer(3)]],
                        const device char* values [[buffer(4)]],
                        const device char* source [[buffer(5)]],
                        device atomic_uint* flag [[buffer(6)]],
                        uint2 group [[threadgroup_position_in_grid]],
                        uint tid [[thread_index_in_threadgroup]]) {
  threadgroup ulong sums[kSimdgroups];
  threadgroup uint totals[kSimdgroups];
  threadgroup ushort places[kMaskTile];
  Locations<kOperandCount> at = locate<kOperandCount>(args.batches, group.y);
  out += at.of[kOut];
  counts += group.y * args.spans;
  long total = long(sum_of(counts, args.spans, sums, tid));
  if (args.output == CompactOutput::count) {
    store_bits(out, args.width, ulong(total));
    return;
  }
  if (args.checked != 0 && total > args.capacity) raise_flag(flag);

  long before = long(sum_of(counts, group.x, sums, tid));
  long end = min((group.x + 1) * args.span, args.length);
  bool expands = args.output == CompactOutput::expanded;
  for (long first = group.x * args.span; first < end; first += kMaskTile) {
    long room = expands ? end - first : args.capacity - before;
    if (room <= 0) break;
    uint flags = true_entries(mask, args, at.of[kMask], first + tid * kMaskRun);
    Prefix<uint> prefix = group_sum(popcount(flags), totals, tid);
    uint rank = prefix.before;
    if (expands) {
      for (int j = 0; j < kMaskRun; ++j)
        places[tid * kMaskRun + j] = has_bit(flags, j) ? ushort(rank++) : ushort(kNotReplaced);
    } else {
      for (; flags != 0; flags &= flags - 1) places[rank++] = ushort(tid * kMaskRun + ctz(flags));
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    long count = expands ? kMaskTile : prefix.total;
    Tile tile = {first, before, uint(min(room, count)), places};
    write_tile(out, values + at.of[kValues], source + at.of[kSource], args, tile, tid);
    before += prefix.total;
  }
  if (expands) return;

  // All threadgroups of the batch share the padding.
  int arrays = args.output == CompactOutput::coordinates ? args.dimensions : 1;
  for (long rank = total + group.x * kThreads + tid; rank < args.capacity;
       rank += args.spans * kThreads) {
    for (int d = 0; d < arrays; ++d)
      store_bits(out + (d * args.capacity + rank) * args.width, args.width, args.fill);
  }
}
