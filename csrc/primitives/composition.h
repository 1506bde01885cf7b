// Building blocks for derivative rules. All of them stay right under shapeless compilation.
#pragma once

#include "primitives/ops.h"

namespace mi {

// Whether mx.compile(shapeless=True) is tracing.
bool is_tracing_shapeless();

// `x`, but a shapeless compiled function fails if its shape is ever another than now, or than that
// of `like` if given.
array fix_shape(const array& x, const Maybe& like, const Call& call);

Operands without_gradients(Operands operands, const Call& call);

// mx::sum that keeps the axes. In a shapeless compiled function, MLX's crashes where they all have
// size 1.
array sum_over(array x, const std::vector<int>& axes, const Call& call);

// A scalar spread over the shape of `like`, taking no memory unless a shapeless trace may
// differentiate it.
array spread_like(const array& scalar, const array& like, const Call& call);
array zeros_like(const array& like, const Call& call);

// Adds dimensions of size 1 at `where` until the rank is `rank`.
array pad_rank(const array& x, int rank, int where, const Call& call);

// Each entry along `axis` gets the one that lies `steps` further on.
array shifted(const array& value, int axis, int steps, Mode past_the_end, const Call& call);

// Half precision becomes float32, so that a rule rounds only once.
array widen(const array& x, const Call& call);
Maybe widen(const Maybe& x, const Call& call);

// The operands are inexact, and one of them is float32 or wider.
array binary(Binary function, const array& x, const array& y, const Call& call);

// Undoes the broadcasting of `primal` for its gradient, and gives that its dtype.
array sum_to(const array& gradient, const array& primal, const Call& call);

// The derivatives of a fused primitive, from an unfused function of the same operands.
using Unfused = std::function<array(const Operands&)>;
Operands vjp_through(const Unfused& function, const Operands& in, const array& cotangent);
array jvp_through(const Unfused& function, const Operands& in, const Operands& tangents);
// The same for a primitive with several outputs.
using UnfusedOutputs = std::function<Arrays(const Operands&)>;
Operands vjp_through(const UnfusedOutputs& function, const Operands& in, const Arrays& cotangents);
Arrays jvp_through(const UnfusedOutputs& function, const Operands& in, const Operands& tangents);

}  // namespace mi
