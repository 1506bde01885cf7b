// The order of each job's operands. It indexes the steps of an iteration space on the CPU, and
// those of a Walk in the Metal kernels. A job's operands() in core/jobs.h lists them in this order.
#pragma once

#include "shared/portable.h"

namespace mi {
namespace operand {

namespace indexing {
enum Operand { kDense, kAddressed, kFirstIndex };
}

// kWinners is the GPU's scratch, with the number of the last entry that addresses each element.
namespace withdraw {
enum Operand { kOut, kBase, kWinners, kOperandCount };
}

namespace select {
enum Operand { kOut, kCondition, kX, kY, kOperandCount };
}

namespace binary {
enum Operand { kOut, kX, kY, kOperandCount };
}

// kPaired is the GPU's scratch between the two scans of a PairedScanJob.
namespace scan {
enum Operand { kOut, kX, kCoefficients, kInitial, kResets, kPaired, kOperandCount };
}

// kDY and kDLast are the cotangents, which only the gradient has.
namespace selective_scan {
enum Operand { kX, kDelta, kA, kB, kC, kD, kInitial, kResets, kDY, kDLast, kOperandCount };
}

namespace segment {
enum Operand { kOut, kData, kInitial, kOffsets, kRows, kWeights, kMask, kOperandCount };
}

namespace segment_ids {
enum Operand { kOut, kOffsets, kOperandCount };
}

namespace segment_softmax {
enum Operand { kOut, kData, kOffsets, kOperandCount };
}

namespace peak {
enum Operand { kOut, kData, kInitial, kIds, kOffsets, kMask, kTangent, kOperandCount };
}

namespace row_dot {
enum Operand { kOut, kA, kARows, kB, kBRows, kOperandCount };
}

namespace compact {
enum Operand { kOut, kMask, kValues, kSource, kOperandCount };
}

namespace run_starts {
enum Operand { kOut, kX, kOperandCount };
}

namespace search {
enum Operand { kOut, kSequence, kValues, kOperandCount };
}

namespace sample {
enum Operand {
  kLogits,
  kTemperature,
  kTopK,
  kTopP,
  kMinP,
  kAllowed,
  kDraftTokens,
  kDraftLogits,
  kKey,
  kOperandCount
};
}

namespace top_logprobs {
enum Operand { kLogits, kTokens, kOperandCount };
}

}  // namespace operand

// What the `out` operand of a PeakJob holds.
enum class PeakOutput : int32_t { softmax, softmax_derivative, logsumexp, min, max };

// What the `out` operand of a CompactJob holds.
enum class CompactOutput : int32_t {
  count,
  coordinates,  // [batch..., dimension, size], padded with `fill`
  compacted,    // [batch..., size] from `values`, padded with `fill`
  expanded,     // `values`, replaced from source [batch..., n] where the mask is non-zero
};

}  // namespace mi
