// Gather, and the parts of Scatter that only move bits. Contiguous rows move up to 16 bytes at a
// time.
#include "runs.h"

using namespace mi;
using namespace operand::indexing;

struct Indices {
  const device char* arrays[kMaxIndexedAxes];
};

// Of kQuad items that lie kThreads apart. Bit j goes with item j.
struct Addresses {
  Run<long, kQuad> dense;
  Run<long, kQuad> addressed;
  uint present;
  uint inside;
};

// One walk finds the first index with the other operands. Each further index takes its own.
template <int kMost>
inline Addresses addresses_of(constant IndexArgs& args, thread const Indices& indices, long first) {
  Addresses addresses;
  Run<long, kQuad> index_locations;
  addresses.present = within<kQuad>((args.total - first + kThreads - 1) / kThreads);
  addresses.inside = addresses.present;
  MI_UNROLL for (int j = 0; j < kQuad; ++j) {
    Locations<kFirstIndex + 1> at = locate<kFirstIndex + 1>(args.walk, first + j * kThreads);
    addresses.dense.of[j] = at.of[kDense];
    addresses.addressed.of[j] = at.of[kAddressed];
    index_locations.of[j] = at.of[kFirstIndex];
  }
  for (int k = 0; k < kMost && k < args.indexed_axes; ++k) {
    MI_UNROLL for (int j = 0; j < kQuad; ++j) {
      if (k > 0)
        index_locations.of[j] = location_of(args.walk, kFirstIndex + k, first + j * kThreads);
    }
    Run<long, kQuad> index = load_values_at<long>(indices.arrays[k], args.index_type[k],
                                                  index_locations, addresses.present);
    MI_UNROLL for (int j = 0; j < kQuad; ++j) {
      long position =
          resolve(index.of[j], args.index_type[k], args.axis_size[k], bounds_of(args.bounds));
      if (position < 0) addresses.inside &= ~(1U << j);
      addresses.addressed.of[j] += position * args.axis_step[k];
    }
  }
  return addresses;
}

inline void report(thread const Addresses& addresses, constant IndexArgs& args,
                   device atomic_uint* flag) {
  if (addresses.inside != addresses.present && raises(args.bounds.mode)) raise_flag(flag);
}

template <typename Unit>
inline void move_quad(const device char* from, device char* to, thread const Addresses& at,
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

inline void move_units(const device char* from, device char* to, thread const Addresses& at,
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

// A gather, a copy, or a scatter in which no two updates meet. At most one axis is indexed.
kernel void move_by_index(const device char* from [[buffer(0)]], device char* to [[buffer(1)]],
                          constant IndexArgs& args [[buffer(2)]],
                          device atomic_uint* flag [[buffer(3)]],
                          const device char* index [[buffer(4)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  Indices indices = {{index, index, index, index, index, index, index, index}};
  Addresses at = addresses_of<1>(args, indices, first_item(group, tid));
  move_units(from, to, at, args);
  report(at, args, flag);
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
  Addresses at = addresses_of<kMaxIndexedAxes>(args, indices, first_item(group, tid));
  move_units(from, to, at, args);
  report(at, args, flag);
}

// The row of the output that each row of updates lands in, or kNoSlot.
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
  Addresses at = args.indexed_axes == 1 ? addresses_of<1>(args, indices, first)
                                        : addresses_of<kMaxIndexedAxes>(args, indices, first);
  MI_UNROLL for (int j = 0; j < kQuad; ++j) {
    uint slot = kNoSlot;
    if (has_bit(at.inside, j)) slot = uint(split(at.addressed.of[j], args.slot_bytes).quotient);
    if (has_bit(at.present, j)) slots[first + j * kThreads] = slot;
  }
  report(at, args, flag);
}

// Threads go by the rows of the output or of the updates, whichever are fewer.
inline uint slot_of(const device uint* slots, constant UpdateArgs& args, long row) {
  if (args.slots != 0) return row < args.slots ? uint(row) : uint(kNoSlot);
  return row < args.positions ? slots[row] : uint(kNoSlot);
}

// Of the updates to one slot the last wins. `winners` holds its position plus 1, or 0 for none.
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
  uint slot = slot_of(slots, args, item.quotient);
  if (slot == kNoSlot) return;
  long winner = long(winners[slot]) - 1;
  if (args.slots != 0 ? winner < 0 : winner != item.quotient) return;
  const device char* from =
      updates + location_of(args.walk, 0, winner) + item.remainder * args.column_step;
  device char* to = out + (slot * args.columns + item.remainder) * args.unit;
  if (args.unit == 16) {
    store_as(to, load_as<uint4>(from));
  } else {
    store_bits(to, args.unit, load_bits(from, args.unit));
  }
}
