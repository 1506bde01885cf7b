// Scatter's folds, once the updates are sorted by slot. MI_VARIANT is the operator.
#include "pyramid.h"

struct SortedUpdates {
  const device char* column;
  const device uint* order;
  constant UpdateArgs* args;
  bool aligns;
};

template <typename T>
inline Run<T, kRun> load_numbers(const device uint* numbers, long first, uint wanted) {
  bool has_vectors = wanted == within<kRun>(kRun) && first % kQuad == 0;
  return load_parts<uint, T, kRun>(reinterpret_cast<const device char*>(numbers + first),
                                   sizeof(uint), int(has_vectors), wanted);
}

inline Batch batch_at(thread const SortedUpdates& updates, long first, uint wanted) {
  Run<long, kRun> locations = load_numbers<long>(updates.order, first, wanted);
  constant Walk& walk = updates.args->walk;
  MI_UNROLL for (int j = 0; j < kRun; ++j) locations.of[j] = location_of(walk, 0, locations.of[j]);
  return {Cell::at(updates.column, updates.args->type, locations, wanted), wanted};
}

kernel void fold_update_tiles(
    device Partial* pyramid [[buffer(0)]], const device char* updates [[buffer(1)]],
    const device uint* slots [[buffer(2)]], const device uint* order [[buffer(3)]],
    constant UpdateArgs& args [[buffer(4)]], constant PyramidArgs& shape [[buffer(5)]],
    uint2 group [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  Split item = split(number, shape.lines);
  if (item.quotient >= shape.tiles) return;
  long begin = item.quotient * shape.tile;
  bool is_one_group = slots[begin] == slots[begin + shape.tile - 1];
  SortedUpdates sorted = {updates + item.remainder * args.column_step, order, &args, false};
  pyramid[number] = fold_entries(sorted, begin, is_one_group ? begin + shape.tile : begin);
}

// Doubling the stride finds the end of a short group in few steps, and halving it that of a long
// one.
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

// A thread takes the groups that start in a run of the sorted updates. The last may reach beyond
// it.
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
  uint present = within<kRun>(args.positions - first);
  Run<uint, kRun> run = load_numbers<uint>(slots, first, present);
  uint previous = first > 0 && present != 0 ? slots[first - 1] : ~run.of[0];
  uint starts = 0;
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    starts |= uint(run.of[j] != previous) << j;
    previous = run.of[j];
  }
  starts &= present;
  if (starts == 0) return;

  SortedUpdates sorted = {updates + item.remainder * args.column_step, order, &args, false};
  long next = first + kRun;
  State fold = identity<Op>();
  if (next < args.positions && slots[next] == previous) {
    fold = fold_range(sorted, pyramid, shape, item.remainder, next,
                      end_of_group(slots, args.positions, next))
               .first;
  }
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
    locations.of[j] = (run.of[j] * args.columns + item.remainder) * args.unit;
  }
  Run<Value, kRun> own = Cell::at(out, args.type, locations, args.include_self != 0 ? starts : 0);
  MI_UNROLL for (int j = 0; j < kRun; ++j) {
    fold = folds[j];
    if (args.include_self != 0) fold = Op::combine(lifted(own.of[j]), fold);
    if (has_bit(starts, j)) Cell::put(out + locations.of[j], args.type, Op::lower(fold));
  }
}
