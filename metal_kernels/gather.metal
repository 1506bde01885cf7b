// Gather, and the parts of Scatter that only move bits. Contiguous rows move in units of up to 16
// bytes.
//
// A gather, or an assignment in which no two updates meet, is one dispatch:
//   move_by_index        with at most one index array
//   move_by_coordinates  with several
//
// plan_scatter.cpp says which other scatters use these:
//   copy_base            fills the output with what the updates go into
//   assign_short_lines   copies each update that no later one of its line overwrites
//   find_slots           does copy_base's work, and finds the slot, or row of the output, that each
//                        row of updates lands in
#include "short_lines.h"

using namespace mi;

kernel void move_by_index(const device char* from [[buffer(0)]], device char* to [[buffer(1)]],
                          constant IndexArgs& args [[buffer(2)]],
                          device atomic_uint* flag [[buffer(3)]],
                          const device char* index [[buffer(4)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  Indices indices = {{index, index, index, index, index, index, index, index}};
  Items<kQuad> at = locate_items<kQuad, 1>(args, indices, first_item(group, tid));
  move_units(from, to, at, args, args.fill);
  report_faults(at, args, flag);
}

kernel void move_by_coordinates(
    const device char* from [[buffer(0)]], device char* to [[buffer(1)]],
    constant IndexArgs& args [[buffer(2)]], device atomic_uint* flag [[buffer(3)]],
    const device char* i0 [[buffer(4)]], const device char* i1 [[buffer(5)]],
    const device char* i2 [[buffer(6)]], const device char* i3 [[buffer(7)]],
    const device char* i4 [[buffer(8)]], const device char* i5 [[buffer(9)]],
    const device char* i6 [[buffer(10)]], const device char* i7 [[buffer(11)]],
    uint2 group [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]]) {
  Indices indices = {{i0, i1, i2, i3, i4, i5, i6, i7}};
  Items<kQuad> at = locate_items<kQuad, kMaxIndexedAxes>(args, indices, first_item(group, tid));
  move_units(from, to, at, args, args.fill);
  report_faults(at, args, flag);
}

kernel void copy_base(device char* out [[buffer(0)]], const device char* base [[buffer(1)]],
                      constant IndexArgs& copy [[buffer(2)]],
                      uint2 group [[threadgroup_position_in_grid]],
                      uint tid [[thread_index_in_threadgroup]]) {
  copy_quad(base, out, copy, first_item(group, tid));
}

kernel void assign_short_lines(
    device char* out [[buffer(0)]], const device char* updates [[buffer(1)]],
    constant ShortLineArgs& lines [[buffer(2)]], constant IndexArgs& args [[buffer(3)]],
    device atomic_uint* flag [[buffer(4)]], const device char* i0 [[buffer(5)]],
    const device char* i1 [[buffer(6)]], const device char* i2 [[buffer(7)]],
    const device char* i3 [[buffer(8)]], const device char* i4 [[buffer(9)]],
    const device char* i5 [[buffer(10)]], const device char* i6 [[buffer(11)]],
    const device char* i7 [[buffer(12)]], uint2 group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  threadgroup long places[kThreads];
  Indices indices = {{i0, i1, i2, i3, i4, i5, i6, i7}};
  LineUpdate mine = share_places(places, args, lines, indices, flag, group, tid);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (mine.at.inside == 0 || meets_any(mine, places, mine.index + 1, lines.length)) return;
  move_units(updates, out, mine.at, args, 0);
}

kernel void find_slots(device char* out [[buffer(0)]], const device char* base [[buffer(1)]],
                       constant IndexArgs& copy [[buffer(2)]],
                       constant IndexArgs& args [[buffer(3)]],
                       device atomic_uint* flag [[buffer(4)]], const device char* i0 [[buffer(5)]],
                       const device char* i1 [[buffer(6)]], const device char* i2 [[buffer(7)]],
                       const device char* i3 [[buffer(8)]], const device char* i4 [[buffer(9)]],
                       const device char* i5 [[buffer(10)]], const device char* i6 [[buffer(11)]],
                       const device char* i7 [[buffer(12)]], device uint* slots [[buffer(13)]],
                       uint2 group [[threadgroup_position_in_grid]],
                       uint tid [[thread_index_in_threadgroup]]) {
  long first = first_item(group, tid);
  copy_quad(base, out, copy, first);
  if (first >= args.total) return;
  Indices indices = {{i0, i1, i2, i3, i4, i5, i6, i7}};
  Items<kQuad> at = locate_updates<kQuad>(args, indices, first, flag);
  MI_UNROLL for (int j = 0; j < kQuad; ++j) {
    uint slot = has_bit(at.inside, j) ? uint(at.addressed.of[j]) : uint(kNoSlot);
    if (has_bit(at.present, j)) slots[first + j * kThreads] = slot;
  }
}
