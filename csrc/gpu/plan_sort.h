// Stable sorts, for the plans that build on one. Each writes where the entries of each sorted row
// came from, may overwrite the keys that it is given, and returns the sorted keys.
#pragma once

#include "gpu/planner.h"

namespace mi::gpu {

// Reads `data` into scratch, as contiguous rows of keys.
Buffer add_keys(Planner& planner, const Tensor& data, const RowArgs& args);

// Sorts rows of the keys of elements of `type`. `positions` move with the keys, and count up from 0
// if they are left out. The rows of `order` take the first of them.
Buffer add_sort_of_keys(Planner& planner, Type type, Buffer keys, Buffer positions,
                        const Tensor& order, int64_t rows, int64_t length);

// Sorts rows of 32-bit ids, which are below `limit` or have all bits set. Those go last. A row is
// cut into at most `most_spans`.
Buffer add_sort_of_ids(Planner& planner, Buffer ids, int64_t limit, Buffer order, int64_t rows,
                       int64_t length, int64_t most_spans);

}  // namespace mi::gpu
