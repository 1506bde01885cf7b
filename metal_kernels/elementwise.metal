// Select, Arange, and the elementwise steps of the segment ops.
#include "runs.h"

using namespace mi;

inline bool is_vector(constant Strand& strand, long offset) {
  return strand.step == 0 ||
         (strand.step == strand.width && (int(strand.origin + offset) & (kVectorBytes - 1)) == 0);
}

template <typename Part>
inline uint4 load_vector(const device char* at, long step) {
  if (step != 0) return load_as<uint4>(at);
  ulong repeated = load_as<Part>(at) * (~0UL / Part(~0UL));
  return uint4(uint(repeated), uint(repeated >> 32), uint(repeated), uint(repeated >> 32));
}

// A thread writes kVectorBytes, as one vector where the operands are contiguous or scalar.
template <typename Part, int kCount>
inline void select_piece(device char* out, const device char* condition, const device char* x,
                         const device char* y, constant SelectArgs& args, long number) {
  Piece piece = piece_of<kCount>(args, number);
  Offsets<4> at = locate<4>(args.lines, piece.line);
  MI_UNROLL for (int i = 0; i < 4; ++i) at.of[i] += piece.first * args.strand[i].step;
  constant Strand* strands = args.strand;
  out += at.of[kSelectOut];
  x += at.of[kSelectX];
  y += at.of[kSelectY];
  bool has_vectors = piece.wanted == within<kCount>(kCount) &&
                     is_vector(strands[kSelectOut], at.of[kSelectOut]) &&
                     is_vector(strands[kSelectX], at.of[kSelectX]) &&
                     is_vector(strands[kSelectY], at.of[kSelectY]);
  uint4 chosen = uint4(0);
  uint4 other = uint4(0);
  if (has_vectors) {
    chosen = load_vector<Part>(x, strands[kSelectX].step);
    other = load_vector<Part>(y, strands[kSelectY].step);
  }
  uint flags = load_flags<kCount>(condition, strands[kSelectCondition], at.of[kSelectCondition],
                                  piece.wanted);
  if (has_vectors) {
    MI_UNROLL for (int byte = 0; byte < kVectorBytes; byte += sizeof(Part) < 4 ? sizeof(Part) : 4) {
      uint mask = has_bit(flags, byte / sizeof(Part)) ? 0U : uint(Part(~0UL)) << byte % 4 * 8;
      chosen[byte / 4] = (chosen[byte / 4] & ~mask) | (other[byte / 4] & mask);
    }
    store_as(out, chosen);
    return;
  }
  Run<Part, kCount> run = {};
  MI_UNROLL for (int j = 0; j < kCount; ++j) {
    const device char* from =
        has_bit(flags, j) ? x + j * strands[kSelectX].step : y + j * strands[kSelectY].step;
    if (has_bit(piece.wanted, j)) run.of[j] = load_as<Part>(from);
  }
  store_parts<Part>(out, strands[kSelectOut].step, 0, piece.wanted, run);
}

kernel void select_pieces(device char* out [[buffer(0)]],
                          const device char* condition [[buffer(1)]],
                          const device char* x [[buffer(2)]], const device char* y [[buffer(3)]],
                          constant SelectArgs& args [[buffer(4)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  if (number >= args.count * args.pieces) return;
  int width = args.strand[kSelectOut].width;
  if (width == 4) {
    select_piece<uint, kVectorBytes / 4>(out, condition, x, y, args, number);
  } else if (width == 2) {
    select_piece<ushort, kVectorBytes / 2>(out, condition, x, y, args, number);
  } else if (width == 1) {
    select_piece<uchar, kVectorBytes>(out, condition, x, y, args, number);
  } else {
    select_piece<ulong, kVectorBytes / 8>(out, condition, x, y, args, number);
  }
}

kernel void count_up(device char* out [[buffer(0)]], constant ArangeArgs& args [[buffer(1)]],
                     uint2 group [[threadgroup_position_in_grid]],
                     uint tid [[thread_index_in_threadgroup]]) {
  int width = width_of(args.type);
  for (int j = 0; j < kQuad; ++j) {
    long i = first_item(group, tid) + j * kThreads;
    if (i >= args.size) return;
    ulong bits = args.start + ulong(i) * args.step;
    if (is_inexact(args.type)) {
      // A complex number's real part is its low half.
      float value =
          as_type<float>(uint(args.start)) + float(int(i)) * as_type<float>(uint(args.step));
      bits = Codec<float>::encode(value, width == 2 ? args.type : Type::f32);
    }
    store_bits(out + i * width, width, bits);
  }
}

// The CPU looks for the fault. This stands in for a check that an empty job has no thread for.
kernel void suspect_fault(device atomic_uint* flag [[buffer(0)]]) { raise_flag(flag); }

// The segments of a run of entries: -1 before the first, and `count` - 1 after the last.
inline Run<int, kRun> segments_of(const device char* offsets, constant Strand& strand, long line,
                                  long count, long first) {
  long passed = offsets_up_to(offsets + line, strand, 0, count, first);
  // Unless segments are empty, the run passes no more offsets than it has entries.
  uint wanted = within<kRun>(count - passed);
  Run<long, kRun> next = load_values<long>(offsets, strand, line + passed * strand.step, wanted);
  bool passes_more = has_bit(wanted, kRun - 1) && next.of[kRun - 1] < first + kRun;
  Run<int, kRun> segments;
  MI_UNROLL for (int j = 0; j < kRun; ++j) segments.of[j] = int(passed - 1);
  MI_UNROLL for (int i = 0; i < kRun; ++i) {
    int start = has_bit(wanted, i) && next.of[i] < first + kRun ? int(next.of[i] - first) : kRun;
    MI_UNROLL for (int j = 0; j < kRun; ++j) segments.of[j] += int(j >= start);
  }
  if (!passes_more) return segments;
  MI_UNROLL for (int j = 1; j < kRun; ++j) {
    segments.of[j] = int(offsets_up_to(offsets + line, strand, passed, count, first + j) - 1);
  }
  return segments;
}

// Each line has enough threads for a run of its entries and for one of its offsets each.
kernel void find_segments(device char* out [[buffer(0)]], const device char* offsets [[buffer(1)]],
                          constant SegmentIdsArgs& args [[buffer(2)]],
                          device atomic_uint* flag [[buffer(3)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  if (number >= args.on.count * args.on.pieces) return;
  Piece piece = piece_of<kRun>(args.on, number);
  constant Strand& strand = args.on.strand[1];
  long line = offset_of(args.on.lines, 1, piece.line);
  long i = piece.first / kRun;
  if (i < args.offsets) {
    long previous = i == 0 ? 0 : load<long>(offsets + line, strand, i - 1);
    if (!is_valid_offset(previous, load<long>(offsets + line, strand, i), args.limit))
      raise_flag(flag);
  }
  if (piece.wanted != 0) {
    store_values(out, args.on.strand[0], offset_of(args.on, 0, piece), piece.wanted,
                 segments_of(offsets, strand, line, args.offsets, piece.first));
  }
}

// A segment of nothing but -inf gives zeros. Bad offsets may pair an entry with another segment's
// maximum or sum, and its result stays finite too.
inline float weight_below(float value, float maximum) {
  if (value == -infinity()) return 0.0f;
  return math::exp(value > maximum ? 0.0f : value - maximum);
}
inline float share_of_sum(float weight, float sum) { return sum == 0.0f ? 0.0f : weight / sum; }

// The two elementwise steps of a segment softmax: against each segment's maximum, then its sum.
template <bool kNormalizes>
inline void relate_to_segment(device char* out, const device char* data, const device char* offsets,
                              const device char* folded, constant SoftmaxArgs& args, long number) {
  Spot spot = spot_of(number, args.on.pieces, args.inner);
  if (spot.line >= args.on.count) return;
  constant Strand* strands = args.on.strand;
  Offsets<4> at = locate<4>(args.on.lines, spot.line);
  long first = spot.step * kRun;
  uint wanted = within<kRun>(args.on.length - first);
  Run<int, kRun> segments = segments_of(offsets, strands[2], at.of[2], args.segments + 1, first);
  Run<long, kRun> places;
  uint inside = 0;
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    places.of[j] = at.of[3] + segments.of[j] * strands[3].step;
    inside |= uint(is_inside(segments.of[j], args.segments)) << j;
  }
  Run<float, kRun> folds = load_values_at<float>(folded, Type::f32, places, inside);
  Run<float, kRun> run =
      load_values<float>(data, strands[1], at.of[1] + first * strands[1].step, wanted);
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    float result =
        kNormalizes ? share_of_sum(run.of[j], folds.of[j]) : weight_below(run.of[j], folds.of[j]);
    run.of[j] = has_bit(inside, j) ? result : 0.0f;
  }
  store_values(out, strands[0], at.of[0] + first * strands[0].step, wanted, run);
}

kernel void weigh_entries(device char* out [[buffer(0)]], const device char* data [[buffer(1)]],
                          const device char* offsets [[buffer(2)]],
                          const device char* folded [[buffer(3)]],
                          constant SoftmaxArgs& args [[buffer(4)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  relate_to_segment<false>(out, data, offsets, folded, args, thread_number(group, tid));
}

kernel void normalize_entries(device char* out [[buffer(0)]], const device char* data [[buffer(1)]],
                              const device char* offsets [[buffer(2)]],
                              const device char* folded [[buffer(3)]],
                              constant SoftmaxArgs& args [[buffer(4)]],
                              uint2 group [[threadgroup_position_in_grid]],
                              uint tid [[thread_index_in_threadgroup]]) {
  relate_to_segment<true>(out, data, offsets, folded, args, thread_number(group, tid));
}
