// The elementwise functions of two floats that the derivatives of scans need.
#pragma once

#include "shared/numbers.h"

namespace mi {

enum class Binary : int32_t {
  product,
  quotient,
  ratio,        // exp(x - y), for x that is not above y
  not_greater,  // true also where either is NaN
};

// V is a float or, on the CPU, a vector of them. True is 1.
template <typename V>
MI_FUNC V apply_binary(Binary function, V x, V y) {
  if (function == Binary::product) return x * y;
  if (function == Binary::quotient) return x / y;
  if (function == Binary::ratio) return Math<V>::ratio(x, y);
  return x > y ? V{} : V{} + 1.0f;
}

}  // namespace mi
