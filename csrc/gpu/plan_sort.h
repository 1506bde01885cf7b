// Stable sorts, for the plans that build on one. Each writes where the entries of each sorted row
// came from. One of keys or ids may overwrite them, and returns them sorted.
#pragma once

#include "gpu/planner.h"

namespace mi::gpu {

// Sorts rows of up to kTile entries in one dispatch. The rows of `out` take the first positions or
// values. `origins`, unless it is left out, has a number to write in place of each position.
void add_short_sort(Planner& planner, const Tensor& data, const RowArgs& args, const Tensor& out,
                    bool gives_values = false, Buffer origins = {});

// Sorts rows of the keys of elements of `type`. `positions` move with the keys, and count up from 0
// if they are left out.
Buffer add_sort_of_keys(Planner& planner, Type type, Buffer keys, Buffer positions,
                        const Tensor& order, int64_t rows, int64_t length);

// Sorts rows of 32-bit ids, which are below `limit` or have all bits set. Those go last. A row is
// cut into at most `most_spans`.
Buffer add_sort_of_ids(Planner& planner, Buffer ids, int64_t limit, Buffer order, int64_t rows,
                       int64_t length, int64_t most_spans);

}  // namespace mi::gpu
