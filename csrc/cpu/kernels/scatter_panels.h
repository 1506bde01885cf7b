// Scatter along the last axis, where all lines share their indices. A panel of lines is transposed,
// so that each index moves a row of vectors and not one element at a time.
#pragma once

#include "cpu/kernels/scatter_loops.h"

namespace mi::cpu::MI_LEVEL {

// For a job whose output can accumulate in its own type.
bool suits_panels(const ScatterJob& job);

// Returns whether an index was out of bounds.
bool scatter_in_panels(const ScatterJob& job);

}  // namespace mi::cpu::MI_LEVEL
