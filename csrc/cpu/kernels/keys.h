// Reading elements as sort keys, and sorting by them.
#pragma once

#include <bit>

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

// The inverse of read_keys, into contiguous elements of up to 4 bytes.
void write_values(const uint32_t* keys, int64_t count, uint32_t flip, Line out);

// Whether write_values would give back the line's own bits. The keys of -0 and NaN do not.
bool keys_are_lossless(Line line, int64_t count);

template <typename Bits>
MI_FUNC void take_bits(const Bits* from, int64_t step, const uint32_t* positions, int64_t count,
                       Bits* to) {
#pragma GCC unroll 8
  for (int64_t i = 0; i < count; ++i) to[i] = from[positions[i] * step];
}

// Sets each of the contiguous elements of `out` to the one of `line` at its position.
void take_values(Line line, const uint32_t* positions, int64_t count, Line out);

// Divides kBlock contiguous elements, of 2 or 4 bytes each, into one group for each lane, and gives
// the largest key of each group. Only a few of the elements are converted to keys. Unless `allowed`
// is null, they are logits, and those whose bit in it is clear count as -inf. It prefetches
// the memory that lies `bytes_ahead` of what it reads.
Words block_maxima(Line block, const uint32_t* allowed, int64_t bytes_ahead);

// read_keys for up to kBlock logits, under the same rule.
void read_allowed_keys(Line logits, int64_t count, const uint32_t* allowed, uint32_t* keys);

using tuning::kMaxRankedKeys;

// ranks[i] is the number of keys that beat keys[i], ties going to the earlier. `ranks` needs room
// for a whole last vector.
template <typename Key>
MI_FUNC void rank_keys(const Key* keys, int64_t count, Key* ranks) {
  using V = Vector<Key>;
  for (int64_t first = 0; first < count; first += kLanes<Key>) {
    V mine = load<Key>(keys + first, count - first), place = lane_numbers<Key>() + Key(first);
    V rank = {};
    for (int64_t j = 0; j < count; ++j) {
      V other = splat(keys[j]);
      V if_later = other > mine ? rank + 1 : rank, if_earlier = other >= mine ? rank + 1 : rank;
      rank = Key(j) < place ? if_earlier : if_later;
    }
    store<Key>(ranks + first, rank);
  }
}

// The n-th largest of `count` keys, which may be reordered.
template <typename Key>
MI_FUNC Key nth_largest(Key* keys, int64_t count, int64_t n) {
  if (count > kMaxRankedKeys) {
    std::nth_element(keys, keys + n - 1, keys + count, std::greater<>());
    return keys[n - 1];
  }
  Buffer<Key, kMaxRankedKeys> ranks;
  rank_keys<Key>(keys, count, ranks);
  Key found = 0;
  for (int64_t i = 0; i < count; ++i) found |= ranks.items[i] == Key(n - 1) ? keys[i] : 0;
  return found;
}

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

  // Bits [low_bit, high_bit) of key - lowest decide the order.
  int low_bit() const { return varying == 0 ? 0 : std::countr_zero(varying); }
  int high_bit() const { return std::bit_width(Key(highest - lowest)); }

  void include(KeyRange other) {
    varying |= other.varying | (lowest ^ other.lowest);
    lowest = std::min(lowest, other.lowest);
    highest = std::max(highest, other.highest);
  }
};

template <typename Key>
KeyRange<Key> range_of(const Key* keys, int64_t count);

// The most bits that one pass of a radix sort takes.
inline int max_digit_bits(int64_t count) {
  return std::clamp<int>(std::bit_width(uint64_t(count)) - 1, tuning::kMinRadixBits,
                         tuning::kMaxRadixBits);
}

// A stable ascending sort of the first `count` items. `spare` is working memory.
template <typename Key>
void sort_by_key(KeyList<Key>& items, KeyList<Key>& spare, int64_t count, KeyRange<Key> range,
                 bool threaded);

// The same for keys alone.
void sort_keys(Scratch<uint32_t>& keys, Scratch<uint32_t>& spare, int64_t count,
               KeyRange<uint32_t> range, bool threaded);

// A stable sort of items that are nearly in order. If they prove not to be, it returns false and
// leaves the rest to another stable sort.
template <typename Key>
bool settle_by_insertion(KeyList<Key>& items, int64_t count);

}  // namespace mi::cpu::MI_LEVEL
