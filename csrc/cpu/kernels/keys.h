// Reading elements as sort keys, and sorting by them.
#pragma once

#include "cpu/kernels/kernels.h"
#include "shared/keys.h"

namespace mi::cpu::MI_LEVEL {

// Key is uint64_t for elements of 8 bytes and uint32_t for the rest.
template <typename F>
MI_FUNC auto with_key_type(Type type, F f) {
  return width_of(type) == 8 ? f(uint64_t()) : f(uint32_t());
}

// Each key is XORed with `flip`, so all ones reverses the order.
template <typename Key>
void read_keys(Line line, int64_t count, Key flip, Key* keys);

// Divides kBlock contiguous elements, of 2 or 4 bytes each, into one group for each lane, and gives
// the largest key of each group. Only a few of the elements are converted to keys. Unless `allowed`
// is null, they are logits, and those whose bit in it is clear count as -inf.
Words block_maxima(Line block, const uint32_t* allowed);

// read_keys for up to kBlock logits, under the same rule.
void read_allowed_keys(Line logits, int64_t count, const uint32_t* allowed, uint32_t* keys);

// Keys, each with the position it came from.
template <typename Key>
struct KeyList {
  Scratch<Key> keys;
  Scratch<uint32_t> positions;

  void reserve(int64_t count) {
    keys.reserve(count);
    positions.reserve(count);
  }
};

template <typename Key>
struct KeyRange {
  Key lowest, highest;
  Key varying;  // the bits in which some keys differ
};

template <typename Key>
KeyRange<Key> range_of(const Key* keys, int64_t count);

// A stable ascending sort of the first `count` items. `spare` is working memory.
template <typename Key>
void sort_by_key(KeyList<Key>& items, KeyList<Key>& spare, int64_t count, KeyRange<Key> range,
                 bool threaded);

}  // namespace mi::cpu::MI_LEVEL
