// Select, in the one kernel select_pieces. A thread writes kVectorBytes of the output: as one
// vector where the operands are contiguous or scalar, and otherwise an element at a time.
#include "runs.h"

using namespace mi;
using namespace operand::select;

inline bool is_vector(constant Strand& strand, long location) {
  return strand.step == 0 || (strand.step == strand.width &&
                              (int(strand.first_address + location) & (kVectorBytes - 1)) == 0);
}

template <typename Word>
inline uint4 load_vector(const device char* at, long step) {
  if (step != 0) return load_as<uint4>(at);
  // The factor has a 1 in each Word, so the product repeats the scalar.
  ulong repeated = load_as<Word>(at) * (~0UL / Word(~0UL));
  return uint4(uint(repeated), uint(repeated >> 32), uint(repeated), uint(repeated >> 32));
}

template <typename Word, int kCount>
inline void select_piece(device char* out, const device char* condition, const device char* x,
                         const device char* y, constant SelectArgs& args, long number) {
  Piece piece = piece_of<kCount>(args, number);
  Locations<kOperandCount> at = locate<kOperandCount>(args.walk, piece.line);
  MI_UNROLL for (int i = 0; i < kOperandCount; ++i) at.of[i] += piece.first * args.strand[i].step;
  constant Strand* strands = args.strand;
  out += at.of[kOut];
  x += at.of[kX];
  y += at.of[kY];
  bool has_vectors = piece.wanted == within<kCount>(kCount) &&
                     is_vector(strands[kOut], at.of[kOut]) && is_vector(strands[kX], at.of[kX]) &&
                     is_vector(strands[kY], at.of[kY]);
  uint4 chosen = uint4(0);
  uint4 other = uint4(0);
  // These loads go first, so that they overlap with those of the condition.
  if (has_vectors) {
    chosen = load_vector<Word>(x, strands[kX].step);
    other = load_vector<Word>(y, strands[kY].step);
  }
  uint flags = load_flags<kCount>(condition, strands[kCondition], at.of[kCondition], piece.wanted);
  if (has_vectors) {
    // Takes y's bytes for each false element, at most one 32-bit lane at a time.
    MI_UNROLL for (int byte = 0; byte < kVectorBytes; byte += sizeof(Word) < 4 ? sizeof(Word) : 4) {
      uint mask = has_bit(flags, byte / sizeof(Word)) ? 0U : uint(Word(~0UL)) << byte % 4 * 8;
      chosen[byte / 4] = (chosen[byte / 4] & ~mask) | (other[byte / 4] & mask);
    }
    store_as(out, chosen);
    return;
  }
  Run<Word, kCount> run = {};
  MI_UNROLL for (int j = 0; j < kCount; ++j) {
    const device char* from =
        has_bit(flags, j) ? x + j * strands[kX].step : y + j * strands[kY].step;
    if (has_bit(piece.wanted, j)) run.of[j] = load_as<Word>(from);
  }
  store_words<Word>(out, strands[kOut].step, 0, piece.wanted, run);
}

kernel void select_pieces(device char* out [[buffer(0)]],
                          const device char* condition [[buffer(1)]],
                          const device char* x [[buffer(2)]], const device char* y [[buffer(3)]],
                          constant SelectArgs& args [[buffer(4)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  if (number >= args.count * args.pieces) return;
  int width = args.strand[kOut].width;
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
