// Scatter's folds that keep the updates' order. MI_VARIANT is the operator.
//
// Where few updates can meet, one dispatch does all:
//   fold_short_lines      see short_lines.h
//
// Otherwise gather.metal has found the slot of each row of updates, and sort.metal has sorted those
// `slots` and put the updates' positions in `order`. So the updates to one slot form a group of
// neighbours, and a thread takes one column of their rows.
//   1. fold_update_tiles  folds each tile that lies inside one group, into a pyramid
//   2. raise_pyramid      folds those tiles into one more level (see pyramid.h)
//   3. fold_updates       folds each group into its slot
#include "pyramid.h"
#include "short_lines.h"

inline Value load_cell(const device char* data, Type type, long location) {
  Run<long, kRun> locations = {{location}};
  return Cell::load_at(data, type, locations, 1).of[0];
}

// Of the updates that land in one place, the first folds them all.
kernel void fold_short_lines(
    device char* out [[buffer(0)]], const device char* updates [[buffer(1)]],
    constant ShortLineArgs& lines [[buffer(2)]], constant IndexArgs& args [[buffer(3)]],
    device atomic_uint* flag [[buffer(4)]], const device char* i0 [[buffer(5)]],
    const device char* i1 [[buffer(6)]], const device char* i2 [[buffer(7)]],
    const device char* i3 [[buffer(8)]], const device char* i4 [[buffer(9)]],
    const device char* i5 [[buffer(10)]], const device char* i6 [[buffer(11)]],
    const device char* i7 [[buffer(12)]], constant FoldArgs& fold [[buffer(13)]],
    uint2 group [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]]) {
  threadgroup long places[kThreads];
  threadgroup Value values[kThreads];
  Indices indices = {{i0, i1, i2, i3, i4, i5, i6, i7}};
  LineUpdate mine = share_places(places, args, lines, indices, flag, group, tid);
  if (mine.at.inside != 0) {
    Value value = load_cell(updates, fold.type, mine.at.dense.of[0]);
    values[tid] = value;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (mine.at.inside == 0 || meets_any(mine, places, 0, mine.index)) return;

  long place = mine.at.addressed.of[0];
  Running<Op>::Carry carry = {identity<Op>(), Value{}};
  if (fold.include_self != 0) carry.state = lifted(load_cell(out, fold.out_type, place));
  for (uint i = mine.index; i < lines.length; ++i) {
    if (places[thread_of(mine, i)] != place) continue;
    Value value = values[thread_of(mine, i)];
    carry = Running<Op>::push(carry, lifted(value));
  }
  Cell::store_at(out + place, fold.out_type, Op::lower(carry.state));
}

// One column of the updates, in sorted order.
struct SortedUpdates {
  const device char* column;
  const device uint* order;
  constant UpdateArgs* args;
  bool loads_vectors;
};

template <typename T>
inline Run<T, kRun> load_uints(const device uint* values, long first, uint wanted) {
  bool has_vectors = wanted == within<kRun>(kRun) && first % kQuad == 0;
  return load_words<uint, T, kRun>(reinterpret_cast<const device char*>(values + first),
                                   sizeof(uint), int(has_vectors), wanted);
}

inline Batch batch_at(thread const SortedUpdates& updates, long first, uint wanted) {
  Run<long, kRun> locations = load_uints<long>(updates.order, first, wanted);
  constant Walk& walk = updates.args->walk;
  MI_UNROLL for (int j = 0; j < kRun; ++j) locations.of[j] = location_of(walk, 0, locations.of[j]);
  return {Cell::load_at(updates.column, updates.args->fold.type, locations, wanted), wanted};
}

kernel void fold_update_tiles(
    device Partial* pyramid [[buffer(0)]], const device char* updates [[buffer(1)]],
    const device uint* slots [[buffer(2)]], const device uint* order [[buffer(3)]],
    constant UpdateArgs& args [[buffer(4)]], constant PyramidArgs& shape [[buffer(5)]],
    uint2 group [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  Split item = split(number, shape.lines);
  long tile = item.quotient;
  long column = item.remainder;
  if (tile >= shape.tiles) return;
  long begin = tile * shape.tile;
  // A tile with updates of several groups is never read, so it folds nothing.
  bool is_one_group = slots[begin] == slots[begin + shape.tile - 1];
  SortedUpdates sorted = {updates + column * args.column_step, order, &args, false};
  pyramid[number] = fold_entries(sorted, begin, is_one_group ? begin + shape.tile : begin);
}

// An exponential search: the stride doubles until it passes the group's end, and then halves.
inline long end_of_group(const device uint* slots, long count, long first) {
  long last = first;
  long stride = 1;
  for (bool grows = true; stride > 0; stride = grows ? stride * 2 : stride / 2) {
    if (last + stride < count && slots[last + stride] == slots[first]) {
      last += stride;
    } else {
      grows = false;
    }
  }
  return last + 1;
}

// A thread takes the groups that start in one run of the sorted updates.
kernel void fold_updates(device char* out [[buffer(0)]], const device char* updates [[buffer(1)]],
                         const device uint* slots [[buffer(2)]],
                         const device uint* order [[buffer(3)]],
                         constant UpdateArgs& args [[buffer(4)]],
                         constant PyramidArgs& shape [[buffer(5)]],
                         const device Partial* pyramid [[buffer(6)]],
                         uint2 group [[threadgroup_position_in_grid]],
                         uint tid [[thread_index_in_threadgroup]]) {
  Split item = split(thread_number(group, tid), args.columns);
  long first = item.quotient * kRun;
  long column = item.remainder;
  uint present = within<kRun>(args.positions - first);
  Run<uint, kRun> run = load_uints<uint>(slots, first, present);

  // Bit j of `starts` says whether a group starts at update j. The very first has no slot before
  // it, so one that differs stands in.
  uint previous = first > 0 && present != 0 ? slots[first - 1] : ~run.of[0];
  uint starts = 0;
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    starts |= uint(run.of[j] != previous) << j;
    previous = run.of[j];
  }
  starts &= present;
  if (starts == 0) return;

  SortedUpdates sorted = {updates + column * args.column_step, order, &args, false};
  // The run's last group may go on beyond it.
  long next = first + kRun;
  State fold = identity<Op>();
  if (next < args.positions && slots[next] == previous) {
    long end = end_of_group(slots, args.positions, next);
    fold = fold_range(sorted, pyramid, shape, column, next, end).state;
  }

  // Going backwards leaves each group's fold at its start.
  Batch batch = batch_at(sorted, first, present);
  State folds[kRun];
  MI_UNROLL for (int j = kRun - 1; j >= 0; --j) {
    if (has_bit(present, j)) fold = Op::combine(lifted(batch.values.of[j]), fold);
    folds[j] = fold;
    if (has_bit(starts, j)) fold = identity<Op>();
  }

  Run<long, kRun> locations;
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    if (run.of[j] == kNoSlot) starts &= ~(1U << j);
    locations.of[j] = (run.of[j] * args.columns + column) * args.fold.out_unit;
  }
  Run<Value, kRun> own =
      Cell::load_at(out, args.fold.out_type, locations, args.fold.include_self != 0 ? starts : 0);
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    fold = folds[j];
    if (args.fold.include_self != 0) fold = Op::combine(lifted(own.of[j]), fold);
    if (has_bit(starts, j))
      Cell::store_at(out + locations.of[j], args.fold.out_type, Op::lower(fold));
  }
}
