// SegmentReduce. MI_VARIANT is the operator.
//
//   1. fold_segment_tiles  folds each tile that lies inside one segment, into a pyramid
//   2. raise_pyramid       once for each higher level (see pyramid.h)
//   3. fold_segments       a thread folds one segment of one line
//
// Short lines need only the last step. fold_plain_tiles and fold_plain_segments do the same for a
// job without rows, weights or a mask, in fewer registers.
#include "segment_folds.h"

// One line of the data, with rows, weights or a mask.
struct SegmentEntries {
  PlainEntries plain;
  const device char* rows;
  const device char* weights;
  const device char* mask;
  long line;
  bool loads_vectors;
};

inline Batch gather_rows(thread const SegmentEntries& entries, Piece piece) {
  constant SegmentArgs& args = *entries.plain.args;
  constant Strand* strands = args.lines.strand;
  Run<long, kRun> rows = load_values<long>(entries.rows, strands[kRows],
                                           location_of(args.lines, kRows, piece), piece.wanted);
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    long row = resolve(rows.of[j], strands[kRows].type, args.rows, bounds_of(args.bounds));
    if (row < 0) piece.wanted &= ~(1U << j);
    rows.of[j] = row * strands[kData].step;
  }
  const device char* line = entries.plain.data + entries.plain.location;
  return {Cell::load_at(line, strands[kData].type, rows, piece.wanted), piece.wanted};
}

inline Batch batch_at(thread const SegmentEntries& entries, long first, uint wanted) {
  constant SegmentArgs& args = *entries.plain.args;
  constant Strand* strands = args.lines.strand;
  Piece piece = {entries.line, first, wanted};
  if (is_present(strands[kMask])) {
    piece.wanted = load_flags<kRun>(entries.mask, strands[kMask],
                                    location_of(args.lines, kMask, piece), wanted);
  }
  Batch batch = is_present(strands[kRows]) ? gather_rows(entries, piece)
                                           : batch_at(entries.plain, first, piece.wanted);
  if (is_present(strands[kWeights])) {
    Run<Scalar, kRun> weights = load_values<Scalar>(
        entries.weights, strands[kWeights], location_of(args.lines, kWeights, piece), wanted);
    MI_UNROLL for (int j = 0; j < kRun; ++j) batch.values.of[j] =
        batch.values.of[j] * Cell::broadcast(weights.of[j]);
  }
  return batch;
}

kernel void fold_segment_tiles(
    device Partial* pyramid [[buffer(0)]], const device char* data [[buffer(1)]],
    const device char* offsets [[buffer(2)]], const device char* rows [[buffer(3)]],
    const device char* weights [[buffer(4)]], const device char* mask [[buffer(5)]],
    constant SegmentArgs& args [[buffer(6)]], constant PyramidArgs& shape [[buffer(7)]],
    uint2 group [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  Split item = split(number, shape.lines);
  long tile = item.quotient;
  long line = item.remainder;
  if (tile >= shape.tiles) return;
  SegmentEntries entries = {plain_entries(data, args, line), rows, weights, mask, line, false};
  pyramid[number] = fold_tile(entries, offsets, args, shape, line, tile);
}

template <typename Entries>
inline void fold_segment(thread const Entries& entries, device char* out,
                         const device char* offsets, const device char* initial,
                         const device Partial* pyramid, constant SegmentArgs& args,
                         constant PyramidArgs& shape, LinePosition mine, device atomic_uint* flag) {
  constant Strand* strands = args.lines.strand;
  long segment = mine.index;
  Range range = range_of(offsets, args, mine, flag);
  Type type = strands[kOut].type;
  out += location_of(args.lines.walk, kOut, mine.line) + segment * strands[kOut].step;
  if (range.begin < 0) {
    Cell::store_at(out, type, Value{});
    return;
  }
  Partial total = fold_range(entries, pyramid, shape, mine.line, range.begin, range.end);
  if (is_present(strands[kRows]) && raises(args.bounds.mode)) {
    // The CPU must check the rows if an entry was skipped, or lies in no segment and was never
    // read.
    bool leaves_out = (segment == 0 && range.begin > 0) ||
                      (segment + 1 == args.lines.length && range.end < args.entries);
    if (total.count != range.end - range.begin || leaves_out) raise_flag(flag);
  }
  bool divides = args.mean != 0 && total.count > 0;
  if (!divides && is_present(strands[kInitial])) {
    initial += location_of(args.lines.walk, kInitial, mine.line);
    Scalar start = load<Scalar>(initial, strands[kInitial], segment);
    total.state = Op::combine(lifted(Cell::broadcast(start)), total.state);
  }
  Value result = Op::lower(total.state);
  if (divides) result = Number<Value>::divide(result, total.count);
  Cell::store_at(out, type, result);
}

kernel void fold_plain_segments(
    device char* out [[buffer(0)]], const device char* data [[buffer(1)]],
    const device char* offsets [[buffer(2)]], constant SegmentArgs& args [[buffer(6)]],
    constant PyramidArgs& shape [[buffer(7)]], const device Partial* pyramid [[buffer(8)]],
    const device char* initial [[buffer(9)]], device atomic_uint* flag [[buffer(10)]],
    uint2 group [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]]) {
  LinePosition mine =
      in_memory_order(thread_number(group, tid), args.lines.length, args.side_by_side);
  if (mine.line >= args.lines.count) return;
  PlainEntries entries = plain_entries(data, args, mine.line);
  fold_segment(entries, out, offsets, initial, pyramid, args, shape, mine, flag);
}

kernel void fold_segments(
    device char* out [[buffer(0)]], const device char* data [[buffer(1)]],
    const device char* offsets [[buffer(2)]], const device char* rows [[buffer(3)]],
    const device char* weights [[buffer(4)]], const device char* mask [[buffer(5)]],
    constant SegmentArgs& args [[buffer(6)]], constant PyramidArgs& shape [[buffer(7)]],
    const device Partial* pyramid [[buffer(8)]], const device char* initial [[buffer(9)]],
    device atomic_uint* flag [[buffer(10)]], uint2 group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  LinePosition mine =
      in_memory_order(thread_number(group, tid), args.lines.length, args.side_by_side);
  if (mine.line >= args.lines.count) return;
  SegmentEntries entries = {
      plain_entries(data, args, mine.line), rows, weights, mask, mine.line, false};
  fold_segment(entries, out, offsets, initial, pyramid, args, shape, mine, flag);
}
