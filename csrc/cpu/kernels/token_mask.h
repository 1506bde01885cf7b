// The sampler's `allowed` mask, applied to a block of logits at a time.
#pragma once

#include "cpu/kernels/kernels.h"

namespace mi::cpu::MI_LEVEL {

struct TokenMask {
  Line entries;    // bools, or words of kTokensPerWord bits
  int64_t tokens;  // how many it covers
};

// The `count` logits of the tokens from `first` on, a multiple of kBlock, with -inf for those that
// are not allowed. The result is `logits` itself, or lies in `buffer`.
Line only_allowed(Line logits, const TokenMask& mask, int64_t first, int64_t count,
                  Buffer<uint32_t>& buffer);

}  // namespace mi::cpu::MI_LEVEL
