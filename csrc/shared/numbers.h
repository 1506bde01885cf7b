// The accumulator types, with the constants and functions that the operators need of them.
#pragma once

#include "shared/portable.h"

namespace mi {

struct Complex {
  float re;
  float im;
};

MI_FUNC Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
MI_FUNC Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
MI_FUNC Complex operator*(Complex a, Complex b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}
MI_FUNC bool operator==(Complex a, Complex b) { return a.re == b.re && a.im == b.im; }
MI_FUNC bool operator!=(Complex a, Complex b) { return !(a == b); }
// Lexicographic, as in MLX, and false where either holds a NaN.
MI_FUNC bool operator>(Complex a, Complex b) {
  return a == a && b == b && (a.re > b.re || (a.re == b.re && a.im > b.im));
}

MI_FUNC float infinity() { return MI_BITS_AS(float, 0x7f800000U); }

// The ends of a type's range. Unless it is one of the integers below, they are infinite.
template <typename T>
struct Extremes {
  static MI_FUNC T highest() { return T(infinity()); }
  static MI_FUNC T lowest() { return T(-infinity()); }
};

template <>
struct Extremes<int32_t> {
  static MI_FUNC int32_t highest() { return 0x7fffffff; }
  static MI_FUNC int32_t lowest() { return ~highest(); }
};

template <>
struct Extremes<uint32_t> {
  static MI_FUNC uint32_t highest() { return ~0U; }
  static MI_FUNC uint32_t lowest() { return 0; }
};

template <>
struct Extremes<int64_t> {
  static MI_FUNC int64_t highest() { return 0x7fffffffffffffff; }
  static MI_FUNC int64_t lowest() { return ~highest(); }
};

template <>
struct Extremes<uint64_t> {
  static MI_FUNC uint64_t highest() { return ~0UL; }
  static MI_FUNC uint64_t lowest() { return 0; }
};

template <typename T>
struct Number {
  static MI_FUNC T of(int value) { return T(value); }
  static MI_FUNC T highest() { return Extremes<T>::highest(); }
  static MI_FUNC T lowest() { return Extremes<T>::lowest(); }
  static MI_FUNC T log_zero() { return lowest(); }
  static MI_FUNC T divide(T value, int64_t count) { return value / T(count); }
  static MI_FUNC T scale(T value, float factor) { return value * T(factor); }
};

template <>
struct Number<Complex> {
  static MI_FUNC Complex of(int value) { return {float(value), 0.0f}; }
  static MI_FUNC Complex highest() { return {infinity(), infinity()}; }
  static MI_FUNC Complex lowest() { return {-infinity(), -infinity()}; }
  static MI_FUNC Complex log_zero() { return {-infinity(), 0.0f}; }
  static MI_FUNC Complex divide(Complex value, int64_t count) {
    return {value.re / float(count), value.im / float(count)};
  }
  static MI_FUNC Complex scale(Complex value, float factor) {
    return {value.re * factor, value.im * factor};
  }
};

// The CPU kernels specialise this for their vectors.
template <typename T>
struct Math {
  static MI_FUNC T real(T x) { return x; }
  // exp(low - high), where equal infinities give 1.
  static MI_FUNC T ratio(T low, T high) { return low == high ? T(1) : math::exp(low - high); }
  static MI_FUNC T log1p(T x) {
    T rounded = T(1) + x;
    return math::log(rounded) + (x - (rounded - T(1))) / rounded;
  }
};

template <>
struct Math<Complex> {
  static MI_FUNC float real(Complex x) { return x.re; }
  static MI_FUNC Complex ratio(Complex low, Complex high) {
    float size = Math<float>::ratio(low.re, high.re);
    return {size * math::cos(low.im - high.im), size * math::sin(low.im - high.im)};
  }
  static MI_FUNC Complex log1p(Complex x) {
    float re = 1.0f + x.re;
    return {0.5f * math::log(re * re + x.im * x.im), math::atan2(x.im, re)};
  }
};

}  // namespace mi
