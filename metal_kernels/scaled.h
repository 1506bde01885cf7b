// Products whose exponent is kept apart. A parallel scan multiplies stretches that a running
// product never forms, and one of those may overflow or underflow although every result is in
// range.
#pragma once

#include "grid.h"
#include "shared/operators.h"

namespace mi {

// first * 2^second
using Scaled = Pair<float, int>;

inline Scaled scaled(float value, int exponent) {
  uint bits = as_type<uint>(value);
  int field = int(bits >> 23 & 0xff);
  if (field == 0 || field == 0xff) return {value, 0};
  return {as_type<float>((bits & 0x807fffffU) | 0x3f800000U),
          clamp(exponent + field - 127, -(1 << 29), 1 << 29)};
}

inline Scaled times(Scaled a, Scaled b) { return scaled(a.first * b.first, a.second + b.second); }

inline float unscaled(Scaled value) {
  int exponent = clamp(value.second, -252, 252);
  int some = exponent / 2;
  return value.first * as_type<float>((some + 127) << 23) *
         as_type<float>((exponent - some + 127) << 23);
}

struct ScaledProd {
  using Value = float;
  using State = Scaled;
  static inline float neutral() { return 1.0f; }
  static inline State lift(float x, float) { return scaled(x, 0); }
  static inline float lower(State state) { return unscaled(state); }
  static inline State combine(State a, State b) { return times(a, b); }
};

struct ScaledAffine {
  using Value = float;
  using State = Pair<Scaled, float>;
  static inline float neutral() { return 0.0f; }
  static inline State lift(float x, float coefficient) { return {scaled(coefficient, 0), x}; }
  static inline float lower(State state) { return state.second; }
  static inline State combine(State a, State b) {
    return {times(a.first, b.first), unscaled(times(b.first, scaled(a.second, 0))) + b.second};
  }
};

}  // namespace mi
