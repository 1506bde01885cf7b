// Numbers whose exponent is kept apart, which serve where the CPU kernels use double. A product may
// leave the range of a float and come back, and a parallel fold also forms products that a running
// one never does.
#pragma once

#include "grid.h"
#include "shared/operators.h"

namespace mi {

// mantissa * 2^exponent, where the mantissa is a float or a Complex.
template <typename V>
struct Scaled {
  V mantissa;
  int exponent;
};

// Two of these still add up inside an int.
MI_CONSTANT int kLargestExponent = 1 << 29;
MI_CONSTANT int kExponentBias = 127;
MI_CONSTANT int kNonFiniteField = 0xff;

inline int exponent_field(float value) { return int(as_type<uint>(value) >> 23 & 0xff); }
inline int exponent_field(Complex value) {
  return max(exponent_field(value.re), exponent_field(value.im));
}

// In two steps, since one float cannot hold every power that matters.
inline float times_power_of_two(float value, int exponent) {
  int all = clamp(exponent, -252, 252);
  int some = all / 2;
  return value * as_type<float>((some + kExponentBias) << 23) *
         as_type<float>((all - some + kExponentBias) << 23);
}
inline Complex times_power_of_two(Complex value, int exponent) {
  return {times_power_of_two(value.re, exponent), times_power_of_two(value.im, exponent)};
}

// A zero gets the lowest exponent, so that a sum takes the other term's.
template <typename V>
inline Scaled<V> scaled(V value, int exponent) {
  int field = exponent_field(value);
  if (field == 0) return {value, -kLargestExponent};
  if (field == kNonFiniteField) return {value, 0};
  return {times_power_of_two(value, kExponentBias - field),
          clamp(exponent + field - kExponentBias, -kLargestExponent, int(kLargestExponent))};
}

template <typename V>
inline V unscaled(Scaled<V> value) {
  return times_power_of_two(value.mantissa, value.exponent);
}

template <typename V>
inline Scaled<V> times(Scaled<V> a, Scaled<V> b) {
  return scaled<V>(a.mantissa * b.mantissa, a.exponent + b.exponent);
}

template <typename V>
inline Scaled<V> plus(Scaled<V> a, Scaled<V> b) {
  int exponent = max(a.exponent, b.exponent);
  return scaled<V>(times_power_of_two(a.mantissa, a.exponent - exponent) +
                       times_power_of_two(b.mantissa, b.exponent - exponent),
                   exponent);
}

}  // namespace mi
