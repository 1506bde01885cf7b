// SegmentSoftmax, in two reads of the data. MI_VARIANT is LogAddExp<float>, whose one fold gives
// both a segment's maximum and its sum of exp(entry - maximum).
//
//   1. fold_plain_tiles, raise_pyramid  as in reduce.metal, if segments can be long
//   2. weigh_segments                   writes each segment's Normalizer to scratch
//   3. normalize_entries                a thread takes a few runs of entries
#include "segment_folds.h"

struct Normalizer {
  float maximum;
  float sum;
};

kernel void weigh_segments(
    device char* normalizers [[buffer(0)]], const device char* data [[buffer(1)]],
    const device char* offsets [[buffer(2)]], constant SegmentArgs& args [[buffer(6)]],
    constant PyramidArgs& shape [[buffer(7)]], const device Partial* pyramid [[buffer(8)]],
    device atomic_uint* flag [[buffer(10)]], uint2 group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  LinePosition mine =
      in_memory_order(thread_number(group, tid), args.lines.length, args.side_by_side);
  if (mine.line >= args.lines.count) return;
  Range range = range_of(offsets, args, mine, flag);
  State state = identity<Op>();
  if (range.begin >= 0) {
    PlainEntries entries = plain_entries(data, args, mine.line);
    state = fold_range(entries, pyramid, shape, mine.line, range.begin, range.end).state;
  }
  // A State leaves the maximum's own weight out. With +inf, the whole segment is NaN.
  float sum = state.first < infinity() ? 1.0f + state.second : state.first - state.first;
  normalizers += location_of(args.lines.walk, kOut, mine.line);
  Normalizer normalizer = {state.first, sum};
  store_as(normalizers + mine.index * args.lines.strand[kOut].step, normalizer);
}

// A segment of nothing but -inf gives zeros. Bad offsets may pair an entry with another segment's
// maximum, and its result stays finite too.
inline float share_of(float value, Normalizer normalizer) {
  float weight = math::exp(value > normalizer.maximum ? 0.0f : value - normalizer.maximum);
  return (value == -infinity() ? 0.0f : weight) / normalizer.sum;
}

MI_CONSTANT long kBeyondEntries = long(1UL << 62);

// Where a thread stands among the offsets of its line.
struct Cursor {
  long passed;  // how many offsets are at most the entry
  long end;     // the next offset, beyond which the cursor must move on
};

// Moves a cursor whose `end` is at most `entry`. The next offset nearly always serves.
inline Cursor moved_to(long entry, Cursor cursor, const device char* offsets,
                       constant Strand& strand, long count) {
  long passed = cursor.passed + 1;
  long end = passed < count ? load<long>(offsets, strand, passed) : kBeyondEntries;
  if (end > entry) return {passed, end};
  passed = offsets_up_to(offsets, strand, passed + 1, count, entry);
  return {passed, passed < count ? load<long>(offsets, strand, passed) : kBeyondEntries};
}

// Entries outside all segments give 0.
kernel void normalize_entries(device char* out [[buffer(0)]], const device char* data [[buffer(1)]],
                              const device char* offsets [[buffer(2)]],
                              const device char* normalizers [[buffer(3)]],
                              constant SoftmaxArgs& args [[buffer(4)]],
                              uint2 group [[threadgroup_position_in_grid]],
                              uint tid [[thread_index_in_threadgroup]]) {
  LinePosition mine =
      in_memory_order(thread_number(group, tid), args.lines.pieces, args.side_by_side);
  if (mine.line >= args.lines.count) return;
  constant Strand* strands = args.lines.strand;
  Locations<kSoftmaxOperands> at = locate<kSoftmaxOperands>(args.lines.walk, mine.line);
  Cursor cursor = {-1, -1};
  Normalizer normalizer = {};
  bool is_in_segment = false;
  long first = mine.index * kSoftmaxPiece;
  for (long end = min(first + kSoftmaxPiece, args.lines.length); first < end; first += kRun) {
    uint wanted = within<kRun>(end - first);
    Run<float, kRun> run = load_values<float>(data, strands[kData],
                                              at.of[kData] + first * strands[kData].step, wanted);
    MI_UNROLL for (int j = 0; j < kRun; ++j) {
      if (first + j >= cursor.end) {
        cursor = moved_to(first + j, cursor, offsets + at.of[kOffsets], strands[kOffsets],
                          args.segments + 1);
        is_in_segment = is_inside(cursor.passed - 1, args.segments);
        if (is_in_segment) {
          normalizer = load_as<Normalizer>(normalizers + at.of[kNormalizers] +
                                           (cursor.passed - 1) * strands[kNormalizers].step);
        }
      }
      run.of[j] = is_in_segment ? share_of(run.of[j], normalizer) : 0.0f;
    }
    store_values(out, strands[kOut], at.of[kOut] + first * strands[kOut].step, wanted, run);
  }
}
