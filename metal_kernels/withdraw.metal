// Withdraw. The entries are zeroed and numbered from 1, and an assignment of those numbers finds
// the winner of each element: the last entry that addresses it. Then
//
//   pay_winners  moves each element to its winner, or else to the output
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
