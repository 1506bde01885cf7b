// Binary, in the one kernel binary_runs.
#include "runs.h"

using namespace mi;
using namespace operand::binary;

kernel void binary_runs(device char* out [[buffer(0)]], const device char* x [[buffer(1)]],
                        const device char* y [[buffer(2)]], constant BinaryArgs& args [[buffer(3)]],
                        uint2 group [[threadgroup_position_in_grid]],
                        uint tid [[thread_index_in_threadgroup]]) {
  constant LineArgs<kOperandCount>& lines = args.lines;
  long number = thread_number(group, tid);
  if (number >= lines.count * lines.pieces) return;
  Piece piece = piece_of<kRun>(lines, number);
  Run<float, kRun> left =
      load_values<float>(x, lines.strand[kX], location_of(lines, kX, piece), piece.wanted);
  Run<float, kRun> right =
      load_values<float>(y, lines.strand[kY], location_of(lines, kY, piece), piece.wanted);
  Run<uint, kRun> bits;
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    float result = apply_binary(args.function, left.of[j], right.of[j]);
    bits.of[j] = args.function == Binary::not_greater ? uint(result) : as_type<uint>(result);
  }
  store_values(out, lines.strand[kOut], location_of(lines, kOut, piece), piece.wanted, bits);
}
