// What Scan and PairedScan share.
#pragma once

#include "primitives/composition.h"

namespace mi {

// In the order of ScanOperands.
namespace scan_operands {
enum { kX, kCoefficients, kInitial, kResets, kPerScan };
}

// In these two, `in` points to a scan's operands.
inline ScanOperands scan_operands_at(const Maybe* in) {
  using namespace scan_operands;
  return {*in[kX], in[kCoefficients], in[kInitial], in[kResets]};
}
ScanJob scan_job(const Tensor* in, const Tensor& out, const ScanParams& params);

}  // namespace mi
