// Gather, and the parts of Scatter that only move bits. Contiguous rows move in units of up to 16
// bytes.
//
// A gather, a copy, or an assignment in which no two updates meet is one dispatch:
//   move_by_index        with at most one index array
//   move_by_coordinates  with several
//
// Any other scatter starts with
//   find_slots           the slot, or row of the output, that each row of updates lands in
// A fold goes on in scatter.metal. In an assignment, the last update of each slot wins:
//   clear_winners        sets `winners`, which has a word for each slot, to 0
//   claim_slots          raises it to the position of each of the slot's updates, plus 1
//   write_winners        copies the updates that won
#include "runs.h"

using namespace mi;
using namespace operand::indexing;

struct Indices {
  const device char* arrays[kMaxIndexedAxes];
};

// The locations of a thread's kQuad items, which lie kThreads apart. Bit j of a mask is item j's.
struct QuadLocations {
  Run<long, kQuad> dense;
  Run<long, kQuad> addressed;
  uint present;  // the items that exist
  uint inside;   // those whose indices are in bounds
};

// Reads and resolves up to kMost indices for each item. The first index is located together with
// the two arrays, and each further one by itself.
template <int kMost>
inline QuadLocations locate_quad(constant IndexArgs& args, thread const Indices& indices,
                                 long first) {
  QuadLocations at;
  Run<long, kQuad> index_locations;
  at.present = within<kQuad>((args.total - first + kThreads - 1) / kThreads);
  at.inside = at.present;
  MI_UNROLL for (int j = 0; j < kQuad; ++j) {
    Locations<kFirstIndex + 1> item = locate<kFirstIndex + 1>(args.walk, first + j * kThreads);
    at.dense.of[j] = item.of[kDense];
    at.addressed.of[j] = item.of[kAddressed];
    index_locations.of[j] = item.of[kFirstIndex];
  }
  for (int k = 0; k < kMost && k < args.indexed_axes; ++k) {
    MI_UNROLL for (int j = 0; j < kQuad; ++j) {
      if (k > 0)
        index_locations.of[j] = location_of(args.walk, kFirstIndex + k, first + j * kThreads);
    }
    Run<long, kQuad> index =
        load_values_at<long>(indices.arrays[k], args.index_type[k], index_locations, at.present);
    MI_UNROLL for (int j = 0; j < kQuad; ++j) {
      long position =
          resolve(index.of[j], args.index_type[k], args.axis_size[k], bounds_of(args.bounds));
      if (position < 0) at.inside &= ~(1U << j);
      at.addressed.of[j] += position * args.axis_step[k];
    }
  }
  return at;
}

inline void report_faults(thread const QuadLocations& at, constant IndexArgs& args,
                          device atomic_uint* flag) {
  if (at.inside != at.present && raises(args.bounds.mode)) raise_flag(flag);
}

template <typename Unit>
inline void move_quad(const device char* from, device char* to, thread const QuadLocations& at,
                      bool scatters, Unit fill) {
  Unit units[kQuad];
  MI_UNROLL for (int j = 0; j < kQuad; ++j) {
    units[j] = fill;
    if (has_bit(at.inside, j))
      units[j] = load_as<Unit>(from + (scatters ? at.dense.of[j] : at.addressed.of[j]));
  }
  MI_UNROLL for (int j = 0; j < kQuad; ++j) {
    if (has_bit(scatters ? at.inside : at.present, j))
      store_as(to + (scatters ? at.addressed.of[j] : at.dense.of[j]), units[j]);
  }
}

inline void move_units(const device char* from, device char* to, thread const QuadLocations& at,
                       constant IndexArgs& args) {
  uint low = uint(args.fill);
  uint high = uint(args.fill >> 32);
  bool scatters = args.scatters != 0;
  if (args.unit == 16) {
    move_quad<uint4>(from, to, at, scatters, uint4(low, high, low, high));
  } else if (args.unit == 8) {
    move_quad<uint2>(from, to, at, scatters, uint2(low, high));
  } else if (args.unit == 4) {
    move_quad<uint>(from, to, at, scatters, low);
  } else if (args.unit == 2) {
    move_quad<ushort>(from, to, at, scatters, ushort(low));
  } else {
    move_quad<uchar>(from, to, at, scatters, uchar(low));
  }
}

kernel void move_by_index(const device char* from [[buffer(0)]], device char* to [[buffer(1)]],
                          constant IndexArgs& args [[buffer(2)]],
                          device atomic_uint* flag [[buffer(3)]],
                          const device char* index [[buffer(4)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  Indices indices = {{index, index, index, index, index, index, index, index}};
  QuadLocations at = locate_quad<1>(args, indices, first_item(group, tid));
  move_units(from, to, at, args);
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
  QuadLocations at = locate_quad<kMaxIndexedAxes>(args, indices, first_item(group, tid));
  move_units(from, to, at, args);
  report_faults(at, args, flag);
}

kernel void find_slots(device uint* slots [[buffer(0)]], device atomic_uint* flag [[buffer(1)]],
                       constant IndexArgs& args [[buffer(2)]], const device char* i0 [[buffer(3)]],
                       const device char* i1 [[buffer(4)]], const device char* i2 [[buffer(5)]],
                       const device char* i3 [[buffer(6)]], const device char* i4 [[buffer(7)]],
                       const device char* i5 [[buffer(8)]], const device char* i6 [[buffer(9)]],
                       const device char* i7 [[buffer(10)]],
                       uint2 group [[threadgroup_position_in_grid]],
                       uint tid [[thread_index_in_threadgroup]]) {
  long first = first_item(group, tid);
  Indices indices = {{i0, i1, i2, i3, i4, i5, i6, i7}};
  QuadLocations at = args.indexed_axes == 1 ? locate_quad<1>(args, indices, first)
                                            : locate_quad<kMaxIndexedAxes>(args, indices, first);
  MI_UNROLL for (int j = 0; j < kQuad; ++j) {
    uint slot = kNoSlot;
    if (has_bit(at.inside, j)) slot = uint(split(at.addressed.of[j], args.slot_bytes).quotient);
    if (has_bit(at.present, j)) slots[first + j * kThreads] = slot;
  }
  report_faults(at, args, flag);
}

// clear_winners and write_winners go through the rows of the output or those of the updates,
// whichever are fewer. This is the slot of such a row, or kNoSlot.
inline uint slot_of(const device uint* slots, constant UpdateArgs& args, long row) {
  if (args.slots != 0) return row < args.slots ? uint(row) : uint(kNoSlot);
  return row < args.positions ? slots[row] : uint(kNoSlot);
}

kernel void clear_winners(const device uint* slots [[buffer(0)]],
                          device atomic_uint* winners [[buffer(1)]],
                          constant UpdateArgs& args [[buffer(2)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  uint slot = slot_of(slots, args, thread_number(group, tid));
  if (slot != kNoSlot) atomic_store_explicit(winners + slot, 0U, memory_order_relaxed);
}

// Later updates start first, so that most duplicates see a winner and skip the atomic write.
kernel void claim_slots(const device uint* slots [[buffer(0)]],
                        device atomic_uint* winners [[buffer(1)]],
                        constant UpdateArgs& args [[buffer(2)]],
                        uint2 group [[threadgroup_position_in_grid]],
                        uint tid [[thread_index_in_threadgroup]]) {
  long position = args.positions - 1 - thread_number(group, tid);
  if (position < 0) return;
  uint slot = slots[position];
  if (slot == kNoSlot) return;
  if (atomic_load_explicit(winners + slot, memory_order_relaxed) <= uint(position)) {
    atomic_fetch_max_explicit(winners + slot, uint(position) + 1, memory_order_relaxed);
  }
}

kernel void write_winners(const device uint* slots [[buffer(0)]],
                          const device uint* winners [[buffer(1)]],
                          constant UpdateArgs& args [[buffer(2)]],
                          const device char* updates [[buffer(3)]], device char* out [[buffer(4)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  Split item = split(thread_number(group, tid), args.columns);
  long row = item.quotient;
  long column = item.remainder;
  uint slot = slot_of(slots, args, row);
  if (slot == kNoSlot) return;
  long winner = long(winners[slot]) - 1;
  // A row of the output may have no winner, and a row of updates may not be the winner.
  if (args.slots != 0 ? winner < 0 : winner != row) return;
  const device char* from = updates + location_of(args.walk, 0, winner) + column * args.column_step;
  device char* to = out + (slot * args.columns + column) * args.unit;
  if (args.unit == 16) {
    store_as(to, load_as<uint4>(from));
  } else {
    store_bits(to, args.unit, load_bits(from, args.unit));
  }
}
