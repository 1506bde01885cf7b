// Python has no way to draw plain bits from MLX's global key, and scaling them takes five more ops.
#pragma once

#include <string_view>

#include "primitives/node.h"

namespace mi {

// The random words from which MLX will compute the lazy `uniform`, or else `uniform` itself.
inline array random_bits_behind(const array& uniform) {
  for (Arrays left = {uniform}; !left.empty();) {
    array next = std::move(left.back());
    left.pop_back();
    if (!next.has_primitive()) continue;
    if (next.primitive().name() == std::string_view("RandomBits"))
      return next.shape() == uniform.shape() && next.dtype() == mx::uint32 ? next : uniform;
    left.insert(left.end(), next.inputs().begin(), next.inputs().end());
  }
  return uniform;
}

}  // namespace mi
