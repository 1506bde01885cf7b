#include "cpu/kernels/keys.h"

#include <bit>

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

// Calls body(i, counter) with the counter of each key's digit.
template <typename Key, typename F>
void sort_part(const Key* keys, int64_t begin, int64_t end, Key lowest, int shift, Key mask,
               uint32_t* counters, F shared) {
  F body = shared;  // a local copy stays in registers
#pragma GCC unroll 4
  for (int64_t i = begin; i < end; ++i) body(i, counters[(keys[i] - lowest) >> shift & mask]);
}

}  // namespace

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
void sort_tagged(Tagged<Key>& items, Tagged<Key>& spare, int64_t count, bool threaded) {
  if (count < 2) return;
  const Key* unsorted = items.keys;
  Key lowest = ~Key(0), highest = 0, varying = 0, some = unsorted[0];
  for (int64_t i = 0; i < count; ++i) {
    Key key = unsorted[i];
    lowest = key < lowest ? key : lowest;
    highest = key > highest ? key : highest;
    varying |= key ^ some;
  }
  if (varying == 0) return;

  // A radix sort on just the bits that differ, with no more bins than there are items.
  int low_bit = std::countr_zero(varying), high_bit = std::bit_width(Key(highest - lowest));
  int passes = int(
      ceil_div(high_bit - low_bit, std::clamp<int>(std::bit_width(uint64_t(count)) - 1, 4, 12)));
  int digit_bits = int(ceil_div(high_bit - low_bit, passes));
  int64_t bins = int64_t(1) << digit_bits, bytes = threaded ? 16 * count : 0;
  int64_t parts = threads_for(bytes);
  spare.reserve(count);
  std::vector<uint32_t> starts(parts * bins);
  for (int shift = low_bit; shift < high_bit; shift += digit_bits) {
    const Key* keys = items.keys;
    const uint32_t* positions = items.positions;
    auto for_parts = [&](auto body) {
      parallel_for(parts, bytes, [&](int64_t part) {
        sort_part(keys, count * part / parts, count * (part + 1) / parts, lowest, shift,
                  Key(bins - 1), starts.data() + part * bins, body);
      });
    };
    std::fill(starts.begin(), starts.end(), 0);
    for_parts([](int64_t, uint32_t& counter) { ++counter; });
    uint32_t total = 0;
    for (int64_t bin = 0; bin < bins; ++bin) {
      for (int64_t part = 0; part < parts; ++part) {
        uint32_t size = std::exchange(starts[part * bins + bin], total);
        total += size;
      }
    }
    for_parts([=, to_keys = &spare.keys[0], to_positions = &spare.positions[0]](int64_t i,
                                                                                uint32_t& next) {
      uint32_t place = next++;
      to_keys[place] = keys[i];
      to_positions[place] = positions[i];
    });
    std::swap(items, spare);
  }
}

template void read_keys(Line, int64_t, uint32_t, uint32_t*);
template void read_keys(Line, int64_t, uint64_t, uint64_t*);
template void sort_tagged(Tagged<uint32_t>&, Tagged<uint32_t>&, int64_t, bool);
template void sort_tagged(Tagged<uint64_t>&, Tagged<uint64_t>&, int64_t, bool);

}  // namespace mi::cpu::MI_LEVEL
