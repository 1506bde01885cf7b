#include "cpu/kernels/keys.h"

#include <bit>

namespace mi::cpu::MI_LEVEL {

namespace {

template <typename S>
MI_FUNC auto key_for(S value) {
  if constexpr (std::is_same_v<S, Complex>) {
    return complex_key(value.re, value.im);
  } else if constexpr (std::is_same_v<S, double>) {
    return float_key<uint64_t>(MI_BITS_AS(uint64_t, value), 0x7ff0000000000000);
  } else {
    return key_of(convert<Accumulator<Max, S>>(value));
  }
}

}  // namespace

template <typename Key>
void read_keys(Line line, int64_t count, Key flip, Key* keys) {
  with_stored_type(line.type, [=]<typename S>(S) {
    if constexpr (std::is_same_v<decltype(key_for(S())), Key>) {
      using Staged = std::conditional_t<kIsHalf<S> || sizeof(S) < 4, Accumulator<Max, S>, S>;
      Buffer<Staged> buffer;
      for (int64_t first = 0; first < count; first += kBlock) {
        int64_t size = std::min(kBlock, count - first);
        const Staged* values = read<Staged>(line.from(first), size, buffer);
        for (int64_t i = 0; i < size; ++i) keys[first + i] = key_for(values[i]) ^ flip;
      }
    }
  });
}

template <typename Key>
void sort_tagged(Tagged<Key>& items, Tagged<Key>& spare, int64_t count, bool threaded) {
  if (count < 2) return;
  Key lowest = items.keys[0], highest = lowest, varying = 0;
  const Key* unsorted = items.keys;
  for (int64_t i = 0; i < count; ++i) {
    lowest = std::min(lowest, unsorted[i]);
    highest = std::max(highest, unsorted[i]);
    varying |= unsorted[i] ^ unsorted[0];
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
      parallel_for(parts, bytes, [=, starts = starts.data()](int64_t part) {
        uint32_t* counts = starts + part * bins;
        for (int64_t i = count * part / parts, end = count * (part + 1) / parts; i < end; ++i) {
          body(i, counts[(keys[i] - lowest) >> shift & (bins - 1)]);
        }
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
