// Unsigned keys that sort as their values do. Both zeros share a key, and every NaN has the
// largest. They are made from bits alone, because a GPU flushes subnormals in comparisons.
#pragma once

#include "shared/types.h"

namespace mi {

MI_CONSTANT uint32_t kNanKey = 0xffffffffU;
MI_CONSTANT uint32_t kMinusInfinityKey = 0x00800000U;

MI_CONSTANT uint32_t kFloatInfinity = 0x7f800000U;

// `bits` holds a float as wide as a Word, or a vector of them. `infinite` is that format's
// infinity.
template <typename Bits, typename Word>
MI_FUNC Bits float_key(Bits bits, Word infinite) {
  Word sign = ~(~Word(0) >> 1);
  Bits magnitude = bits & ~sign;
  Bits key = bits >= sign ? sign - magnitude : sign + magnitude;
  return magnitude > infinite ? ~Bits{} : key;
}

MI_FUNC uint32_t key_of(float value) {
  return float_key(MI_BITS_AS(uint32_t, value), uint32_t(kFloatInfinity));
}
MI_FUNC uint32_t key_of(int32_t value) { return uint32_t(value) ^ 0x80000000U; }
MI_FUNC uint32_t key_of(uint32_t value) { return value; }
MI_FUNC uint64_t key_of(int64_t value) { return uint64_t(value) ^ 0x8000000000000000UL; }
MI_FUNC uint64_t key_of(uint64_t value) { return value; }

MI_FUNC uint64_t complex_key(float re, float im) {
  uint64_t high = key_of(re);
  uint64_t low = key_of(im);
  return high == kNanKey || low == kNanKey ? ~0UL : high << 32 | low;
}

MI_FUNC float float_of(uint32_t key) {
  uint32_t bits = key >= 0x80000000U ? key - 0x80000000U : (0x80000000U - key) | 0x80000000U;
  return MI_BITS_AS(float, bits);
}

// Which entries of a row are kept: every key above `key`, and its ties up to position `last`.
template <typename Key>
struct Cut {
  Key key;
  uint32_t last;
};

// As `last`, it keeps every tie.
MI_CONSTANT uint32_t kAllTies = 0xffffffffU;

template <typename Key>
MI_FUNC bool keeps(Cut<Key> cut, Key key, uint32_t position) {
  return (key > cut.key) | ((key == cut.key) & (position <= cut.last));
}

template <typename Key>
MI_FUNC Cut<Key> stricter(Cut<Key> a, Cut<Key> b) {
  return a.key > b.key || (a.key == b.key && a.last < b.last) ? a : b;
}

template <typename Key>
MI_FUNC Cut<Key> looser(Cut<Key> a, Cut<Key> b) {
  return a.key > b.key || (a.key == b.key && a.last < b.last) ? b : a;
}

}  // namespace mi
