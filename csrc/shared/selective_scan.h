// What the kernels and launch plans of SelectiveScan agree on.
#pragma once

#include "shared/arguments.h"

namespace mi {

// Kernels take a decay as exp2(delta * rate), where the rate is A / ln 2. A finite A gives a finite
// rate, so that a delta of 0 leaves the state as it is.
template <typename T>
MI_FUNC T rate_of(T a, T log2_e, T largest) {
  T rate = a * log2_e;
  T limited = rate > largest ? largest : rate < -largest ? -largest : rate;
  return rate == a ? a : limited;
}

// The rest is for the GPU. See selective_scan.metal.

// A channel's state lies in one simdgroup, a run for each thread.
MI_CONSTANT int kLargestState = kSimdWidth * kRun;
// The backward pass holds the states of this many steps in registers, and one state for each such
// stride of its span in the thread's own memory.
MI_CONSTANT int kStride = 4;
MI_CONSTANT int kLongestGradientSpan = 128;

// What a span does to the state that enters it.
struct SpanDecay {
  float delta;      // the sum over its steps
  uint32_t resets;  // whether any of them resets
};

struct SelectiveScanArgs {
  Walk walk;                                              // from one sequence to the next
  Strand strand[operand::selective_scan::kOperandCount];  // along the state
  int64_t time_step[operand::selective_scan::kOperandCount];
  int64_t channel_step[operand::selective_scan::kOperandCount];  // for B and C, between groups
  Strand last;                                                   // along the last state
  int64_t sequences, steps, channels, states, groups, group_channels;
  int64_t span, spans;
  int64_t parts, part_channels;  // a group's channels, as the gradient's threadgroups take them
  uint32_t lanes;                // the threads of a channel, a power of two
  uint32_t backwards;            // for fold_spans and carry_spans
  Type result_type[2];           // of y, or of the gradients of x and delta
};

struct PartsArgs {
  int64_t parts, size;
};

}  // namespace mi
