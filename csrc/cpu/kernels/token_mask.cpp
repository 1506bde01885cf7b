#include "cpu/kernels/token_mask.h"

namespace mi::cpu::MI_LEVEL {

namespace {

constexpr int64_t kWords = kBlock / kTokensPerWord;

// A bit for each token of the block at `first`, in the mask's own memory or in `words`.
MI_FUNC const uint32_t* read_bits(const TokenMask& mask, int64_t first, uint32_t* words) {
  int64_t count = std::clamp<int64_t>(mask.tokens - first, 0, kBlock);
  if (mask.entries.type != Type::bool_) {
    Line packed = mask.entries.from(first / kTokensPerWord);
    if (count == kBlock) return read<uint32_t>(packed, kWords, words);
    std::fill_n(words, kWords, 0);
    if (count > 0) convert_from(packed, count / kTokensPerWord, words);
    return words;
  }
  std::fill_n(words, kWords, 0);
  if (count == 0) return words;
  Buffer<uint8_t> staged;
  const uint8_t* flags = read_flags(mask.entries.from(first), count, staged);
  for (int64_t i = 0; i < count; i += 64) {
    uint64_t bits = flag_bits(flags + i, count - i);
    std::memcpy(words + i / kTokensPerWord, &bits, sizeof bits);
  }
  return words;
}

template <typename Bits>
MI_FUNC void blend(const Bits* logits, const uint32_t* words, int64_t count, Bits minus_infinity,
                   Bits* to) {
  auto blend_word = [=](int64_t first, int64_t left) MI_INLINE {
    uint32_t word = words[uint64_t(first) / kTokensPerWord];
#pragma GCC unroll 8
    for (int i = 0; i < int(kTokensPerWord); i += kLanes<Bits>) {
      if (i >= left) break;
      Vector<Bits> values = load<Bits>(logits + first + i, left - i);
      store<Bits>(to + first + i, select_by_bits(word >> i, values, splat(minus_infinity)));
    }
  };
  int64_t first = 0;
  for (; first + kTokensPerWord <= count; first += kTokensPerWord)
    blend_word(first, kTokensPerWord);
  if (first < count) blend_word(first, count - first);
}

}  // namespace

Line only_allowed(Line logits, const TokenMask& mask, int64_t first, int64_t count,
                  Buffer<uint32_t>& buffer) {
  uint32_t staged_words[kWords];
  const uint32_t* words = read_bits(mask, first, staged_words);
  uint32_t common = ~0U;
  for (int64_t w = 0; w < kWords; ++w) common &= words[w];
  if (common == ~0U) return logits;

  Line result(reinterpret_cast<char*>(buffer.items), logits.type, 1);
  if (logits.step != 1) {
    copy_line(logits, result, count);
    logits = result;
  }
  if (logits.type == Type::f32) {
    blend(reinterpret_cast<const uint32_t*>(logits.data), words, count,
          MI_BITS_AS(uint32_t, -infinity()), buffer.items);
  } else {
    constexpr uint16_t kHalfMinusInfinity = 0xfc00, kBFloatMinusInfinity = 0xff80;
    blend(reinterpret_cast<const uint16_t*>(logits.data), words, count,
          logits.type == Type::f16 ? kHalfMinusInfinity : kBFloatMinusInfinity,
          reinterpret_cast<uint16_t*>(buffer.items));
  }
  return result;
}

}  // namespace mi::cpu::MI_LEVEL
