// Bitonic networks, which sort 32-bit words with nothing but minima and maxima of vectors.
#pragma once

#include "cpu/kernels/kernels.h"

namespace mi::cpu::MI_LEVEL {

// Sorts each lane on its own. It overwrites the vector after the last.
void sort_each_lane(Words* vectors, int64_t count);

// Sorts one sequence into `spare`, and returns where it starts there.
const uint32_t* sort_words(const uint32_t* words, int64_t count, Scratch<uint32_t>& spare);

}  // namespace mi::cpu::MI_LEVEL
