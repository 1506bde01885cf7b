#include "cpu/kernels/keys.h"

#include <bit>

#include "cpu/kernels/counting_sort.h"
#include "cpu/kernels/token_mask.h"

namespace mi::cpu::MI_LEVEL {

namespace {

template <typename S>
MI_FUNC auto key_for(S value) {
  if constexpr (std::is_same_v<S, Complex>) {
    return complex_key(value.re, value.im);
  } else if constexpr (std::is_same_v<S, double>) {
    return float_key(MI_BITS_AS(uint64_t, value), uint64_t(0x7ff) << 52);
  } else {
    return key_of(convert<Accumulator<Max, S>>(value));
  }
}

template <typename S>
MI_FUNC void float_keys(const S* values, int64_t count, uint32_t flip, uint32_t* keys) {
  for_vectors<float>(count, [=](int64_t i, int64_t n) MI_INLINE {
    store<uint32_t>(keys + i, float_key(Words(load<float>(values + i, n)), kFloatInfinity) ^ flip,
                    n);
  });
}

// The extremes of some elements' bits. Whatever the elements' type, the largest of them is among
// these three. It has the lowest bits if they are floats that are all negative.
template <typename Bits>
struct Extremes {
  using V = Vector<Bits>;
  using Signed = Vector<std::make_signed_t<Bits>>;
  V highest, highest_signed, lowest;

  static MI_FUNC Extremes of(V bits) { return {bits, bits, bits}; }

  MI_FUNC void include(Extremes other) {
    highest = Max<V>::combine(highest, other.highest);
    highest_signed = V(Max<Signed>::combine(Signed(highest_signed), Signed(other.highest_signed)));
    lowest = Min<V>::combine(lowest, other.lowest);
  }
};

template <typename Bits, bool kIsMasked>
MI_FUNC Words maxima_of(Line block, const uint32_t* allowed) {
  const Bits* items = reinterpret_cast<const Bits*>(block.data);
  Type type = block.type;
  Vector<Bits> forbidden = minus_infinity_bits<Bits>(type);
  constexpr int kChains = tuning::kMaximaChains;
  auto vector_at = [=](int64_t i, int chain) MI_INLINE {
    i += chain * kLanes<Bits>;
    Vector<Bits> bits = load<Bits>(items + i);
    return Extremes<Bits>::of(kIsMasked ? where_allowed(allowed, i, bits, forbidden) : bits);
  };
  Extremes<Bits> chains[kChains];
  for (int c = 0; c < kChains; ++c) chains[c] = vector_at(0, c);
  for (int64_t i = kChains * kLanes<Bits>; i < kBlock; i += kChains * kLanes<Bits>) {
    for (int c = 0; c < kChains; ++c) chains[c].include(vector_at(i, c));
  }
  for (int c = 1; c < kChains; ++c) chains[0].include(chains[c]);
  uint32_t keys[sizeof(Extremes<Bits>) / sizeof(Bits)];
  read_keys<uint32_t>({reinterpret_cast<char*>(&chains[0]), type, 1}, std::size(keys), /*flip=*/0,
                      keys);
  Words maxima = {};
  for (size_t i = 0; i < std::size(keys); i += kFloatLanes)
    maxima = Max<Words>::combine(maxima, load<uint32_t>(keys + i));
  return maxima;
}

}  // namespace

Words block_maxima(Line block, const uint32_t* allowed) {
  bool is_narrow = width_of(block.type) == 2;
  if (allowed) {
    return is_narrow ? maxima_of<uint16_t, true>(block, allowed)
                     : maxima_of<uint32_t, true>(block, allowed);
  }
  return is_narrow ? maxima_of<uint16_t, false>(block, allowed)
                   : maxima_of<uint32_t, false>(block, allowed);
}

void read_allowed_keys(Line logits, int64_t count, const uint32_t* allowed, uint32_t* keys) {
  with_logits(logits, count, [=](const auto* values) MI_INLINE {
    for_vectors<float>(count, [=](int64_t i, int64_t n) MI_INLINE {
      Floats x = where_allowed(allowed, i, load<float>(values + i, n), splat(-infinity()));
      store<uint32_t>(keys + i, float_key(Words(x), kFloatInfinity), n);
    });
  });
}

template <typename Key>
void read_keys(Line line, int64_t count, Key flip, Key* keys) {
  with_stored_type(line.type, [=]<typename S>(S) MI_INLINE {
    if constexpr (std::is_same_v<decltype(key_for(S())), Key>) {
      using Staged = std::conditional_t<sizeof(S) < 4, Accumulator<Max, S>, S>;
      Buffer<Staged> buffer;
      for (int64_t first = 0; first < count; first += kBlock) {
        int64_t size = std::min(kBlock, count - first);
        if constexpr (std::is_same_v<Staged, float>) {
          if (line.step == 1) {
            float_keys(reinterpret_cast<const S*>(line.data) + first, size, flip, keys + first);
          } else {
            float_keys(read<float>(line.from(first), size, buffer), size, flip, keys + first);
          }
        } else {
          const Staged* values = read<Staged>(line.from(first), size, buffer);
          for (int64_t i = 0; i < size; ++i) keys[first + i] = key_for(values[i]) ^ flip;
        }
      }
    }
  });
}

template <typename Key>
KeyRange<Key> range_of(const Key* keys, int64_t count) {
  Key lowest = ~Key(0), highest = 0, varying = 0, first = count > 0 ? keys[0] : 0;
  for (int64_t i = 0; i < count; ++i) {
    Key key = keys[i];
    lowest = key < lowest ? key : lowest;
    highest = key > highest ? key : highest;
    varying |= key ^ first;
  }
  return {.lowest = lowest, .highest = highest, .varying = varying};
}

template <typename Key>
void sort_by_key(KeyList<Key>& items, KeyList<Key>& spare, int64_t count, KeyRange<Key> range,
                 bool threaded) {
  if (range.varying == 0) return;
  // A radix sort on just the bits that differ, least significant digit first.
  int low_bit = std::countr_zero(range.varying);
  int high_bit = std::bit_width(Key(range.highest - range.lowest));
  int max_digit_bits = std::clamp<int>(std::bit_width(uint64_t(count)) - 1, tuning::kMinRadixBits,
                                       tuning::kMaxRadixBits);
  int passes = int(ceil_div(high_bit - low_bit, max_digit_bits));
  int digit_bits = int(ceil_div(high_bit - low_bit, passes));
  CountingSort pass(count, int64_t(1) << digit_bits, threaded);
  spare.reserve(count);
  for (int shift = low_bit; shift < high_bit; shift += digit_bits) {
    const Key* keys = items.keys;
    Key mask = (Key(1) << digit_bits) - 1;
    auto digit_of = [=](int64_t i) { return (keys[i] - range.lowest) >> shift & mask; };
    auto move = [=, positions = &items.positions[0], to_keys = &spare.keys[0],
                 to_positions = &spare.positions[0]](int64_t i, uint32_t rank) {
      to_keys[rank] = keys[i];
      to_positions[rank] = positions[i];
    };
    pass.run(digit_of, move);
    std::swap(items, spare);
  }
}

template void read_keys(Line, int64_t, uint32_t, uint32_t*);
template void read_keys(Line, int64_t, uint64_t, uint64_t*);
template KeyRange<uint32_t> range_of(const uint32_t*, int64_t);
template KeyRange<uint64_t> range_of(const uint64_t*, int64_t);
template void sort_by_key(KeyList<uint32_t>&, KeyList<uint32_t>&, int64_t, KeyRange<uint32_t>,
                          bool);
template void sort_by_key(KeyList<uint64_t>&, KeyList<uint64_t>&, int64_t, KeyRange<uint64_t>,
                          bool);

}  // namespace mi::cpu::MI_LEVEL
