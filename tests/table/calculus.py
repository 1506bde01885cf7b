"""One call seen as a function of its floating-point arguments."""

import mlx.core as mx
import numpy as np

from tests.support.arrays import is_inexact, to_mx, widen
from tests.table.checks import leaves


class Differentiable:
    """The op in MLX, and finite differences of its reference in float64.

    Both give the first output with any infinite identity (of an empty fold) set to zero.
    """

    def __init__(self, op, call):
        self.op, self.call = op, call
        self.operands = [to_mx(x) for x in call.arrays]
        self.floating = [i for i, x in enumerate(call.arrays) if is_inexact(x.dtype)]
        self.primals = [self.operands[i] for i in self.floating]
        self.output = np.asarray(leaves(op.expected(call))[0])
        self.is_finite = np.isfinite(self.output)
        self.rng = np.random.default_rng(0)

    def merged(self, arrays, replacements):
        replaced = dict(zip(self.floating, replacements, strict=True))
        return [replaced.get(i, x) for i, x in enumerate(arrays)]

    def __call__(self, *primals):
        out = leaves(self.op.run(self.call, self.merged(self.operands, primals)))[0]
        out = self.op.settled(self.call, out)
        return out if self.is_finite.all() else mx.where(to_mx(self.is_finite), out, 0)

    def random_like(self, x):
        real, imaginary = self.rng.standard_normal((2, *x.shape))
        return np.array(real + 1j * imaginary if x.dtype.kind == "c" else real).astype(x.dtype)

    def direction(self, only=None):
        """A random tangent for each primal, or zero for all but one."""
        tangents = [self.random_like(self.call.arrays[i]) for i in self.floating]
        return [t if only in (None, k) else np.zeros_like(t) for k, t in enumerate(tangents)]

    def reference(self, *moves):
        """The reference after each `(step, direction)` has been added to the primals."""
        primals = [widen(self.call.arrays[i]) for i in self.floating]
        for step, direction in moves:
            primals = [
                np.asarray(x + step * widen(t)) for x, t in zip(primals, direction, strict=True)
            ]
        call = self.call.with_arrays(self.merged(self.call.arrays, primals))
        return np.where(self.is_finite, leaves(self.op.expected(call))[0], 0)

    def slope(self, direction, step=1e-7):
        return (self.reference((step, direction)) - self.reference((-step, direction))) / (2 * step)


def inner(xs, ys):
    """The real inner product of two lists of arrays, and the size of its terms."""
    terms = [(widen(x).conj() * widen(y)).ravel() for x, y in zip(xs, ys, strict=True)]
    terms = np.concatenate(terms)
    return terms.real.sum(), np.linalg.norm(terms)
