// RunStarts, in the one kernel flag_run_starts. Elements are equal where their keys are, except for
// NaNs.
#include "rows.h"

using namespace mi;
using namespace operand::run_starts;

inline ulong key_for(ulong bits, constant Strand& strand) {
  if (strand.width == 8) return Keys<ulong>::of(bits, strand.type);
  uint key = Keys<uint>::of(bits, strand.type);
  return key == kNanKey ? ~0UL : ulong(key);
}

kernel void flag_run_starts(device char* out [[buffer(0)]], const device char* x [[buffer(1)]],
                            constant LineArgs<kOperandCount>& args [[buffer(2)]],
                            uint2 group [[threadgroup_position_in_grid]],
                            uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  if (number >= args.count * args.pieces) return;
  Piece piece = piece_of<kRun>(args, number);
  constant Strand& strand = args.strand[kX];
  long location = location_of(args, kX, piece);
  Run<ulong, kRun> run = load_run<ulong, kRun>(x, strand, location, piece.wanted);
  ulong before = 0;
  if (piece.first > 0)
    before = key_for(load_bits(x + location - strand.step, strand.width), strand);
  Run<uint, kRun> flags;
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    ulong key = key_for(run.of[j], strand);
    bool is_nan = is_inexact(strand.type) && key == ~0UL;
    flags.of[j] = uint(piece.first + j == 0 || is_nan || key != before);
    before = key;
  }
  store_values(out, args.strand[kOut], location_of(args, kOut, piece), piece.wanted, flags);
}
