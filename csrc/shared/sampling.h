// What the sampler's settings mean, for the CPU and the GPU alike.
#pragma once

#include "shared/bounds.h"
#include "shared/keys.h"
#include "shared/numbers.h"

namespace mi {

enum class FilterOrder : int32_t { mlx_lm, transformers };

// In a packed mask, bit i % 32 of word i / 32 allows token i.
MI_CONSTANT uint32_t kTokensPerWord = 32;

// No vocabulary is this large.
MI_CONSTANT uint32_t kNoToken = 0xffffffffU;

// The settings that all rows of a job share.
struct SampleOptions {
  int32_t min_tokens;
  FilterOrder order;
  int32_t known_top_k;  // unless 0, the top_k of every row, whose temperature is known not to be 0
  uint32_t fill;        // the token of a row that cannot be sampled
};

// One row's settings.
struct Filters {
  float temperature;
  int32_t top_k;
  float top_p;
  float min_p;
  int32_t min_tokens;
  FilterOrder order;
};

MI_FUNC bool are_valid(Filters f) {
  return f.temperature >= 0.0f && f.temperature < infinity() && f.top_k >= 0 && f.top_p >= 0.0f &&
         f.top_p <= 1.0f && f.min_p >= 0.0f && f.min_p <= 1.0f;
}

MI_FUNC bool can_be_sampled(uint32_t top_key) {
  return top_key != kNanKey && top_key > kMinusInfinityKey;
}

// How many tokens top-k keeps.
MI_FUNC uint32_t top_k_count(Filters f, uint32_t vocabulary) {
  if (f.temperature == 0.0f) return 1;
  bool raised = f.order == FilterOrder::transformers && f.min_tokens > f.top_k;
  uint32_t count = uint32_t(raised ? f.min_tokens : f.top_k);
  return f.top_k == 0 || count > vocabulary ? vocabulary : count;
}

// The factor on the logits when a token is drawn. It stays finite, so that 0 * factor is 0.
MI_FUNC float draw_scale(Filters f) {
  return f.temperature > 1e-38f ? 1.0f / f.temperature : 1e38f;
}

// The factor on the logits when top-p and min-p weigh them.
MI_FUNC float filter_scale(Filters f) {
  return f.order == FilterOrder::transformers ? draw_scale(f) : 1.0f;
}

// A token's log-probability relative to the likeliest, which may be +inf.
template <typename V>
MI_FUNC V relative_logit(V logit, float top, float scale) {
  return logit == top ? V{} : (logit - top) * scale;
}

MI_FUNC Cut<uint32_t> finite_cut() { return {kMinusInfinityKey + 1, kAllTies}; }

// Keeps the tokens that are at least `ratio` times as likely as the likeliest.
MI_FUNC Cut<uint32_t> ratio_cut(float ratio, float top, float scale) {
  if (ratio == 0.0f) return finite_cut();
  float lowest = top == infinity() ? top : top + math::log(ratio) / scale;
  return {key_of(lowest), kAllTies};
}

// Joins the filters' cuts. `least` keeps min_tokens_to_keep tokens, which mlx-lm shields from
// min-p alone, and transformers from top-p too.
MI_FUNC Cut<uint32_t> final_cut(Filters f, float top, Cut<uint32_t> top_k, Cut<uint32_t> top_p,
                                Cut<uint32_t> least) {
  Cut<uint32_t> min_p = looser(ratio_cut(f.min_p, top, filter_scale(f)), least);
  if (f.order == FilterOrder::transformers) top_p = looser(top_p, least);
  return stricter(stricter(top_k, finite_cut()), stricter(top_p, min_p));
}

// 64 well-mixed bits from an MLX key, by SplitMix64: mx.random.key(n) holds just n.
MI_FUNC uint64_t random_bits(uint32_t high, uint32_t low) {
  uint64_t z = ((uint64_t(high) << 32 | low) + 1) * 0x9e3779b97f4a7c15UL;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9UL;
  z = (z ^ (z >> 27)) * 0x94d049bb133111ebUL;
  return z ^ (z >> 31);
}

// A draft token is kept with probability min(1, p / q), where p and q are its probabilities under
// the target and the draft. Otherwise a token is drawn from the residual max(p - q, 0). Together
// these give exactly p. `random` is what that draw uses.
MI_FUNC bool accepts_draft(float p, float q, uint64_t random) {
  uint64_t other = random_bits(uint32_t(random >> 32), uint32_t(random));
  float uniform = float(uint32_t(other >> 40)) / 16777216.0f;  // 24 bits, in [0, 1)
  return uniform * q < p;
}

// A draft token of -1 is padding: it is never accepted, and the row draws as if it had no draft.
// In uint32 that is what a failed `sample` gives for a fill value of -1.
MI_FUNC bool is_padding(int64_t token, Type type) {
  return type == Type::u32 ? token == int64_t(kNoToken) : token == -1 && type != Type::u64;
}

}  // namespace mi
