// A token's weight is its probability relative to the likeliest token's. A mass is a sum of
// weights.
#pragma once

#include "cpu/kernels/threshold_search.h"
#include "cpu/kernels/vector_math.h"

namespace mi::cpu::MI_LEVEL {

using Tokens = ThresholdSearch<uint32_t>;

class Weigher {
 public:
  // `top` is the largest logit, and `scale` the factor on the logits.
  Weigher(float top, float scale) : top_(top), scale_(scale * kLog2E) {}

  MI_FUNC Floats operator()(Words keys) const {
    // float_of, on a vector.
    Words bits = keys >= 0x80000000 ? keys - 0x80000000 : -keys;
    return exp2_nonpositive(relative_logit(Floats(bits), top_, scale_));
  }

  MI_FUNC void operator()(const uint32_t* keys, int64_t count, float* weights) const {
    for_vectors<float>(count, [&](int64_t i, int64_t n) MI_INLINE {
      store<float>(weights + i, (*this)(load<uint32_t>(keys + i, n)));
    });
  }

  // Of up to kBlock logits, or of those that have a bit in `allowed`.
  float mass_of(Line logits, int64_t count, const uint32_t* allowed = nullptr) const {
    return with_logits(logits, count, [&](const auto* values) MI_INLINE {
      bool is_top_finite = top_ < infinity();
      if (allowed) {
        return is_top_finite ? sum_weights<true, true>(values, count, allowed)
                             : sum_weights<false, true>(values, count, allowed);
      }
      return is_top_finite ? sum_weights<true, false>(values, count, allowed)
                           : sum_weights<false, false>(values, count, allowed);
    });
  }

  // Fills `weights`, with 0 where `cut` drops the token, and returns their sum.
  float weigh_kept(const Tokens::Block block, const Cut<uint32_t> cut, float* weights) const {
    const Weigher weigh = *this;
    Floats sum = {};
    for_vectors<float>(block.count, [&](int64_t i, int64_t n) MI_INLINE {
      Words keys = load<uint32_t>(block.keys + i, n);
      Words positions = block.positions ? load<uint32_t>(block.positions + i, n)
                                        : lane_numbers<uint32_t>() + uint32_t(block.first + i);
      Words lowest = positions <= cut.last ? splat(cut.key) : splat(cut.key + 1);
      Floats weight = keys >= lowest ? weigh(keys) : Floats{};
      store<float>(weights + i, weight);
      sum += weight;
    });
    return fold_lanes<Sum, float>(sum);
  }

 private:
  template <bool kIsTopFinite, bool kIsMasked, typename S>
  MI_FUNC float sum_weights(const S* logits, int64_t count, const uint32_t* allowed) const {
    const float top = top_, scale = scale_;
    Floats sum = {};
    for_vectors<float>(count, [&](int64_t i, int64_t n) MI_INLINE {
      Floats x = load<float>(logits + i, n, splat(-infinity()));
      if (kIsMasked) x = where_allowed(allowed, i, x, splat(-infinity()));
      sum += exp2_nonpositive(kIsTopFinite ? (x - top) * scale : relative_logit(x, top, scale));
    });
    return fold_lanes<Sum, float>(sum);
  }

  float top_, scale_;
};

}  // namespace mi::cpu::MI_LEVEL
