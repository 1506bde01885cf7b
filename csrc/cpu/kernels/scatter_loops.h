// The innermost loops of Scatter, one for each operator and element type.
#pragma once

#include "cpu/kernels/addressing.h"

namespace mi::cpu::MI_LEVEL {

// Entry e of `updates` goes to target[locations[e]], `columns` elements at a time.
struct UpdateBatch {
  const char* updates;
  int64_t entry_step;
  int64_t column_step;  // 1, or 0 where one update is broadcast over its row
  int64_t columns;
  Locations locations;
  const int32_t* picks = nullptr;  // the entries to apply, or null for the first `count`
  int64_t count;
  int64_t hot = kNowhere;  // a location that many entries share
  Upcoming next_indices = {};
};

// A batch of one contiguous row, which goes to `*location`.
MI_FUNC UpdateBatch single_row(const char* updates, int64_t columns, const int64_t* location) {
  return {.updates = updates,
          .entry_step = 0,
          .column_step = 1,
          .columns = columns,
          .locations = {.int64 = location},
          .count = 1};
}

// Applies a batch, with `shift` added to each location. For a fold of floats, `target` holds their
// Accumulator type. Otherwise it holds the type of the updates.
using ScatterLoop = void (*)(char* target, int64_t shift, const UpdateBatch& batch);

ScatterLoop scatter_loop(Fold fold, Type type);

// The loop of a WithdrawJob, which writes to `updates` and starts from the last.
ScatterLoop withdraw_loop(Type type);

// The element that leaves any other unchanged under `fold`.
uint64_t identity_bits(Fold fold, Type type);

}  // namespace mi::cpu::MI_LEVEL
