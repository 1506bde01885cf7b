// The parts of Gather's plan that Scatter's builds on.
#pragma once

#include "gpu/planner.h"

namespace mi::gpu {

// An Indexing as positions that each address one contiguous row, which may be a single element.
// Steps count bytes.
struct IndexedRows {
  Space positions;
  Dim row;   // counted in units
  int unit;  // the bytes that move at a time

  Space units() const {
    Space all = positions;
    all.push_back(row);
    return all;
  }
};

// Takes the widest unit, up to `widest` bytes, that the rows' size and alignment allow.
IndexedRows rows_of(const Indexing& at, int widest);

IndexArgs index_args(const Indexing& at, const Space& steps_in_bytes, int unit);

// Binds `count` index arrays from buffer `first` on, with stand-ins for those that `at` lacks.
void bind_indices(Launch launch, int first, int count, const Indexing& at);

enum class Move { gather, scatter };

// Moves bits in one dispatch. In a scatter, no two updates may meet.
void add_move(Planner& planner, const Indexing& at, Move move, uint64_t fill = 0);

}  // namespace mi::gpu
