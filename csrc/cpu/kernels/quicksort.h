// A quicksort of 32-bit keys, a vector at a time. Short pieces go through the sorting network.
#pragma once

#include "cpu/kernels/keys.h"

namespace mi::cpu::MI_LEVEL {

// Sorts `keys`, which it overwrites, and gives them to write_values. Unless `only_place` is
// negative, it sorts only so far that this place has its key, after all smaller ones.
void quicksort_values(uint32_t* keys, int64_t count, int64_t only_place, uint32_t flip, Line out,
                      bool threaded);

}  // namespace mi::cpu::MI_LEVEL
