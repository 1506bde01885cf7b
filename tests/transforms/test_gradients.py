"""vjp and jvp against finite differences of the references, and where there is no slope."""

import itertools

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support.arrays import (
    COMPLEX64,
    FLOAT32,
    FLOAT64,
    HALVES,
    is_inexact,
    lazy,
    to_mx,
    widen,
)
from tests.support.backends import is_slow
from tests.table import dtypes_on, for_ops
from tests.table.calculus import Differentiable, inner
from tests.table.checks import fault_of, fetch, leaves, naming
from tests.table.record import ORDINARY, SMALL

differentiable_ops = for_ops(lambda op: op.differentiable)


def functions(op, geometries=ORDINARY, **options):
    for call in op.samples(geometries, values="distinct", **options):
        if any(is_inexact(x.dtype) for x in call.arrays) and not fault_of(op, call):
            yield Differentiable(op, call)


def check_first_order(f, tolerance=1e-4):
    with naming(f.op, f.call):
        cotangent = f.random_like(f.output)
        gradients = fetch(mx.vjp(f, f.primals, [to_mx(cotangent)])[1])
        for k, gradient in enumerate(gradients):
            direction = f.direction(only=k)
            slope = f.slope(direction)
            assert (gradient.shape, gradient.dtype) == (direction[k].shape, direction[k].dtype)
            got, _ = inner([gradient], [direction[k]])
            wanted, scale = inner([cotangent], [slope])
            assert got == pytest.approx(wanted, abs=tolerance * (scale + 0.1)), f"vjp of input {k}"

            def of_one_input(x, k=k):
                return f(*f.primals[:k], x, *f.primals[k + 1 :])

            check_tangent(f, mx.jvp(of_one_input, [f.primals[k]], [to_mx(direction[k])]), slope)
        if len(gradients) > 1:
            direction = f.direction()
            check_tangent(f, mx.jvp(f, f.primals, list(map(to_mx, direction))), f.slope(direction))


def check_tangent(f, jvp, slope):
    (tangent,) = fetch(jvp[1])
    assert (tangent.shape, tangent.dtype) == (f.output.shape, f.output.dtype)
    allowed = 1e-4 * abs(slope).max(initial=0.1)
    np.testing.assert_allclose(tangent, slope, rtol=0, atol=allowed, err_msg="jvp")


@differentiable_ops
def test_first_order(backend, op):
    for f in functions(op, SMALL):
        check_first_order(f)
    for dtype in dtypes_on(backend, (COMPLEX64, FLOAT64)):
        if dtype in op.dtypes:
            for f in functions(op, ORDINARY[1:3], dtype=dtype):
                check_first_order(f)


@differentiable_ops
def test_first_order_across_blocks(backend, op):
    geometries = [((1031,), 0), ((37, 48), 0)] + ([] if is_slow(backend) else [((9001,), 0)])
    for f in functions(op, geometries, density=1):
        check_first_order(f, tolerance=3e-4)


@for_ops(lambda op: op.differentiable and op.indexed)
def test_first_order_with_indices_out_of_bounds(backend, op):
    for mode, geometry in zip(("fill", "clip", "wrap", "drop"), ORDINARY, strict=True):
        for f in functions(op, [geometry], mode=mode):
            check_first_order(f)


@differentiable_ops
def test_second_order(backend, op):
    """The loss is quadratic, so that the linear ops have a curvature too."""
    for f in functions(op, ORDINARY[:3]):
        with naming(op, f.call):
            check_curvature(f)


def check_curvature(f, step=2e-5):
    weights, v, w = f.random_like(f.output), f.direction(), f.direction()

    def slope_along_v(*primals):
        _, gradients = mx.vjp(f, primals, [to_mx(weights) * f(*primals)])
        return sum((g * to_mx(t)).sum() for g, t in zip(gradients, v, strict=True))

    wanted = sum(
        i * j * (weights * f.reference((i * step, v), (j * step, w)) ** 2).sum() / (8 * step**2)
        for i, j in itertools.product((1, -1), repeat=2)
    )
    backward, scale = inner(fetch(mx.vjp(slope_along_v, f.primals, [mx.array(1.0)])[1]), w)
    (forward,) = fetch(mx.jvp(slope_along_v, f.primals, list(map(to_mx, w)))[1])
    assert backward == pytest.approx(wanted, abs=1e-3 * (scale + 1)), "vjp of vjp"
    assert forward == pytest.approx(wanted, abs=1e-3 * (scale + 1)), "jvp of vjp"


@differentiable_ops
def test_half_precision_gradients_follow_float32(backend, op):
    for dtype, geometry in zip(HALVES, ORDINARY[1:], strict=False):
        for f in functions(op, [geometry], dtype=dtype):
            arrays = [x.astype(FLOAT32) if is_inexact(x.dtype) else x for x in f.call.arrays]
            single = Differentiable(op, f.call.with_arrays(arrays))
            cotangent = to_mx(f.random_like(f.output))
            with naming(op, f.call):
                got = fetch(mx.vjp(f, f.primals, [cotangent])[1])
                wanted = fetch(mx.vjp(single, single.primals, [cotangent.astype(mx.float32)])[1])
                for half, full in zip(got, wanted, strict=True):
                    assert half.dtype == dtype
                    allowed = 0.05 * abs(full).max(initial=0.1)
                    np.testing.assert_allclose(widen(half), full, rtol=0, atol=allowed)


@for_ops(
    lambda op: op.differentiable and any(len(f.floating) < len(f.operands) for f in functions(op))
)
def test_indices_and_masks_that_depend_on_the_input_need_no_stop_gradient(op):
    for f in functions(op):

        def entangled(*primals, f=f):
            zero = 0 * primals[0].sum()
            operands = f.merged([x + zero.astype(x.dtype) for x in f.operands], primals)
            return leaves(op.run(f.call, operands))[0]

        with naming(op, f.call):
            cotangent = [to_mx(f.random_like(f.output) * f.is_finite)]
            tangents = list(map(to_mx, f.direction()))
            got, wanted = (fetch(mx.vjp(g, f.primals, cotangent)[1]) for g in (entangled, f))
            for x, y in zip(got, wanted, strict=True):
                np.testing.assert_allclose(x, y, atol=1e-6)
            got, wanted = (fetch(mx.jvp(g, f.primals, tangents)[1])[0] for g in (entangled, f))
            np.testing.assert_allclose(got[f.is_finite], wanted[f.is_finite], atol=1e-6)


def gradient(function, *primals):
    """Of the sum of the output, as lists."""
    primals = [mx.array(x, mx.float32) for x in primals]
    loss = mx.grad(lambda *xs: function(*xs).sum(), tuple(range(len(primals))))
    found = [x.tolist() for x in fetch(loss(*primals))]
    return found if len(found) > 1 else found[0]


class TestWhereThereIsNoSlope:
    def test_an_overwritten_duplicate_gets_nothing(self, backend):
        for put in (mi.index_put, mi.put_along_axis):
            got = gradient(lambda a, v: put(a, lazy([1, 0, 1]), v), [1, 2, 3], [4, 5, 6])  # noqa: B023
            assert got == [[0, 0, 1], [0, 1, 1]]

    @pytest.mark.parametrize(("reduce", "loser"), [("max", -9), ("min", 9)])
    def test_ties_share_equally(self, backend, reduce, loser):
        def scatter(include_self):
            return lambda a, v: mi.index_reduce(a, [0, 0, 0, 0], v, 0, reduce, include_self)

        values = [2, loser, 2, 2]
        assert gradient(scatter(True), [2, 7], values) == [[0.25, 1], [0.25, 0, 0.25, 0.25]]
        values = [2, loser, 2, loser]
        assert gradient(scatter(False), [2, 7], values) == [[0, 1], [0.5, 0, 0.5, 0]]
        assert gradient(lambda x: mi.segment_reduce(x, [0, 4], reduce), values) == [0.5, 0, 0.5, 0]

    def test_a_masked_tie_gets_no_share(self, backend):
        mask = mx.array([True, False, True])
        got = gradient(lambda x: mi.segment_reduce(x, [0, 3], "max", mask=mask), [2, 2, 2])
        assert got == [0.5, 0, 0.5]

    def test_the_later_of_a_running_tie_gets_it(self, backend):
        assert gradient(mi.cummax, [1, 0, 1, 0]) == [2, 0, 2, 0]
        assert gradient(lambda x: mi.cummin(x, reverse=True), [2, 1, 2, 1]) == [0, 2, 0, 2]

    @pytest.mark.parametrize(
        ("factors", "wanted"), [([2, 0, 3], [0, 6, 0]), ([0, 5, 0], [0, 0, 0]), ([0], [1])]
    )
    def test_products_at_zeros(self, backend, factors, wanted):
        n = len(factors)
        for product in (
            lambda x: mi.cumprod(x)[-1],
            lambda x: mi.segment_reduce(x, [0, n], "prod"),
            lambda x: mi.index_reduce(mx.ones(1), [0] * n, x, reduce="prod"),
            lambda x: mi.index_reduce(x[:1], [0] * (n - 1), x[1:], reduce="prod"),
            lambda x: mi.embedding_bag(x[:, None], list(range(n)), [0, n], "prod"),
            lambda x: mi.linear_scan(x, mx.zeros(n), initial=1.0)[-1],
        ):
            assert gradient(product, factors) == wanted
            _, (tangent,) = mx.jvp(product, [mx.array(factors, mx.float32)], [mx.ones(n)])
            assert tangent.item() == sum(wanted)

    def test_the_padding_row_gets_nothing(self, backend):
        table = [[1, 2], [3, 4], [5, 6]]
        for padding_idx in (1, -2):
            lookup = lambda t: mi.embedding(t, [1, 2, 1, 2], padding_idx)  # noqa: B023, E731
            assert lookup(mx.array(table)).tolist() == [[3, 4], [5, 6]] * 2
            assert gradient(lookup, table) == [[0, 0], [0, 0], [2, 2]]

    def test_topk_passes_it_to_the_chosen(self, backend):
        assert gradient(lambda x: mi.topk(x, 2) ** 2, [1, 4, 2, 3]) == [0, 8, 0, 6]

    def test_nothing_crosses_a_reset_not_even_nan(self, backend):
        resets = mx.array([False, False, True, False])
        got = gradient(lambda x: mi.cumprod(x, resets=resets)[2:], [np.inf, np.nan, 2, 3])
        assert got[2:] == [4, 2]
        got = gradient(lambda x: mi.cumprod(x, resets=resets)[:2], [2, 3, np.inf, np.nan])
        assert got[:2] == [4, 2]

    def test_an_unselected_nan_stays_out(self, backend):
        keep = mx.array([True, False])
        assert gradient(lambda x: mi.where(keep, x, 0), [1, np.nan]) == [1, 0]
        got = gradient(lambda x: mi.segment_reduce(x, [0, 2], "prod", mask=keep), [3, np.nan])
        assert got == [1, 0]

    def test_logcumsumexp_after_masked_entries(self, backend):
        got = gradient(lambda x: mi.logcumsumexp(x)[2:], [-np.inf, -np.inf, 0, 0])
        assert got == pytest.approx([0, 0, 1.5, 0.5], abs=1e-6)
