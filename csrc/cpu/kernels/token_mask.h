// The sampler's `allowed` mask, applied to a block of logits at a time.
#pragma once

#include "cpu/kernels/kernels.h"

namespace mi::cpu::MI_LEVEL {

struct TokenMask {
  Line entries;    // bools, or words of kTokensPerWord bits
  int64_t tokens;  // how many it covers
};

constexpr int64_t kWordsPerBlock = kBlock / kTokensPerWord;

// A bit for each of the kBlock tokens from `first`, a multiple of kBlock, in the mask's own memory
// or in `words`. It gives null if all of them are allowed.
const uint32_t* allowed_bits(const TokenMask& mask, int64_t first, uint32_t* words);

// `values`, the vector at place `i` of a block, with `otherwise` in the lanes that are not allowed.
template <typename V>
MI_FUNC V where_allowed(const uint32_t* allowed, int64_t i, V values, V otherwise) {
  uint32_t word = allowed[uint64_t(i) / kTokensPerWord];
  return select_by_bits(word >> uint64_t(i) % kTokensPerWord, values, otherwise);
}

// Calls `body` with up to kBlock logits, contiguous and in a type that loads as floats.
template <typename F>
MI_FUNC auto with_logits(Line logits, int64_t count, F body) {
  if (logits.step == 1 && logits.type == Type::bf16)
    return body(reinterpret_cast<const BFloat*>(logits.data));
  Buffer<float> staged;
  return body(read<float>(logits, count, staged));
}

template <typename Bits>
MI_FUNC Vector<Bits> minus_infinity_bits(Type type) {
  constexpr uint32_t kFloat = 0xff800000, kHalf = 0xfc00, kBFloat = 0xff80;
  return splat(Bits(type == Type::f32 ? kFloat : type == Type::f16 ? kHalf : kBFloat));
}

}  // namespace mi::cpu::MI_LEVEL
