// Gather, and the parts of Scatter that only move bits. Contiguous rows move up to 16 bytes at a
// time.
#include "elements.h"

using namespace mi;

struct Indices {
  const device char* arrays[kMaxIndexedAxes];
};

struct Address {
  long dense;
  long addressed;
  bool inside;
};

template <int kMost>
inline Address address_with(constant IndexArgs& args, thread const Indices& indices, long item) {
  Offsets<kMost + 2> at = locate<kMost + 2>(args.walk, item);
  Address address = {at.of[0], at.of[1], true};
  for (int k = 0; k < kMost; ++k) {
    if (k < args.count) {
      long index = load<long>(indices.arrays[k] + at.of[k + 2], args.type[k]);
      long position = resolve(index, args.type[k], args.size[k], bounds_of(args.bounds));
      if (position < 0) address.inside = false;
      address.addressed += position * args.stride[k];
    }
  }
  return address;
}

template <typename Unit, int kMost>
inline bool move_quad(const device char* from, device char* to, thread const Indices& indices,
                      constant IndexArgs& args, long first, Unit fill) {
  Unit units[kQuad];
  long places[kQuad];
  bool written[kQuad];
  bool all_inside = true;
  for (int j = 0; j < kQuad; ++j) {
    long item = first + j * kThreads;
    written[j] = item < args.total;
    units[j] = fill;
    places[j] = 0;
    if (written[j]) {
      Address address = address_with<kMost>(args, indices, item);
      bool scatters = args.scatters != 0;
      if (address.inside)
        units[j] = load_as<Unit>(from + (scatters ? address.dense : address.addressed));
      places[j] = scatters ? address.addressed : address.dense;
      written[j] = address.inside || !scatters;
      all_inside = all_inside && address.inside;
    }
  }
  for (int j = 0; j < kQuad; ++j) {
    if (written[j]) store_as(to + places[j], units[j]);
  }
  return all_inside;
}

template <int kMost>
inline bool move_units(const device char* from, device char* to, thread const Indices& indices,
                       constant IndexArgs& args, long first) {
  uint low = uint(args.fill);
  uint high = uint(args.fill >> 32);
  switch (args.unit) {
    case 1:
      return move_quad<uchar, kMost>(from, to, indices, args, first, uchar(low));
    case 2:
      return move_quad<ushort, kMost>(from, to, indices, args, first, ushort(low));
    case 4:
      return move_quad<uint, kMost>(from, to, indices, args, first, low);
    case 8:
      return move_quad<uint2, kMost>(from, to, indices, args, first, uint2(low, high));
    default:
      return move_quad<uint4, kMost>(from, to, indices, args, first, uint4(low, high, low, high));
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
  bool inside = move_units<1>(from, to, indices, args, first_item(group, tid));
  if (!inside && raises(args.bounds.mode)) raise_flag(flag);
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
  bool inside = move_units<kMaxIndexedAxes>(from, to, indices, args, first_item(group, tid));
  if (!inside && raises(args.bounds.mode)) raise_flag(flag);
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
  long position = thread_number(group, tid);
  if (position >= args.total) return;
  Indices indices = {{i0, i1, i2, i3, i4, i5, i6, i7}};
  Address address = args.count == 1 ? address_with<1>(args, indices, position)
                                    : address_with<kMaxIndexedAxes>(args, indices, position);
  slots[position] =
      address.inside ? uint(split(address.addressed, args.slot_bytes).quotient) : kNoSlot;
  if (!address.inside && raises(args.bounds.mode)) raise_flag(flag);
}

// Of the updates to one slot the last wins. Only the touched entries of `winners` are ever used.
kernel void clear_winners(const device uint* slots [[buffer(0)]],
                          device atomic_uint* winners [[buffer(1)]],
                          constant UpdateArgs& args [[buffer(2)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  long position = thread_number(group, tid);
  if (position >= args.positions) return;
  uint slot = slots[position];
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
  if (atomic_load_explicit(winners + slot, memory_order_relaxed) < uint(position)) {
    atomic_fetch_max_explicit(winners + slot, uint(position), memory_order_relaxed);
  }
}

kernel void write_winners(const device uint* slots [[buffer(0)]],
                          const device uint* winners [[buffer(1)]],
                          constant UpdateArgs& args [[buffer(2)]],
                          const device char* updates [[buffer(3)]], device char* out [[buffer(4)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  Split item = split(thread_number(group, tid), args.columns);
  if (item.quotient >= args.positions) return;
  uint slot = slots[item.quotient];
  if (slot == kNoSlot) return;
  if (winners[slot] != uint(item.quotient)) return;
  const device char* from =
      updates + locate<1>(args.walk, item.quotient).of[0] + item.remainder * args.column_step;
  device char* to = out + (slot * args.columns + item.remainder) * args.unit;
  if (args.unit == 16) {
    store_as(to, load_as<uint4>(from));
  } else {
    store_bits(to, args.unit, load_bits(from, args.unit));
  }
}
