// The last steps of two gradients.
//
//   pay_winners   Withdraw. The entries have been zeroed, and an assignment of their numbers, from
//                 1, has found each element's winner: the last entry that addresses it. The element
//                 moves to its winner, or else to the output.
//   scale_shares  Multiplies a softmax by the gathered scales of its groups.
#include "runs.h"

using namespace mi;
using namespace operand::withdraw;

kernel void pay_winners(device char* out [[buffer(0)]], device char* entries [[buffer(1)]],
                        const device char* base [[buffer(2)]],
                        const device char* winners [[buffer(3)]],
                        constant LineArgs<kOperandCount>& args [[buffer(4)]],
                        uint2 group [[threadgroup_position_in_grid]],
                        uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  if (number >= args.count * args.pieces) return;
  Piece element = piece_of<1>(args, number);
  int width = args.strand[kOut].width;
  ulong bits = load_bits(base + location_of(args, kBase, element), width);
  uint winner = load_as<uint>(winners + location_of(args, kWinners, element));
  if (winner != 0) store_bits(entries + long(winner - 1) * width, width, bits);
  store_bits(out + location_of(args, kOut, element), width, winner != 0 ? ulong(0) : bits);
}

kernel void scale_shares(device char* shares [[buffer(0)]], const device char* scales [[buffer(1)]],
                         constant long& size [[buffer(2)]],
                         uint2 group [[threadgroup_position_in_grid]],
                         uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  if (number >= size) return;
  long location = number * long(sizeof(float));
  float share = load_as<float>(shares + location);
  if (share != 0.0f) store_as(shares + location, share * load_as<float>(scales + location));
}
