// SegmentReduce, and Scatter's folds once the updates are sorted by slot. A thread folds one column
// of one group in a fixed order, with no atomics. Long groups stay cheap because tiles that lie
// inside one group are folded beforehand, into a pyramid. MI_VARIANT is the operator.
#include "elements.h"
#include "shared/operators.h"

using namespace mi;

using Op = MI_VARIANT;
using Value = Op::Value;

// A fold, and how many entries took part.
using Partial = Pair<Value, uint>;

inline Partial nothing() { return {Op::neutral(), 0}; }
inline Partial joined(Partial a, Partial b) {
  return {Op::combine(a.first, b.first), a.second + b.second};
}

template <typename Entries>
inline Partial fold_entries(thread const Entries& entries, long begin, long end) {
  Partial total = nothing();
  // Short blocks keep long sums accurate.
  for (; begin < end; begin += kFanIn) {
    Partial block = nothing();
    long last = min(begin + kFanIn, end);
    for (long e = begin; e < last; ++e) block = joined(block, entry(entries, e));
    total = joined(total, block);
  }
  return total;
}

inline Partial fold_partials(const device Partial* column, long lines, long begin, long end) {
  Partial total = nothing();
  for (long i = begin; i < end; ++i) {
    Partial next = column[i * lines];
    total = joined(total, next);
  }
  return total;
}

// Takes the ragged ends of the range from each level, and leaves the middle to the next.
template <typename Entries>
inline Partial fold_range(thread const Entries& entries, const device Partial* pyramid,
                          constant PyramidArgs& shape, long line, long begin, long end) {
  if (shape.levels == 0 || end - begin < 2 * shape.tile) return fold_entries(entries, begin, end);
  long first = (begin + shape.tile - 1) / shape.tile;
  long last = end / shape.tile;
  Partial total = joined(fold_entries(entries, begin, first * shape.tile),
                         fold_entries(entries, last * shape.tile, end));
  const device Partial* column = pyramid + line;
  long tiles = shape.tiles;
  for (long level = 1; level < shape.levels && last - first >= 2 * kFanIn; ++level) {
    long above = (first + kFanIn - 1) / kFanIn;
    total = joined(total, fold_partials(column, shape.lines, first, above * kFanIn));
    total = joined(total, fold_partials(column, shape.lines, last / kFanIn * kFanIn, last));
    column += tiles * shape.lines;
    tiles /= kFanIn;
    first = above;
    last /= kFanIn;
  }
  return joined(total, fold_partials(column, shape.lines, first, last));
}

// `level` holds `shape.tiles` tiles, and the next level follows it.
kernel void raise_pyramid(device Partial* level [[buffer(0)]],
                          constant PyramidArgs& shape [[buffer(1)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  Split item = split(number, shape.lines);
  if (item.quotient >= shape.tiles / kFanIn) return;
  level[shape.tiles * shape.lines + number] = fold_partials(
      level + item.remainder, shape.lines, item.quotient * kFanIn, (item.quotient + 1) * kFanIn);
}

struct SegmentEntries {
  const device char* data;
  const device char* rows;
  const device char* weights;
  const device char* mask;
  constant SegmentArgs* args;
};

inline long row_of(thread const SegmentEntries& entries, long e) {
  constant Strand& rows = entries.args->on.strand[kSegmentRows];
  if (rows.present == 0) return e;
  return resolve(load<long>(entries.rows, rows, e), rows.type, entries.args->rows,
                 bounds_of(entries.args->bounds));
}

inline Partial entry(thread const SegmentEntries& entries, long e) {
  constant Strand* strands = entries.args->on.strand;
  if (strands[kSegmentMask].present != 0 && !load_flag(entries.mask, strands[kSegmentMask], e))
    return nothing();
  long row = row_of(entries, e);
  if (row < 0) return nothing();
  Value value = load<Value>(entries.data, strands[kSegmentData], row);
  if (strands[kSegmentWeights].present != 0)
    value = value * load<Value>(entries.weights, strands[kSegmentWeights], e);
  return {value, 1};
}

inline SegmentEntries on_line(SegmentEntries entries, thread const Offsets<7>& at) {
  return {entries.data + at.of[kSegmentData], entries.rows + at.of[kSegmentRows],
          entries.weights + at.of[kSegmentWeights], entries.mask + at.of[kSegmentMask],
          entries.args};
}

kernel void fold_segment_tiles(
    device Partial* pyramid [[buffer(0)]], const device char* data [[buffer(1)]],
    const device char* offsets [[buffer(2)]], const device char* rows [[buffer(3)]],
    const device char* weights [[buffer(4)]], const device char* mask [[buffer(5)]],
    constant SegmentArgs& args [[buffer(6)]], constant PyramidArgs& shape [[buffer(7)]],
    uint2 group [[threadgroup_position_in_grid]], uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  Split item = split(number, shape.lines);
  if (item.quotient >= shape.tiles) return;
  Offsets<7> at = locate<7>(args.on.lines, item.remainder);
  const device char* bounds = offsets + at.of[kSegmentOffsets];
  long begin = item.quotient * shape.tile;
  long next = offsets_up_to(bounds, args.on.strand[kSegmentOffsets], args.on.length, begin);
  long segment_end = load<long>(bounds, args.on.strand[kSegmentOffsets], next);
  SegmentEntries entries = on_line({data, rows, weights, mask, &args}, at);
  pyramid[number] =
      fold_entries(entries, begin, segment_end >= begin + shape.tile ? begin + shape.tile : begin);
}

kernel void fold_segments(
    device char* out [[buffer(0)]], const device char* data [[buffer(1)]],
    const device char* offsets [[buffer(2)]], const device char* rows [[buffer(3)]],
    const device char* weights [[buffer(4)]], const device char* mask [[buffer(5)]],
    constant SegmentArgs& args [[buffer(6)]], constant PyramidArgs& shape [[buffer(7)]],
    const device Partial* pyramid [[buffer(8)]], const device char* initial [[buffer(9)]],
    device atomic_uint* flag [[buffer(10)]], uint2 group [[threadgroup_position_in_grid]],
    uint tid [[thread_index_in_threadgroup]]) {
  Split column = split(thread_number(group, tid), args.inner);
  Split segment = split(column.quotient, args.on.length);
  long line = segment.quotient * args.inner + column.remainder;
  if (line >= args.on.count) return;
  constant Strand* strands = args.on.strand;
  Offsets<7> at = locate<7>(args.on.lines, line);
  long s = segment.remainder;
  long begin = load<long>(offsets + at.of[kSegmentOffsets], strands[kSegmentOffsets], s);
  long end = load<long>(offsets + at.of[kSegmentOffsets], strands[kSegmentOffsets], s + 1);
  Type type = strands[kSegmentOut].type;
  device char* to = out + at.of[kSegmentOut] + s * strands[kSegmentOut].step;
  if (begin < 0 || !is_valid_offset(begin, end, args.entries)) {
    store_bits(to, width_of(type), fault_bits(type));
    raise_flag(flag);
    return;
  }
  SegmentEntries entries = on_line({data, rows, weights, mask, &args}, at);
  Partial total = fold_range(entries, pyramid, shape, line, begin, end);
  if (strands[kSegmentRows].present != 0 && raises(args.bounds.mode)) {
    // A skipped entry may be a bad row, and so may one that lies in no segment.
    bool leaves_out = (s == 0 && begin > 0) || (s + 1 == args.on.length && end < args.entries);
    if (total.second != end - begin || leaves_out) raise_flag(flag);
  }
  if (args.mean != 0 && total.second > 0) {
    total.first = Number<Value>::divide(total.first, total.second);
  } else if (strands[kSegmentInitial].present != 0) {
    total.first = Op::combine(
        load<Value>(initial + at.of[kSegmentInitial], strands[kSegmentInitial], s), total.first);
  }
  store(to, type, total.first);
}

struct SortedUpdates {
  const device char* column;
  const device uint* order;
  constant UpdateArgs* args;
};

inline Partial entry(thread const SortedUpdates& updates, long e) {
  long offset = locate<1>(updates.args->walk, updates.order[e]).of[0];
  return {load<Value>(updates.column + offset, updates.args->type), 1};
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
  SortedUpdates sorted = {updates + item.remainder * args.column_step, order, &args};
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

kernel void fold_updates(device char* out [[buffer(0)]], const device char* updates [[buffer(1)]],
                         const device uint* slots [[buffer(2)]],
                         const device uint* order [[buffer(3)]],
                         constant UpdateArgs& args [[buffer(4)]],
                         constant PyramidArgs& shape [[buffer(5)]],
                         const device Partial* pyramid [[buffer(6)]],
                         uint2 group [[threadgroup_position_in_grid]],
                         uint tid [[thread_index_in_threadgroup]]) {
  Split item = split(thread_number(group, tid), args.columns);
  long first = item.quotient;
  if (first >= args.positions) return;
  uint slot = slots[first];
  if (slot == kNoSlot) return;
  if (first > 0 && slots[first - 1] == slot) return;
  SortedUpdates sorted = {updates + item.remainder * args.column_step, order, &args};
  Value total = fold_range(sorted, pyramid, shape, item.remainder, first,
                           end_of_group(slots, args.positions, first))
                    .first;
  device char* to = out + (slot * args.columns + item.remainder) * args.unit;
  store(to, args.type,
        args.include_self != 0 ? Op::combine(load<Value>(to, args.type), total) : total);
}
