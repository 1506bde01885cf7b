// Folding a range of entries in a fixed order, with no atomics, for reduce.metal and scatter.metal.
// MI_VARIANT is the operator.
//
// One thread folds each range, so a long one needs help: a pyramid of partial results, made
// beforehand. Its lowest level folds each tile of entries, and each higher one kFanIn partial
// results of the level below. A thread then reads entries only at the two ends of its range. Each
// level is stored as [tile, line], after the one below it.
//
// A type of Entries has a function batch_at(entries, first, wanted), and a flag `loads_vectors`.
#pragma once

#include "cells.h"
#include "float_operators.h"

using namespace mi;

using Op = OnGpu<MI_VARIANT>::Operator;
using Value = Op::Value;
using State = Op::State;
using Cell = Cells<Value>;
using Scalar = Cell::Scalar;

// A fold, and how many entries took part.
struct Partial {
  State state;
  uint count;
};
static_assert(sizeof(Partial) <= sizeof(Value) + kPartialExtraBytes,
              "the plans give a partial too little scratch");

inline State lifted(Value value) { return Op::lift(value, value); }
inline Partial nothing() { return {identity<Op>(), 0}; }
inline Partial joined(Partial a, Partial b) {
  return {Op::combine(a.state, b.state), a.count + b.count};
}

// A run of entries. Bit j of `taken` says whether entry j takes part.
struct Batch {
  Run<Value, kRun> values;
  uint taken;
};

// Folds entries [begin, end) one run at a time. To load as vectors, runs start at multiples of
// kRun.
template <typename Entries>
inline Partial fold_entries(thread const Entries& entries, long begin, long end) {
  Running<Op>::Carry carry = {identity<Op>(), Value{}};
  uint count = 0;
  for (long first = entries.loads_vectors ? begin & -kRun : begin; first < end; first += kRun) {
    Batch batch =
        batch_at(entries, first, within<kRun>(end - first) & ~within<kRun>(begin - first));
    State fold = identity<Op>();
    MI_UNROLL for (int j = 0; j < kRun; ++j) {
      if (has_bit(batch.taken, j)) fold = Op::combine(fold, lifted(batch.values.of[j]));
    }
    if (batch.taken != 0) carry = Running<Op>::push(carry, fold);
    count += popcount(batch.taken);
  }
  return {carry.state, count};
}

// Folds one line's partial results [begin, end) of one level.
inline Partial fold_partials(const device Partial* column, long lines, long begin, long end) {
  Partial total = nothing();
  for (long i = begin, at = begin * lines; i < end; ++i, at += lines) {
    Partial next = column[at];
    total = joined(total, next);
  }
  return total;
}

// Folds entries [begin, end) of a line. Each level gives only the ends of the range that do not
// fill a tile of the next.
template <typename Entries>
inline Partial fold_range(thread const Entries& entries, const device Partial* pyramid,
                          constant PyramidArgs& shape, long line, long begin, long end) {
  bool is_short = shape.levels == 0 || end - begin < 2 * shape.tile;
  // The whole tiles within the range are [first, last).
  long first = is_short ? 0 : split(begin + shape.tile - 1, shape.tile).quotient;
  long last = is_short ? 0 : split(end, shape.tile).quotient;
  Partial total = nothing();
  // The entries on either side of those tiles, or all of a short range. As a loop, this inlines
  // fold_entries only once.
  for (int side = 0; side < (is_short ? 1 : 2); ++side) {
    total = joined(total, fold_entries(entries, side == 0 ? begin : last * shape.tile,
                                       side == 0 && !is_short ? first * shape.tile : end));
  }
  if (is_short) return total;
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

// Folds a level of `shape.tiles` tiles into the next, which follows it.
kernel void raise_pyramid(device Partial* pyramid [[buffer(0)]],
                          constant PyramidArgs& shape [[buffer(1)]],
                          uint2 group [[threadgroup_position_in_grid]],
                          uint tid [[thread_index_in_threadgroup]]) {
  long number = thread_number(group, tid);
  Split item = split(number, shape.lines);
  long tile = item.quotient;
  long line = item.remainder;
  if (tile >= shape.tiles / kFanIn) return;
  device Partial* level = pyramid + shape.tiles_below * shape.lines;
  level[shape.tiles * shape.lines + number] =
      fold_partials(level + line, shape.lines, tile * kFanIn, (tile + 1) * kFanIn);
}
