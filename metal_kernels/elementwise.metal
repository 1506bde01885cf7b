// Select and Arange. A thread takes kQuad neighbours, as one vector where they are contiguous.
#include "elements.h"

using namespace mi;

inline Quad branch(const device char* data, constant Strand& strand, long offset, int count) {
  if (strand.step != 0) return load_quad(data, strand, offset, count);
  ulong scalar = load_bits(data + offset, width_of(strand.type));
  return {{scalar, scalar, scalar, scalar}};
}

kernel void select_quads(device char* out [[buffer(0)]], const device char* condition [[buffer(1)]],
                         const device char* x [[buffer(2)]], const device char* y [[buffer(3)]],
                         constant SelectArgs& args [[buffer(4)]],
                         uint2 group [[threadgroup_position_in_grid]],
                         uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  if (number >= args.count * args.quads) return;
  Piece<4> piece = piece_of(args, number);
  Quad flags =
      branch(condition, args.strand[kSelectCondition], piece.at.of[kSelectCondition], piece.count);
  Quad chosen = branch(x, args.strand[kSelectX], piece.at.of[kSelectX], piece.count);
  Quad other = branch(y, args.strand[kSelectY], piece.at.of[kSelectY], piece.count);
  for (int j = 0; j < kQuad; ++j) {
    if (!is_true(flags.bits[j], args.strand[kSelectCondition].type)) chosen.bits[j] = other.bits[j];
  }
  store_quad(out, args.strand[kSelectOut], piece.at.of[kSelectOut], piece.count, chosen);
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

kernel void find_segments(device char* out [[buffer(0)]], const device char* offsets [[buffer(1)]],
                          constant SegmentIdsArgs& args [[buffer(2)]],
                          device atomic_uint* flag [[buffer(3)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  Split item = split(thread_number(group, tid), max(args.on.length, args.offsets));
  if (item.quotient >= args.on.count) return;
  Offsets<2> at = locate<2>(args.on.lines, item.quotient);
  long i = item.remainder;
  if (i < args.offsets) {
    long previous = i == 0 ? 0 : load<long>(offsets + at.of[1], args.on.strand[1], i - 1);
    if (!is_valid_offset(previous, load<long>(offsets + at.of[1], args.on.strand[1], i),
                         args.limit))
      raise_flag(flag);
  }
  if (i >= args.on.length) return;
  long passed = offsets_up_to(offsets + at.of[1], args.on.strand[1], args.offsets, i);
  store_as(out + at.of[0] + i * args.on.strand[0].step, int(passed - 1));
}

// The two elementwise steps of a segment softmax: against each segment's maximum, then its sum.
template <bool kNormalizes>
inline void relate_to_segment(device char* out, const device char* data, const device char* offsets,
                              const device char* folded, constant SoftmaxArgs& args, long number) {
  Split column = split(number, args.inner);
  Split entry = split(column.quotient, args.on.length);
  long line = entry.quotient * args.inner + column.remainder;
  if (line >= args.on.count) return;
  constant Strand* strands = args.on.strand;
  Offsets<4> at = locate<4>(args.on.lines, line);
  long segment =
      offsets_up_to(offsets + at.of[2], strands[2], args.segments + 1, entry.remainder) - 1;
  float result = 0.0f;
  if (is_inside(segment, args.segments)) {
    float value = load<float>(data + at.of[1], strands[1], entry.remainder);
    float fold = load<float>(folded + at.of[3], strands[3], segment);
    result = kNormalizes ? value / fold : precise::exp(value - fold);
  }
  store(out + at.of[0] + entry.remainder * strands[0].step, strands[0].type, result);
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
