// SegmentIds, in the one kernel find_segments. Thread i of a line checks its offset i, and writes
// the segments of its run i of entries. A line has enough threads for both.
#include "offsets.h"

using namespace mi;
using namespace operand::segment_ids;

kernel void find_segments(device char* out [[buffer(0)]], const device char* offsets [[buffer(1)]],
                          constant SegmentIdsArgs& args [[buffer(2)]],
                          device atomic_uint* flag [[buffer(3)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  if (number >= args.lines.count * args.lines.pieces) return;
  Piece piece = piece_of<kRun>(args.lines, number);
  constant Strand& strand = args.lines.strand[kOffsets];
  long line_location = location_of(args.lines.walk, kOffsets, piece.line);
  long i = piece.first / kRun;
  if (i < args.offsets) {
    long previous = i == 0 ? 0 : load<long>(offsets + line_location, strand, i - 1);
    if (!is_valid_offset(previous, load<long>(offsets + line_location, strand, i), args.limit))
      raise_flag(flag);
  }
  if (piece.wanted != 0) {
    store_values(out, args.lines.strand[kOut], location_of(args.lines, kOut, piece), piece.wanted,
                 segments_of(offsets, strand, line_location, args.offsets, piece.first));
  }
}
