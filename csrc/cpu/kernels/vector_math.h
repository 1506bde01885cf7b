// exp and log on vectors, for the ranges that the operators and the sampler use.
#pragma once

#include "cpu/kernels/vector.h"

namespace mi::cpu::MI_LEVEL {

inline constexpr float kLog2E = 1.44269504f;
// Adding this rounds to an integer, and leaves that integer in the low bits.
inline constexpr float kRounder = 0x1.8p23f;

// Horner's rule, with the coefficients in rising order.
template <typename... Rest>
MI_FUNC Floats polynomial(Floats x, float constant, Rest... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(constant);
  } else {
    return multiply_add(polynomial(x, higher...), x, splat(constant));
  }
}

// For x <= 0 or NaN, though it holds up to x = 88. Results below the smallest normal float are 0.
// exp(x) = 2^exponent * exp(rest), where the exponent is x / ln 2 rounded to an integer.
MI_FUNC Floats exp_nonpositive(Floats x) {
  constexpr float kUnderflowsBelow = -87.0f;
  Floats shifted = multiply_add(x, splat(kLog2E), splat(kRounder));
  Floats exponent = shifted - kRounder;
  // ln 2 comes in two parts, of which the first multiplies exactly.
  Floats rest = multiply_add(exponent, splat(-0.693359375f), x);
  rest = multiply_add(exponent, splat(2.12194440e-4f), rest);
  Floats series = polynomial(rest, 1.0f, 1.0f, 1.0f / 2, 1.0f / 6, 1.0f / 24, 1.0f / 120,
                             1.0f / 720, 1.0f / 5040);
  Floats power = Floats((Words(shifted) + 127) << 23);
  return x < kUnderflowsBelow ? Floats{} : series * power;
}

// 2^x from -1/2 to 1/2, by a minimax fit that is exactly 1 at 0.
MI_FUNC Floats exp2_near_zero(Floats x) {
  return polynomial(x, 1.0f, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151299f,
                    0.00132647273f);
}

// An exponent of minus this gives the bits of 0, and one of this plus 1 those of infinity.
inline constexpr float kExponentBias = 127;

// 2^x = 2^exponent * 2^rest, for x from -kExponentBias to kExponentBias + 1.
MI_FUNC Floats exp2_in_range(Floats x) {
  Floats shifted = x + (kRounder + kExponentBias);
  return exp2_near_zero(x - (shifted - (kRounder + kExponentBias))) * Floats(Words(shifted) << 23);
}

// 2^x for x <= 0, to within 3e-7 of its value, in two thirds of the steps of exp_nonpositive. It is
// 1 at 0, and 0 below -126.5.
MI_FUNC Floats exp2_nonpositive(Floats x) {
  return exp2_in_range(larger_number(x, splat(-kExponentBias)));
}

// For any x. Within half a power of two of the ends of the normal floats, the result may already be
// 0 or infinite.
MI_FUNC Floats exp2(Floats x) {
#if defined(__AVX512F__)
  Floats rest = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  return _mm512_scalef_ps(exp2_near_zero(rest), x - rest);
#else
  return exp2_in_range(clamp_keeping_nan(x, splat(-kExponentBias), splat(kExponentBias + 1)));
#endif
}

MI_FUNC Doubles exp2(Doubles x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = std::exp2(x[i]);
  return x;
}

// For finite x >= 1. With x = 2^exponent * mantissa and the mantissa in [sqrt(1/2), sqrt(2)),
// log(mantissa) = 2 * atanh(s), whose series converges quickly.
MI_FUNC Floats log_from_one(Floats x) {
  constexpr uint32_t kSqrtHalf = 0x3f3504f3;
  Words exponent = (Words(x) - kSqrtHalf) >> 23;
  Floats mantissa = Floats(Words(x) - (exponent << 23));
  Floats s = (mantissa - 1.0f) / (mantissa + 1.0f);
  Floats series = s * polynomial(s * s, 2.0f, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9);
  return multiply_add(__builtin_convertvector(Ints(exponent), Floats), splat(0.693147181f), series);
}

}  // namespace mi::cpu::MI_LEVEL

namespace mi {

template <>
struct Math<cpu::MI_LEVEL::Floats> {
  using V = cpu::MI_LEVEL::Floats;
  static MI_FUNC V real(V x) { return x; }
  static MI_FUNC V ratio(V low, V high) {
    return cpu::MI_LEVEL::exp_nonpositive(low == high ? V{} : low - high);
  }
  static MI_FUNC V log1p(V x) {
    // The second term makes up for the rounding of 1 + x.
    V rounded = 1.0f + x;
    return cpu::MI_LEVEL::log_from_one(rounded) + (x - (rounded - 1.0f)) / rounded;
  }
};

template <>
struct Math<cpu::MI_LEVEL::Vector<double>> {
  using V = cpu::MI_LEVEL::Vector<double>;
  static MI_FUNC V real(V x) { return x; }
  static MI_FUNC V ratio(V low, V high) {
    for (size_t i = 0; i < sizeof(V) / sizeof(double); ++i)
      low[i] = Math<double>::ratio(low[i], high[i]);
    return low;
  }
  static MI_FUNC V log1p(V x) {
    for (size_t i = 0; i < sizeof(V) / sizeof(double); ++i) x[i] = Math<double>::log1p(x[i]);
    return x;
  }
};

}  // namespace mi
