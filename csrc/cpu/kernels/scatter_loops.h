// The innermost loops of Scatter, one for each operator and element type.
#pragma once

#include "cpu/kernels/addressing.h"

namespace mi::cpu::MI_LEVEL {

// Entry e of `updates` goes to target[locations[e]], `columns` elements at a time.
struct UpdateBatch {
  const char* updates;
  int64_t entry_step, column_step, columns;
  Locations locations;
  const int32_t* picks;  // the entries to apply, or null for the first `count`
  int64_t count;
  int64_t hot = kNowhere;  // a location that most entries share
  Upcoming next_indices = {};
};

using ScatterLoop = void (*)(char* target, int64_t shift, const UpdateBatch& batch);

// The loop adds `shift` to each location. The target of a fold of floats holds its Accumulator.
ScatterLoop scatter_loop(Fold fold, Type type);

uint64_t identity_bits(Fold fold, Type type);

}  // namespace mi::cpu::MI_LEVEL
