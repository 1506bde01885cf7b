// What the kernels of Gather and Scatter share: finding where indices point, and moving bits there.
#pragma once

#include "runs.h"

namespace mi {

struct Indices {
  const device char* arrays[kMaxIndexedAxes];
};

// The locations of a thread's kCount items, which lie kThreads apart. Bit j of a mask is item j's.
template <int kCount>
struct Items {
  Run<long, kCount> dense;
  Run<long, kCount> addressed;
  uint present;  // the items that exist
  uint inside;   // those whose indices are in bounds
};

// Reads and resolves up to kMost indices for each item. The first index is located together with
// the two arrays, and each further one by itself.
template <int kCount, int kMost>
inline Items<kCount> locate_items(constant IndexArgs& args, thread const Indices& indices,
                                  long first) {
  using namespace operand::indexing;
  Items<kCount> at;
  Run<long, kCount> index_locations;
  at.present = within<kCount>((args.total - first + kThreads - 1) / kThreads);
  at.inside = at.present;
  MI_UNROLL for (int j = 0; j < kCount; ++j) {
    Locations<kFirstIndex + 1> item = locate<kFirstIndex + 1>(args.walk, first + j * kThreads);
    at.dense.of[j] = item.of[kDense];
    at.addressed.of[j] = item.of[kAddressed];
    index_locations.of[j] = item.of[kFirstIndex];
  }
  for (int k = 0; k < kMost && k < args.indexed_axes; ++k) {
    MI_UNROLL for (int j = 0; j < kCount; ++j) {
      if (k > 0)
        index_locations.of[j] = location_of(args.walk, kFirstIndex + k, first + j * kThreads);
    }
    Run<long, kCount> index =
        load_values_at<long>(indices.arrays[k], args.index_type[k], index_locations, at.present);
    MI_UNROLL for (int j = 0; j < kCount; ++j) {
      long position =
          resolve(index.of[j], args.index_type[k], args.axis_size[k], bounds_of(args.bounds));
      if (position < 0) at.inside &= ~(1U << j);
      at.addressed.of[j] += position * args.axis_step[k];
    }
  }
  return at;
}

template <int kCount>
inline void report_faults(thread const Items<kCount>& at, constant IndexArgs& args,
                          device atomic_uint* flag) {
  if (at.inside != at.present && raises(args.bounds.mode)) raise_flag(flag);
}

// Locates a scatter's updates and reports their faults. One index array has code of its own.
template <int kCount>
inline Items<kCount> locate_updates(constant IndexArgs& args, thread const Indices& indices,
                                    long first, device atomic_uint* flag) {
  Items<kCount> at = args.indexed_axes == 1
                         ? locate_items<kCount, 1>(args, indices, first)
                         : locate_items<kCount, kMaxIndexedAxes>(args, indices, first);
  report_faults(at, args, flag);
  return at;
}

template <typename Unit, int kCount>
inline void move_as(const device char* from, device char* to, thread const Items<kCount>& at,
                    bool scatters, Unit fill) {
  Unit units[kCount];
  MI_UNROLL for (int j = 0; j < kCount; ++j) {
    units[j] = fill;
    if (has_bit(at.inside, j))
      units[j] = load_as<Unit>(from + (scatters ? at.dense.of[j] : at.addressed.of[j]));
  }
  MI_UNROLL for (int j = 0; j < kCount; ++j) {
    if (has_bit(scatters ? at.inside : at.present, j))
      store_as(to + (scatters ? at.addressed.of[j] : at.dense.of[j]), units[j]);
  }
}

// A gather writes `fill` for the items that are not inside.
template <int kCount>
inline void move_units(const device char* from, device char* to, thread const Items<kCount>& at,
                       constant IndexArgs& args, ulong fill) {
  uint low = uint(fill);
  uint high = uint(fill >> 32);
  bool scatters = args.scatters != 0;
  if (args.unit == 16) {
    move_as<uint4>(from, to, at, scatters, uint4(low, high, low, high));
  } else if (args.unit == 8) {
    move_as<uint2>(from, to, at, scatters, uint2(low, high));
  } else if (args.unit == 4) {
    move_as<uint>(from, to, at, scatters, low);
  } else if (args.unit == 2) {
    move_as<ushort>(from, to, at, scatters, ushort(low));
  } else {
    move_as<uchar>(from, to, at, scatters, uchar(low));
  }
}

// A thread's part of the copy with which a scatter starts. It is a gather with no indices.
inline void copy_quad(const device char* base, device char* out, constant IndexArgs& args,
                      long first) {
  if (first >= args.total) return;
  Indices none = {{base, base, base, base, base, base, base, base}};
  Items<kQuad> at = locate_items<kQuad, 0>(args, none, first);
  ulong fill = 0;
  if (args.scalar_width != 0) {
    fill = repeated_through_64_bits(load_bits(base, args.scalar_width), args.scalar_width);
    at.inside = 0;
  }
  move_units(base, out, at, args, fill);
}

}  // namespace mi
