// Numbers whose exponent is kept apart. A product may leave the range of its type and come back,
// and a parallel fold also forms products that a running one never does.
#pragma once

#include "shared/operators.h"

namespace mi {

// mantissa * 2^exponent, where the mantissa is a real or complex float.
template <typename V>
struct Scaled {
  V mantissa;
  int exponent;
};

// Two of these still add up inside an int.
MI_CONSTANT int kLargestExponent = 1 << 29;

MI_FUNC int larger_of(int a, int b) { return a > b ? a : b; }
MI_FUNC int limited_to(int value, int limit) {
  return larger_of(value < limit ? value : limit, -limit);
}

// A format's exponent field. It is 0 in zeros and subnormals, and 2 * bias + 1 in infinities and
// NaN.
template <typename V>
struct Exponent;

template <>
struct Exponent<float> {
  static MI_FUNC int bias() { return 127; }
  static MI_FUNC int field(float value) { return int(MI_BITS_AS(uint32_t, value) >> 23 & 0xff); }
  static MI_FUNC float power_of_two(int exponent) {
    return MI_BITS_AS(float, (exponent + bias()) << 23);
  }
  // value * 2^exponent, in two steps, since one float cannot hold every power that matters.
  static MI_FUNC float shifted(float value, int exponent) {
    int all = limited_to(exponent, 2 * (bias() - 1));
    return value * power_of_two(all / 2) * power_of_two(all - all / 2);
  }
};

// The two parts share the larger exponent.
template <>
struct Exponent<Complex> {
  using Part = Exponent<float>;
  static MI_FUNC int bias() { return Part::bias(); }
  static MI_FUNC int field(Complex value) {
    return larger_of(Part::field(value.re), Part::field(value.im));
  }
  static MI_FUNC Complex shifted(Complex value, int exponent) {
    return {Part::shifted(value.re, exponent), Part::shifted(value.im, exponent)};
  }
};

// A zero gets the lowest exponent, so that a sum takes the other term's.
template <typename V>
MI_FUNC Scaled<V> scaled(V value, int exponent) {
  int field = Exponent<V>::field(value);
  int bias = Exponent<V>::bias();
  if (field == 0) return {value, -kLargestExponent};
  if (field == 2 * bias + 1) return {value, 0};
  return {Exponent<V>::shifted(value, bias - field),
          limited_to(exponent + field - bias, kLargestExponent)};
}

template <typename V>
MI_FUNC V unscaled(Scaled<V> value) {
  return Exponent<V>::shifted(value.mantissa, value.exponent);
}

template <typename V>
MI_FUNC Scaled<V> times(Scaled<V> a, Scaled<V> b) {
  return scaled<V>(a.mantissa * b.mantissa, a.exponent + b.exponent);
}

template <typename V>
MI_FUNC Scaled<V> plus(Scaled<V> a, Scaled<V> b) {
  int exponent = larger_of(a.exponent, b.exponent);
  return scaled<V>(Exponent<V>::shifted(a.mantissa, a.exponent - exponent) +
                       Exponent<V>::shifted(b.mantissa, b.exponent - exponent),
                   exponent);
}

}  // namespace mi
