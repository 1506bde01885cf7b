#include "cpu/kernels/token_mask.h"

namespace mi::cpu::MI_LEVEL {

namespace {

MI_FUNC const uint32_t* read_bits(const TokenMask& mask, int64_t first, uint32_t* words) {
  int64_t count = std::clamp<int64_t>(mask.tokens - first, 0, kBlock);
  if (mask.entries.type != Type::bool_) {
    Line packed = mask.entries.from(first / kTokensPerWord);
    if (count == kBlock) return read<uint32_t>(packed, kWordsPerBlock, words);
    std::fill_n(words, kWordsPerBlock, 0);
    if (count > 0) convert_from(packed, count / kTokensPerWord, words);
    return words;
  }
  std::fill_n(words, kWordsPerBlock, 0);
  if (count == 0) return words;
  Buffer<uint8_t> staged;
  const uint8_t* flags = read_flags(mask.entries.from(first), count, staged);
  for (int64_t i = 0; i < count; i += 64) {
    uint64_t bits = flag_bits(flags + i, count - i);
    std::memcpy(words + i / kTokensPerWord, &bits, sizeof bits);
  }
  return words;
}

}  // namespace

const uint32_t* allowed_bits(const TokenMask& mask, int64_t first, uint32_t* words) {
  const uint32_t* bits = read_bits(mask, first, words);
  uint32_t common = ~0U;
  for (int64_t w = 0; w < kWordsPerBlock; ++w) common &= bits[w];
  return common == ~0U ? nullptr : bits;
}

}  // namespace mi::cpu::MI_LEVEL
