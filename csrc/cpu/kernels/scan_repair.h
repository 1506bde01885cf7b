#pragma once

#include "core/jobs.h"

namespace mi::cpu::MI_LEVEL {

// Computes again each line of a finished job that holds an infinity or NaN. Even a double overflows
// in a long product, and a zero factor then gives NaN where the true result is finite.
void repair_overflow(const PairedScanJob& job);

}  // namespace mi::cpu::MI_LEVEL
