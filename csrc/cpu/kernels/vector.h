// Vectors of accumulators, and how each element type is loaded into one and stored from one.
//
// Throughout the kernels, T is the type that is computed in, S the type that is stored in memory, V
// a vector of T, and Bits an unsigned type that only moves data.
#pragma once

#include <algorithm>
#include <limits>
#include <type_traits>
#include <utility>

#include "cpu/kernels/intrinsics.h"
#include "shared/operators.h"

namespace mi {

// Complex products are taken in this, as real ones are in double.
struct WideComplex {
  double re, im;
  WideComplex() = default;
  WideComplex(double re, double im) : re(re), im(im) {}
  WideComplex(Complex value) : re(value.re), im(value.im) {}
  explicit operator Complex() const { return {float(re), float(im)}; }
};
MI_FUNC WideComplex operator+(WideComplex a, WideComplex b) { return {a.re + b.re, a.im + b.im}; }
MI_FUNC WideComplex operator*(WideComplex a, WideComplex b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}
template <>
struct Number<WideComplex> {
  static MI_FUNC WideComplex of(int value) { return {double(value), 0}; }
};

}  // namespace mi

#if defined(__x86_64__)
namespace mi {
template <>
MI_FUNC cpu::MI_LEVEL::Floats Max<cpu::MI_LEVEL::Floats>::combine(cpu::MI_LEVEL::Floats a,
                                                                  cpu::MI_LEVEL::Floats b) {
  return cpu::MI_LEVEL::max_or_min</*kIsMax=*/true>(a, b);
}
template <>
MI_FUNC cpu::MI_LEVEL::Floats Min<cpu::MI_LEVEL::Floats>::combine(cpu::MI_LEVEL::Floats a,
                                                                  cpu::MI_LEVEL::Floats b) {
  return cpu::MI_LEVEL::max_or_min</*kIsMax=*/false>(a, b);
}
}  // namespace mi
#endif

namespace mi::cpu::MI_LEVEL {

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

template <typename T>
inline constexpr bool kIsHalf = std::is_same_v<T, Half> || std::is_same_v<T, BFloat>;

template <typename T>
inline constexpr bool kIsComplex = std::is_same_v<T, Complex> || std::is_same_v<T, WideComplex>;

// Complex numbers go through the same kernels as vectors of one lane.
template <typename T>
inline constexpr int kLanes = kIsComplex<T> ? 1 : kVectorBytes / sizeof(T);

template <typename T, bool = kIsComplex<T>>
struct VectorOf : PackOf<T, kLanes<T>> {};
template <typename T>
struct VectorOf<T, true> : std::type_identity<T> {};
template <typename T>
using Vector = typename VectorOf<T>::type;

// A vector with `value` in every lane. Subtracting zero, unlike adding it, keeps the sign of -0.
template <typename T>
MI_FUNC auto splat(T value) {
  if constexpr (kLanes<T> == 1) {
    return value;
  } else {
    return value - Vector<T>{};
  }
}
template <typename A, typename B>
MI_FUNC auto splat(Pair<A, B> pair) {
  return Pair<decltype(splat(pair.first)), decltype(splat(pair.second))>{splat(pair.first),
                                                                         splat(pair.second)};
}

template <typename V>
MI_FUNC auto lane(V vector, int index) {
  if constexpr (kIsComplex<V>) {
    return vector;
  } else {
    return vector[index];
  }
}
template <typename V>
MI_FUNC auto lane(Pair<V, V> pair, int index) {
  using T = decltype(lane(pair.first, 0));
  return Pair<T, T>{lane(pair.first, index), lane(pair.second, index)};
}

// Lane i of the result is lane kSource[i] of `low` followed by `high`.
template <int... kSource, typename V>
MI_FUNC V rearrange(V low, V high) {
#ifdef __clang__
  return __builtin_shufflevector(low, high, kSource...);
#else
  return __builtin_shuffle(low, high, decltype(low < high){kSource...});
#endif
}

// Lane i of the result is lane kFirst + kStep * i of `low` followed by `high`.
template <int kFirst, int kStep, typename V>
MI_FUNC V shuffle(V low, V high) {
  if constexpr (kIsComplex<V>) {
    return kFirst == 0 ? low : high;
  } else {
    return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
      return rearrange<(kFirst + kStep * kIndex)...>(low, high);
    }(std::make_integer_sequence<int, sizeof(V) / sizeof(low[0])>());
  }
}
template <int kFirst, int kStep, typename V>
MI_FUNC Pair<V, V> shuffle(Pair<V, V> low, Pair<V, V> high) {
  return {shuffle<kFirst, kStep>(low.first, high.first),
          shuffle<kFirst, kStep>(low.second, high.second)};
}

// The lanes in the upper half of each group of 2 * kHalf get the last lane of its lower half. The
// others get their lane of `padding`.
template <int kHalf, typename V>
MI_FUNC V last_of_lower_half(V padding, V values) {
  constexpr int kCount = sizeof(V) / sizeof(values[0]);
  return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return rearrange<(kIndex & kHalf ? kCount + (kIndex & -kHalf) - 1 : kIndex)...>(padding,
                                                                                    values);
  }(std::make_integer_sequence<int, kCount>());
}
template <int kHalf, typename V>
MI_FUNC Pair<V, V> last_of_lower_half(Pair<V, V> padding, Pair<V, V> values) {
  return {last_of_lower_half<kHalf>(padding.first, values.first),
          last_of_lower_half<kHalf>(padding.second, values.second)};
}

// Folds the lanes of a commutative operator's State into one.
template <template <typename> class Op, typename T, int kDistance = kLanes<T> / 2>
MI_FUNC typename Op<T>::State fold_lanes(typename Op<Vector<T>>::State state) {
  if constexpr (kDistance == 0) {
    return lane(state, 0);
  } else {
    return fold_lanes<Op, T, kDistance / 2>(
        Op<Vector<T>>::combine(state, shuffle<kDistance, 1>(state, state)));
  }
}

template <typename T>
MI_FUNC Vector<T> lane_numbers() {
  Vector<T> numbers;
  for (int i = 0; i < kLanes<T>; ++i) numbers[i] = T(i);
  return numbers;
}

// The bits that a vector of T has in memory, where its elements are stored as S.
template <typename T, typename S>
using Stored = Pack<std::conditional_t<std::is_class_v<S>, uint16_t, S>, kLanes<T>>;

template <typename T, typename S>
MI_FUNC Vector<T> widen(Stored<T, S> stored) {
  if constexpr (std::is_same_v<S, Half>) {
    return floats_from_halves(stored);
  } else if constexpr (std::is_same_v<S, BFloat>) {
    return Floats(widen_shorts(stored) << 16);
  } else if constexpr (std::is_same_v<S, float> && std::is_same_v<T, double>) {
    return widen_floats(stored);
  } else {
    return __builtin_convertvector(stored, Vector<T>);
  }
}

template <typename T, typename S>
MI_FUNC Stored<T, S> narrow(Vector<T> vector) {
  if constexpr (std::is_same_v<S, Half>) {
    return halves_from_floats(vector);
  } else if constexpr (std::is_same_v<S, BFloat>) {
    Words bits = Words(vector);
    // Rounds to nearest with ties to even. A NaN gets its quiet bit, so that it stays a NaN.
    Words rounded = vector != vector ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
    return __builtin_convertvector(rounded >> 16, Shorts);
  } else {
    return __builtin_convertvector(vector, Stored<T, S>);
  }
}

template <typename T, typename S>
MI_FUNC Vector<T> load(const S* from) {
  if constexpr (kLanes<T> == 1) {
    return *from;
  } else {
    Stored<T, S> stored;
    std::memcpy(&stored, from, sizeof stored);
    return widen<T, S>(stored);
  }
}

// Reads no more than `count` elements. The other lanes are zero.
template <typename T, typename S>
MI_FUNC Vector<T> load(const S* from, int64_t count) {
  if constexpr (kLanes<T> > 1) {
    if (count < kLanes<T>) return widen<T, S>(load_bytes(from, count * sizeof(S), Stored<T, S>{}));
  }
  return load<T>(from);
}

// The same, with the other lanes from `padding`.
template <typename T, typename S>
MI_FUNC Vector<T> load(const S* from, int64_t count, Vector<T> padding) {
  if constexpr (kLanes<T> > 1) {
    if (count < kLanes<T>) return lane_numbers<T>() < T(count) ? load<T>(from, count) : padding;
  }
  return load<T>(from);
}

// Each lane from `x` if its flag is non-zero, or else from `y`. Reads no more than `count` flags.
template <typename Bits>
MI_FUNC Vector<Bits> select_lanes(const uint8_t* flags, int64_t count, Vector<Bits> x,
                                  Vector<Bits> y) {
  Pack<uint8_t, std::max(16, kLanes<Bits>)> bytes = {};
  if (count < kLanes<Bits>) {
    bytes = load_bytes(flags, count, bytes);
  } else if constexpr (kLanes<Bits> >= 16) {
    std::memcpy(&bytes, flags, sizeof bytes);
  } else {
    // Copying into part of a vector would go through memory.
    uint64_t word = 0;
    std::memcpy(&word, flags, kLanes<Bits>);
    bytes = decltype(bytes)(Pack<uint64_t, 2>{word, 0});
  }
  return widen_bytes<Bits>(bytes) != 0 ? x : y;
}

// Writes no more than `count` elements.
template <typename T, typename S>
MI_FUNC void store(S* to, Vector<T> vector, int64_t count = kLanes<T>) {
  if constexpr (kLanes<T> == 1) {
    *to = vector;
  } else {
    Stored<T, S> stored = narrow<T, S>(vector);
    if (count < kLanes<T>) return store_bytes(to, count * sizeof(S), stored);
    std::memcpy(to, &stored, sizeof stored);
  }
}

template <typename T, typename S>
MI_FUNC T convert(S value) {
  if constexpr (std::is_same_v<S, BFloat>) {
    return MI_BITS_AS(float, uint32_t(value.bits) << 16);
  } else if constexpr (std::is_same_v<S, Half>) {
    return floats_from_halves(Shorts{value.bits})[0];
  } else {
    return T(value);
  }
}

// Calls body(i, count) for each vector of [0, size). All but the last see a constant count.
template <typename T, typename F>
MI_FUNC void for_vectors(int64_t size, F body) {
  int64_t i = 0;
  for (; i + kLanes<T> <= size; i += kLanes<T>) body(i, kLanes<T>);
  if (kLanes<T> > 1 && i < size) body(i, size - i);
}

template <typename T>
MI_FUNC bool are_finite(const T* values, int64_t count) {
  // x - x is 0 if x is finite, and otherwise NaN.
  Vector<T> zeros = {};
  for_vectors<T>(count, [&](int64_t i, int64_t n) MI_INLINE {
    Vector<T> vector = load<T>(values + i, n);
    zeros = zeros + (vector - vector);
  });
  return !any_non_finite(zeros);
}

}  // namespace mi::cpu::MI_LEVEL
