// Folding segments of plain data, for reduce.metal and segment_softmax.metal.
#pragma once

#include "offsets.h"
#include "pyramid.h"

using namespace operand::segment;

// One line of the data.
struct PlainEntries {
  const device char* data;
  constant SegmentArgs* args;
  long location;
  bool loads_vectors;
};

inline PlainEntries plain_entries(const device char* data, constant SegmentArgs& args, long line) {
  constant Strand& strand = args.lines.strand[kData];
  return {data, &args, location_of(args.lines.walk, kData, line), strand.step == strand.width};
}

inline Batch batch_at(thread const PlainEntries& entries, long first, uint wanted) {
  constant Strand& strand = entries.args->lines.strand[kData];
  // Entries outside the range load too, so that the run stays a vector.
  uint loaded = entries.loads_vectors ? within<kRun>(entries.args->entries - first) : wanted;
  return {Cell::load_along(entries.data, strand, entries.location + first * strand.step, loaded),
          wanted};
}

// A tile that reaches past the end of a segment is never read, so it is not folded.
template <typename Entries>
inline Partial fold_tile(thread const Entries& entries, const device char* offsets,
                         constant SegmentArgs& args, constant PyramidArgs& shape, long line,
                         long tile) {
  constant Strand& strand = args.lines.strand[kOffsets];
  offsets += location_of(args.lines.walk, kOffsets, line);
  long begin = tile * shape.tile;
  long next = offsets_up_to(offsets, strand, 0, args.lines.length, begin);
  if (load<long>(offsets, strand, next) < begin + shape.tile) return nothing();
  return fold_entries(entries, begin, begin + shape.tile);
}

kernel void fold_plain_tiles(device Partial* pyramid [[buffer(0)]],
                             const device char* data [[buffer(1)]],
                             const device char* offsets [[buffer(2)]],
                             constant SegmentArgs& args [[buffer(6)]],
                             constant PyramidArgs& shape [[buffer(7)]],
                             uint2 group [[threadgroup_position_in_grid]],
                             uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  Split item = split(number, shape.lines);
  long tile = item.quotient;
  long line = item.remainder;
  if (tile >= shape.tiles) return;
  PlainEntries entries = plain_entries(data, args, line);
  pyramid[number] = fold_tile(entries, offsets, args, shape, line, tile);
}

struct Range {
  long begin;
  long end;
};

// The entries of a segment. Bad offsets raise the flag, and give a negative `begin`.
inline Range range_of(const device char* offsets, constant SegmentArgs& args, LinePosition segment,
                      device atomic_uint* flag) {
  constant Strand& strand = args.lines.strand[kOffsets];
  offsets += location_of(args.lines.walk, kOffsets, segment.line);
  Range range = {load<long>(offsets, strand, segment.index),
                 load<long>(offsets, strand, segment.index + 1)};
  if (!is_valid_offset(range.begin, range.end, args.entries)) range.begin = -1;
  if (range.begin < 0) raise_flag(flag);
  return range;
}
