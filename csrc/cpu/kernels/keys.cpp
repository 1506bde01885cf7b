#include "cpu/kernels/keys.h"

#include "cpu/kernels/counting_sort.h"
#include "cpu/kernels/prefetch.h"
#include "cpu/kernels/token_mask.h"

namespace mi::cpu::MI_LEVEL {

namespace {

constexpr uint32_t kSignBit = 0x80000000;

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
MI_FUNC Words maxima_of(Line block, const uint32_t* allowed, int64_t bytes_ahead) {
  const Bits* items = reinterpret_cast<const Bits*>(block.data);
  Type type = block.type;
  Vector<Bits> forbidden = minus_infinity_bits<Bits>(type);
  constexpr int kChains = tuning::kMaximaChains;
  auto vector_at = [=](int64_t i, int chain) MI_INLINE {
    i += chain * kLanes<Bits>;
    if (chain * kVectorBytes % kCacheLineBytes == 0) prefetch(items, i, bytes_ahead);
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

// A radix sort by the bits of key - lowest from `low_bit` up, least significant digit first. Each
// pass moves the items with run_pass(counting_sort, digit_of).
template <typename Key, typename Pass>
void for_digits(const Scratch<Key>& keys, int64_t count, KeyRange<Key> range, int low_bit,
                bool threaded, Pass run_pass) {
  int bits = range.high_bit() - low_bit;
  if (bits == 0) return;
  int digit_bits = int(ceil_div(bits, ceil_div(bits, max_digit_bits(count))));
  CountingSort pass(count, int64_t(1) << digit_bits, threaded);
  for (int shift = low_bit; shift < range.high_bit(); shift += digit_bits) {
    Key mask = (Key(1) << digit_bits) - 1;
    run_pass(pass, [shift, mask, lowest = range.lowest, from = &keys[0]](int64_t i) {
      return (from[i] - lowest) >> shift & mask;
    });
  }
}

}  // namespace

Words block_maxima(Line block, const uint32_t* allowed, int64_t bytes_ahead) {
  bool is_narrow = width_of(block.type) == 2;
  if (allowed) {
    return is_narrow ? maxima_of<uint16_t, true>(block, allowed, bytes_ahead)
                     : maxima_of<uint32_t, true>(block, allowed, bytes_ahead);
  }
  return is_narrow ? maxima_of<uint16_t, false>(block, allowed, bytes_ahead)
                   : maxima_of<uint32_t, false>(block, allowed, bytes_ahead);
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

void write_values(const uint32_t* keys, int64_t count, uint32_t flip, Line out) {
  auto write_blocks = [=](auto value_of) MI_INLINE {
    using T = decltype(value_of(0));
    Buffer<T> buffer;
    for (int64_t first = 0; first < count; first += kBlock) {
      int64_t size = std::min(kBlock, count - first);
      T* values = destination<T>(out.from(first), buffer);
      for (int64_t i = 0; i < size; ++i) values[i] = value_of(keys[first + i] ^ flip);
      write<T>(out.from(first), size, values);
    }
  };
  if (is_inexact(out.type)) return write_blocks([](uint32_t key) { return float_of(key); });
  // Narrow unsigned integers are read as int32 too.
  uint32_t sign = out.type == Type::u32 ? 0 : kSignBit;
  write_blocks([=](uint32_t key) { return int32_t(key ^ sign); });
}

bool keys_are_lossless(Line line, int64_t count) {
  if (!is_inexact(line.type)) return true;
  Buffer<float> buffer;
  uint32_t lossy = 0;
  for (int64_t first = 0; first < count; first += kBlock) {
    int64_t size = std::min(kBlock, count - first);
    const float* values = read<float>(line.from(first), size, buffer);
    for (int64_t i = 0; i < size; ++i) {
      uint32_t bits = MI_BITS_AS(uint32_t, values[i]);
      lossy |= uint32_t(bits == kSignBit) | uint32_t((bits & ~kSignBit) > kFloatInfinity);
    }
  }
  return lossy == 0;
}

void take_values(Line line, const uint32_t* positions, int64_t count, Line out) {
  with_width(width_of(line.type), [=]<typename Bits>(Bits) {
    take_bits(reinterpret_cast<const Bits*>(line.data), line.step, positions, count,
              reinterpret_cast<Bits*>(out.data));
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
  spare.reserve(count);
  auto sort_from = [&](int low_bit) {
    for_digits(items.keys, count, range, low_bit, threaded, [&](auto& pass, auto digit_of) {
      pass.run(digit_of,
               [keys = &items.keys[0], positions = &items.positions[0], to_keys = &spare.keys[0],
                to_positions = &spare.positions[0]](int64_t i, uint32_t rank) {
                 to_keys[rank] = keys[i];
                 to_positions[rank] = positions[i];
               });
      std::swap(items, spare);
    });
  };
  // The leading bits decide nearly all of the order. Insertion costs about as much as a pass.
  int digit_bits = max_digit_bits(count);
  int leading_bits = std::bit_width(uint64_t(count)) + tuning::kSpareLeadingBits;
  int first_leading = range.high_bit() - int(round_up(leading_bits, digit_bits));
  if (first_leading - range.low_bit() > digit_bits) {
    sort_from(first_leading);
    if (settle_by_insertion(items, count)) return;
  }
  sort_from(range.low_bit());
}

void sort_keys(Scratch<uint32_t>& keys, Scratch<uint32_t>& spare, int64_t count,
               KeyRange<uint32_t> range, bool threaded) {
  spare.reserve(count);
  for_digits(keys, count, range, range.low_bit(), threaded, [&](auto& pass, auto digit_of) {
    pass.run(digit_of,
             [from = &keys[0], to = &spare[0]](int64_t i, uint32_t rank) { to[rank] = from[i]; });
    std::swap(keys, spare);
  });
}

template <typename Key>
bool settle_by_insertion(KeyList<Key>& items, int64_t count) {
  Key* keys = items.keys;
  uint32_t* positions = items.positions;
  int64_t moves_left = tuning::kMaxInsertionMovesPerKey * count;
  for (int64_t i = 1; i < count; ++i) {
    Key key = keys[i];
    if (keys[i - 1] <= key) continue;
    if (moves_left < 0) return false;
    uint32_t position = positions[i];
    int64_t place = i;
    for (; place > 0 && keys[place - 1] > key; --place) {
      keys[place] = keys[place - 1];
      positions[place] = positions[place - 1];
    }
    keys[place] = key;
    positions[place] = position;
    moves_left -= i - place;
  }
  return true;
}

template bool settle_by_insertion(KeyList<uint32_t>&, int64_t);
template bool settle_by_insertion(KeyList<uint64_t>&, int64_t);
template void read_keys(Line, int64_t, uint32_t, uint32_t*);
template void read_keys(Line, int64_t, uint64_t, uint64_t*);
template KeyRange<uint32_t> range_of(const uint32_t*, int64_t);
template KeyRange<uint64_t> range_of(const uint64_t*, int64_t);
template void sort_by_key(KeyList<uint32_t>&, KeyList<uint32_t>&, int64_t, KeyRange<uint32_t>,
                          bool);
template void sort_by_key(KeyList<uint64_t>&, KeyList<uint64_t>&, int64_t, KeyRange<uint64_t>,
                          bool);

}  // namespace mi::cpu::MI_LEVEL
