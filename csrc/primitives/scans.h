// What Scan and PairedScan share.
#pragma once

#include "primitives/composition.h"

namespace mi {

// In the order of `scan`'s arguments.
namespace scan_operands {
enum { kX, kCoefficients, kInitial, kResets, kPerScan };
}

// `in` points to a scan's operands.
ScanJob scan_job(const Tensor* in, const Tensor& out, const ScanParams& params);

}  // namespace mi
