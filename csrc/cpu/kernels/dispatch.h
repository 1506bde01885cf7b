// From a run-time type or operator to a template argument.
#pragma once

#include "cpu/kernels/vector.h"
#include "shared/types.h"

namespace mi::cpu::MI_LEVEL {

// Calls f(S()) with the C++ type in which elements of `type` are stored.
template <typename F>
MI_FUNC auto with_stored_type(Type type, F f) {
  switch (type) {
    case Type::bool_:
    case Type::u8:
      return f(uint8_t());
    case Type::u16:
      return f(uint16_t());
    case Type::u32:
      return f(uint32_t());
    case Type::u64:
      return f(uint64_t());
    case Type::i8:
      return f(int8_t());
    case Type::i16:
      return f(int16_t());
    case Type::i32:
      return f(int32_t());
    case Type::i64:
      return f(int64_t());
    case Type::f16:
      return f(Half());
    case Type::f32:
      return f(float());
    case Type::f64:
      return f(double());
    case Type::bf16:
      return f(BFloat());
    default:
      return f(Complex());
  }
}

// Calls f(Bits()) with the unsigned type of `width` bytes: moving data needs nothing more.
template <typename F>
MI_FUNC auto with_width(int width, F f) {
  switch (width) {
    case 1:
      return f(uint8_t());
    case 2:
      return f(uint16_t());
    case 4:
      return f(uint32_t());
    default:
      return f(uint64_t());
  }
}

// Carries an operator template as a value, which a generic lambda can take.
template <template <typename> class Op>
struct Operator {
  template <typename T>
  using Of = Op<T>;
};

template <template <typename> class A, template <typename> class B>
inline constexpr bool kIsOperator = std::is_same_v<Operator<A>, Operator<B>>;

// Calls f(Operator<Op>()) for sum, prod, min or max.
template <typename F>
MI_FUNC auto with_reduction(Fold fold, F f) {
  switch (fold) {
    case Fold::sum:
      return f(Operator<Sum>());
    case Fold::prod:
      return f(Operator<Prod>());
    case Fold::min:
      return f(Operator<Min>());
    default:
      return f(Operator<Max>());
  }
}

// Whether Op multiplies floats. Such a product may leave the range of its type and come back, so it
// is kept in double. Unless it is taken in order, it may leave even that.
template <template <typename> class Op, typename S>
inline constexpr bool kMultipliesFloats =
    !std::is_integral_v<S> && (kIsOperator<Op, Prod> || kIsOperator<Op, Affine>);

// Whether Op adds floats. Regrouping them can overflow where the running sum does not, so a result
// that is not finite is computed again in order.
template <template <typename> class Op, typename S>
inline constexpr bool kAddsFloats = !std::is_integral_v<S> && kIsOperator<Op, Sum>;

// The type in which Op combines elements that are stored as S. It matches `accumulator_of`, except
// that products of floats are wider.
template <template <typename> class Op, typename S>
auto accumulator() {
  if constexpr (kMultipliesFloats<Op, S>) {
    return std::conditional_t<kIsComplex<S>, WideComplex, double>();
  } else if constexpr (!std::is_integral_v<S>) {
    return std::conditional_t<kIsHalf<S>, float, S>();
  } else if constexpr (kIsOperator<Op, Min> || kIsOperator<Op, Max>) {
    return std::conditional_t<(sizeof(S) < 4), int32_t, S>();
  } else {
    return std::conditional_t<sizeof(S) == 8, uint64_t, uint32_t>();
  }
}
template <template <typename> class Op, typename S>
using Accumulator = decltype(accumulator<Op, S>());

}  // namespace mi::cpu::MI_LEVEL
