// RowDot, in the one kernel find_dots. A thread multiplies one pair of rows.
#include "runs.h"

using namespace mi;
using namespace operand::row_dot;

kernel void find_dots(device char* out [[buffer(0)]], const device char* a [[buffer(1)]],
                      const device char* a_rows [[buffer(2)]], const device char* b [[buffer(3)]],
                      const device char* b_rows [[buffer(4)]],
                      constant RowDotArgs& args [[buffer(5)]],
                      device atomic_uint* flag [[buffer(6)]],
                      uint2 group [[threadgroup_position_in_grid]],
                      uint tid [[thread_index_in_threadgroup]]) {
  LinePosition mine =
      in_memory_order(thread_number(group, tid), args.lines.length, args.side_by_side);
  if (mine.line >= args.lines.count) return;
  constant Strand* strands = args.lines.strand;
  Locations<kOperandCount> at = locate<kOperandCount>(args.lines.walk, mine.line);
  long a_row = load<long>(a_rows + at.of[kARows], strands[kARows], mine.index);
  long b_row = resolve(load<long>(b_rows + at.of[kBRows], strands[kBRows], mine.index),
                       strands[kBRows].type, args.b_rows, bounds_of(args.bounds));
  bool has_row = is_inside(b_row, args.b_rows);
  if (!has_row && raises(args.bounds.mode)) raise_flag(flag);

  float dot = 0.0f;
  if (has_row && is_inside(a_row, args.a_rows)) {
    long a_location = at.of[kA] + a_row * strands[kA].step;
    long b_location = at.of[kB] + b_row * strands[kB].step;
    // A sum for each place in a run keeps the rounding of long rows small.
    Run<float, kRun> sums = {};
    for (long first = 0; first < args.columns; first += kRun) {
      uint wanted = within<kRun>(args.columns - first);
      Run<float, kRun> x =
          load_values<float>(a, args.a_row, a_location + first * args.a_row.step, wanted);
      Run<float, kRun> y =
          load_values<float>(b, args.b_row, b_location + first * args.b_row.step, wanted);
      MI_UNROLL for (int j = 0; j < kRun; ++j) sums.of[j] += x.of[j] * y.of[j];
    }
    MI_UNROLL for (int j = 0; j < kRun; ++j) dot += sums.of[j];
  }
  store_as(out + at.of[kOut] + mine.index * strands[kOut].step, dot);
}
