// Sorting many short rows side by side.
#pragma once

#include "cpu/kernels/kernels.h"

namespace mi::cpu::MI_LEVEL {

bool has_short_rows(const SortJob& job);

void sort_short_rows(const SortJob& job);

}  // namespace mi::cpu::MI_LEVEL
