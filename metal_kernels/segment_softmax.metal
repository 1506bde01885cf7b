// SegmentSoftmax. Two of its four steps are folds by reduce.metal, into the scratch `folded`.
//
//   1. a fold             each segment's maximum
//   2. weigh_entries      exp(entry - maximum), into float32 scratch
//   3. a fold             each segment's sum of those weights
//   4. normalize_entries  weight / sum
#include "offsets.h"

using namespace mi;
using namespace operand::segment_softmax;

// A segment of nothing but -inf gives zeros. Bad offsets may pair an entry with another segment's
// maximum or sum, and its result stays finite too.
inline float weight_below(float value, float maximum) {
  if (value == -infinity()) return 0.0f;
  return math::exp(value > maximum ? 0.0f : value - maximum);
}
inline float share_of_sum(float weight, float sum) { return sum == 0.0f ? 0.0f : weight / sum; }

// Either elementwise step, for one run of entries. Entries outside all segments give 0.
template <bool kNormalizes>
inline void softmax_step(device char* out, const device char* data, const device char* offsets,
                         const device char* folded, constant SoftmaxArgs& args, long number) {
  LinePosition mine = in_memory_order(number, args.lines.pieces, args.side_by_side);
  if (mine.line >= args.lines.count) return;
  constant Strand* strands = args.lines.strand;
  Locations<kOperandCount> at = locate<kOperandCount>(args.lines.walk, mine.line);
  long first = mine.index * kRun;
  uint wanted = within<kRun>(args.lines.length - first);
  Run<int, kRun> segments =
      segments_of(offsets, strands[kOffsets], at.of[kOffsets], args.segments + 1, first);
  Run<long, kRun> locations;
  uint inside = 0;
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    locations.of[j] = at.of[kFolded] + segments.of[j] * strands[kFolded].step;
    inside |= uint(is_inside(segments.of[j], args.segments)) << j;
  }
  Run<float, kRun> folds = load_values_at<float>(folded, Type::f32, locations, inside);
  Run<float, kRun> run =
      load_values<float>(data, strands[kData], at.of[kData] + first * strands[kData].step, wanted);
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    float result =
        kNormalizes ? share_of_sum(run.of[j], folds.of[j]) : weight_below(run.of[j], folds.of[j]);
    run.of[j] = has_bit(inside, j) ? result : 0.0f;
  }
  store_values(out, strands[kOut], at.of[kOut] + first * strands[kOut].step, wanted, run);
}

kernel void weigh_entries(device char* out [[buffer(0)]], const device char* data [[buffer(1)]],
                          const device char* offsets [[buffer(2)]],
                          const device char* folded [[buffer(3)]],
                          constant SoftmaxArgs& args [[buffer(4)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  softmax_step<false>(out, data, offsets, folded, args, thread_number(group, tid));
}

kernel void normalize_entries(device char* out [[buffer(0)]], const device char* data [[buffer(1)]],
                              const device char* offsets [[buffer(2)]],
                              const device char* folded [[buffer(3)]],
                              constant SoftmaxArgs& args [[buffer(4)]],
                              uint2 group [[threadgroup_position_in_grid]],
                              uint tid [[thread_index_in_threadgroup]]) {
  softmax_step<true>(out, data, offsets, folded, args, thread_number(group, tid));
}
