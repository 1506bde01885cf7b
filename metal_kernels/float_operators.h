// The forms that sums and products of floats take on a GPU, where they are always regrouped.
#pragma once

#include "grid.h"
#include "shared/scaled.h"

namespace mi {

// A partial sum must not overflow where no running sum does. The sum of a stretch of neighbours is
// the difference of two running sums, so it may be twice as large, and a partial sum may join
// several stretches. So values are divided by this before they are added, and results multiplied.
MI_CONSTANT int kHeadroom = 32;

template <typename V>
struct SumWithHeadroom {
  using Value = V;
  using State = V;
  static inline V neutral() { return Number<V>::of(0); }
  static inline V lift(V x, V) { return Number<V>::scale(x, 1.0f / kHeadroom); }
  static inline V lower(V state) { return Number<V>::scale(state, float(kHeadroom)); }
  static inline V combine(V a, V b) { return a + b; }
};

template <typename V>
struct Running<SumWithHeadroom<V>> {
  using Carry = Compensated<V, V>;
  static inline Carry push(Carry carry, V next) { return Running<Sum<V>>::push(carry, next); }
};

// Products keep their exponent apart. See shared/scaled.h.
template <typename V>
struct ScaledProd {
  using Value = V;
  using State = Scaled<V>;
  static inline V neutral() { return Number<V>::of(1); }
  static inline State lift(V x, V) { return scaled<V>(x, 0); }
  static inline V lower(State state) { return unscaled(state); }
  static inline State combine(State a, State b) { return times(a, b); }
};

// The map h -> coefficient * h + term.
template <typename V>
struct ScaledMap {
  Scaled<V> coefficient;
  Scaled<V> term;
};

template <typename V>
inline bool is_zero(Scaled<V> value) {
  return value.exponent == -kLargestExponent;
}

template <typename V>
struct ScaledAffine {
  using Value = V;
  using State = ScaledMap<V>;
  static inline V neutral() { return Number<V>::of(0); }
  static inline State lift(V x, V coefficient) {
    return {scaled<V>(coefficient, 0), scaled<V>(x, 0)};
  }
  static inline V lower(State state) { return unscaled(state.term); }
  // Unless a map is constant, a term of 0 is not the value that the next coefficient meets, so an
  // infinite one must not make NaN of it.
  static inline State combine(State a, State b) {
    Scaled<V> carried = a.term;
    if (!is_zero(a.term) || is_zero(a.coefficient)) carried = times(b.coefficient, a.term);
    return {times(a.coefficient, b.coefficient), plus(carried, b.term)};
  }
};

template <typename V, typename ForIntegers, typename ForFloats>
using ByKind = conditional_t<is_same_v<V, uint> || is_same_v<V, ulong>, ForIntegers, ForFloats>;

// The operator that kernels use in place of one from the shared table.
template <typename Op>
struct OnGpu {
  using Operator = Op;
};
template <typename V>
struct OnGpu<Sum<V>> {
  using Operator = ByKind<V, Sum<V>, SumWithHeadroom<V>>;
};
template <typename V>
struct OnGpu<Prod<V>> {
  using Operator = ByKind<V, Prod<V>, ScaledProd<V>>;
};
template <typename V>
struct OnGpu<Affine<V>> {
  using Operator = ScaledAffine<V>;
};

}  // namespace mi
