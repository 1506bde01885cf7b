"""Zeros, infinities and magnitudes from 1e-30 to 1e30, beside sequential float64 references.

Wherever a reference is finite in float32, the op must agree with it to within rounding.
"""

import itertools

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support.arrays import lazy, widen
from tests.support.backends import is_slow

FLOAT32 = np.finfo(np.float32)
# A GPU flushes what is smaller than this.
TINY = 64 * float(FLOAT32.tiny)
LARGEST_STEP, LARGEST_PRODUCT = 30, 90  # in powers of ten

pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid|divide|underflow):RuntimeWarning")


def layouts(backend):
    """(length, lines, axis) for each way in which a kernel shares out or regroups a scan."""
    small = [(5, 700, 1), (37, 300, 1), (3001, 2, 1), (601, 24, 0), (70, 200, 0), (70_001, 1, 0)]
    return small + ([] if is_slow(backend) else [(300_007, 1, 0), (1201, 400, 0), (4001, 100, 1)])


def sprinkle(rng, x, specials):
    """About one special value in every second line, mostly near its end."""
    length, lines = x.shape
    for line in np.flatnonzero(rng.random(lines) < 0.5):
        x[length - 1 - int(length * rng.random() ** 2), line] = rng.choice(specials)
    return x


def signs(rng, shape, dtype):
    is_complex = np.dtype(dtype).kind == "c"
    return np.exp(2j * np.pi * rng.random(shape)) if is_complex else rng.choice([-1, 1], shape)


def terms(rng, length, lines, dtype=np.float32):
    sizes = 10 ** rng.uniform(-LARGEST_STEP, LARGEST_STEP, (length, lines))
    x = sizes * signs(rng, sizes.shape, dtype) * (rng.random(sizes.shape) < 0.8)
    return sprinkle(rng, x, [np.inf, -np.inf, 0]).astype(dtype)


def factors(rng, length, lines, dtype=np.float32):
    """Their running product keeps leaving the range of float32 and coming back."""
    walk = rng.uniform(-LARGEST_STEP, LARGEST_STEP, (length, lines)).cumsum(0)
    folded = abs((walk - LARGEST_PRODUCT) % (4 * LARGEST_PRODUCT) - 2 * LARGEST_PRODUCT)
    sizes = 10 ** np.diff(folded - LARGEST_PRODUCT, axis=0, prepend=0)
    return sprinkle(rng, sizes * signs(rng, sizes.shape, dtype), [0, 0, np.inf]).astype(dtype)


def assert_agrees(actual, wanted, size=None, steps=1, at_least=0.1):
    """`size` is what the reference gives for the magnitudes of its terms."""
    actual = widen(np.array(actual))
    size = abs(wanted) if size is None else size
    counts = size < 0.99 * FLOAT32.max
    allowed = float(FLOAT32.eps) * (8 + 2 * np.sqrt(steps)) * size + TINY
    wrong = counts & ~(abs(actual - wanted) <= allowed)
    assert not wrong.any(), (np.argwhere(wrong)[:3], actual[wrong][:3], wanted[wrong][:3])
    assert counts.mean() >= at_least


def recurrence(a, b, initial=0.0):
    """h[t] = a[t] * h[t-1] + b[t] along axis 0."""
    if a.shape[1] == 1:
        steps = zip(a.ravel().tolist(), b.ravel().tolist(), strict=True)
        start = np.ravel(initial)[0].item()
    else:
        steps, start = zip(a, b, strict=True), initial + np.zeros(a.shape[1])
    states = itertools.accumulate(steps, lambda h, step: step[0] * h + step[1], initial=start)
    return np.array(list(states)[1:]).reshape(a.shape)


def delayed(x, first):
    return np.concatenate([np.broadcast_to(first, x[:1].shape), x[:-1]])


def adjoint(coefficients, cotangent):
    return recurrence(delayed(coefficients[::-1].conj(), 0), cotangent[::-1])[::-1]


def along(axis, scan):
    """`scan` on arrays whose lines lie along axis 0, computed with them along `axis`."""
    if axis == 0:
        return lambda *arrays: scan(*arrays, axis=0)
    return lambda *arrays: scan(*(mx.contiguous(x.T) for x in arrays), axis=1).T


def derivatives(function, primals, direction):
    """The gradients for the cotangent `direction`, and the tangent if the first primal moves so."""
    primals, direction = list(map(mx.array, primals)), mx.array(direction)
    _, gradients = mx.vjp(function, primals, [direction])
    _, (tangent,) = mx.jvp(lambda x: function(x, *primals[1:]), primals[:1], [direction])
    return *gradients, tangent


def cases(backend, dtype=np.float32):
    for length, lines, axis in layouts(backend):
        rng = np.random.default_rng([length, lines])
        ordinary = rng.uniform(0.5, 2, (length, lines)) * signs(rng, (length, lines), dtype)
        yield rng, length, lines, axis, ordinary.astype(dtype)


class TestScans:
    def test_cumsum(self, backend):
        for rng, length, lines, axis, _ in cases(backend):
            x = terms(rng, length, lines)
            got = along(axis, mi.cumsum)(mx.array(x))
            assert_agrees(got, widen(x).cumsum(0), abs(widen(x)).cumsum(0), at_least=0.01)

    @pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
    @pytest.mark.parametrize("options", [{}, {"reverse": True}, {"inclusive": False}], ids=str)
    def test_cumsum_never_falls_and_never_moves_at_a_zero(self, backend, dtype, options):
        def scan(x, axis):
            return mi.cumsum(x, axis, **options).astype(mx.float32)

        for rng, length, lines, axis, _ in cases(backend):
            shape = (length, lines)
            # Most of these are near half a unit in the last place of the sum.
            x = 2.0 ** rng.integers(-3, 2, shape) * rng.choice([0, 0, 1, 1.37], shape)
            x[rng.integers(length, size=3)] = 2**24
            order = slice(None, None, -1 if "reverse" in options else 1)
            moves = np.diff(np.array(along(axis, scan)(mx.array(x).astype(dtype)))[order], axis=0)
            added = x[order][:-1] if "inclusive" in options else x[order][1:]
            assert (moves >= 0).all()
            assert (moves[added == 0] == 0).all()

    @pytest.mark.parametrize("pattern", [[1, -1], [-1, 1, 1, -1], [0, -1, 1, 1, -1]], ids=str)
    def test_cumsum_near_the_largest_float(self, backend, pattern):
        for _, length, lines, axis, _ in cases(backend):
            x = np.resize(3e38 * np.array(pattern), (lines, length)).T.astype(np.float32)
            x[:] = x[:, :1]
            wanted = widen(x).cumsum(0)
            np.testing.assert_array_equal(along(axis, mi.cumsum)(mx.array(x)), wanted)

    @pytest.mark.parametrize("dtype", [np.float32, np.complex64])
    def test_cumprod(self, backend, dtype):
        for rng, length, lines, axis, direction in cases(backend, dtype):
            x, cumprod = factors(rng, length, lines, dtype), along(axis, mi.cumprod)
            wide, moved = widen(x), widen(direction)
            before = delayed(wide.cumprod(0), 1)
            assert_agrees(cumprod(mx.array(x)), wide.cumprod(0), steps=length)
            gradient, tangent = derivatives(cumprod, [x], direction)
            size = abs(before) * adjoint(abs(wide), abs(moved))
            assert_agrees(gradient, before.conj() * adjoint(wide, moved), size, length, 0)
            size = recurrence(abs(wide), abs(moved * before))
            assert_agrees(tangent, recurrence(wide, moved * before), size, length)

    @pytest.mark.parametrize("dtype", [np.float32, np.complex64])
    def test_linear_scan(self, backend, dtype):
        for rng, length, lines, axis, direction in cases(backend, dtype):
            a, b = factors(rng, length, lines, dtype), terms(rng, length, lines, dtype)
            b[1:] *= rng.random(b[1:].shape) < 1 / length
            # So that the gradients are not all out of range.
            direction[:-1] *= rng.random(b[1:].shape) < 1 / length
            scan = along(axis, mi.linear_scan)
            wide, moved = widen(a), widen(direction)
            states, sizes = recurrence(wide, widen(b)), recurrence(abs(wide), abs(widen(b)))
            assert_agrees(scan(mx.array(a), mx.array(b)), states, sizes, length, 0.01)
            of_a, of_b, tangent = derivatives(scan, [a, b], direction)
            back, back_sizes = adjoint(wide, moved), adjoint(abs(wide), abs(moved))
            before, sizes_before = delayed(states, 0), delayed(sizes, 0)
            assert_agrees(of_b, back, back_sizes, length, 0)
            assert_agrees(of_a, back * before.conj(), back_sizes * sizes_before, length, 0)
            size = recurrence(abs(wide), abs(moved) * sizes_before)
            assert_agrees(tangent, recurrence(wide, moved * before), size, length, 0)

    @pytest.mark.parametrize("offset", [0, 1e7, 1e30, -1e30])
    def test_the_gradient_of_logcumsumexp(self, backend, offset):
        for rng, length, lines, axis, direction in cases(backend):
            x = (offset + 3 * rng.standard_normal((length, lines))).astype(np.float32)
            x[1:][rng.random(x[1:].shape) < 0.1] = -np.inf
            weights, moved = np.exp(widen(x) - x.max()), abs(widen(direction))
            sums = weights.cumsum(0)
            gradient, tangent = derivatives(along(axis, mi.logcumsumexp), [x], abs(direction))
            assert_agrees(gradient, weights * (moved / sums)[::-1].cumsum(0)[::-1], steps=1000)
            assert_agrees(tangent, (weights * moved).cumsum(0) / sums, steps=1000)


def groupings(backend):
    """(length, groups, width): each group has `length` rows."""
    small = [(5, 60, 1), (700, 3, 1), (300, 3, 8), (9001, 1, 1), (40, 5, 19)]
    return small + ([] if is_slow(backend) else [(200_003, 1, 1), (9001, 3, 40), (9, 20_000, 2)])


def by_segments(x, reduce):
    length, groups, width = x.shape
    data = mx.swapaxes(x, 0, 1).reshape(-1, width)
    return mi.segment_reduce(data, np.arange(groups + 1) * length, reduce)


def by_bags(x, reduce):
    length, groups, width = x.shape
    ids = np.arange(length * groups).reshape(length, groups).T.ravel()
    return mi.embedding_bag(x.reshape(-1, width), ids, np.arange(groups + 1) * length, reduce)


def by_scatter(x, reduce, spare_rows=0):
    """The first row of each group is the old value of its slot."""
    length, groups, width = x.shape
    base = mx.pad(x[0], [(0, spare_rows), (0, 0)])
    ids = np.tile(np.arange(groups), length - 1)
    return mi.index_reduce(base, ids, x[1:].reshape(-1, width), reduce=reduce)[:groups]


def by_sparse_scatter(x, reduce):
    return by_scatter(x, reduce, x.shape[0] * x.shape[1])


@pytest.mark.parametrize("fold", [by_segments, by_bags, by_scatter, by_sparse_scatter])
class TestReductions:
    def test_sums(self, backend, fold):
        for length, groups, width in groupings(backend):
            rng = np.random.default_rng(length)
            x = terms(rng, length, groups * width).reshape(length, groups, width)
            got, sizes = fold(mx.array(x), "sum"), abs(widen(x)).sum(0)
            assert_agrees(got, widen(x).sum(0), sizes, length, 0)

    @pytest.mark.parametrize("pattern", [[1, -1], [0, -1, 1, 1, -1]], ids=str)
    def test_sums_near_the_largest_float(self, backend, fold, pattern):
        for length, groups, width in groupings(backend):
            line = np.resize(3e38 * np.array(pattern), length).astype(np.float32)
            x = np.broadcast_to(line[:, None, None], (length, groups, width)).copy()
            np.testing.assert_array_equal(fold(mx.array(x), "sum"), widen(x).sum(0))

    @pytest.mark.parametrize("dtype", [np.float32, np.complex64])
    def test_products(self, backend, fold, dtype):
        for length, groups, width in groupings(backend):
            rng, shape = np.random.default_rng(length), (length, groups, width)
            x = factors(rng, length, groups * width, dtype).reshape(shape)
            wide = widen(x)
            assert_agrees(fold(mx.array(x), "prod"), wide.prod(0), None, length, 0)
            others = delayed(wide.cumprod(0), 1) * delayed(wide[::-1].cumprod(0), 1)[::-1]
            ones = [mx.ones((groups, width), mx.array(x).dtype)]
            _, (gradient,) = mx.vjp(lambda x: fold(x, "prod"), [mx.array(x)], ones)
            assert_agrees(gradient, others.conj(), None, length, 0)


def gradient_of_sum(function, values):
    return mx.grad(lambda x: function(x).sum())(mx.array(values, mx.float32)).tolist()


class TestKnownValues:
    def test_sums(self, backend):
        sums = mi.cumsum(mx.array([2.0**24, 1, 1, 0])).tolist()
        assert sums[3] == sums[2] >= sums[1] >= sums[0] == 2**24

    @pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.complex64])
    def test_a_zero_before_factors_that_overflow(self, backend, dtype):
        x = mx.array([0, 1e20, 1e20, 1e20]).astype(dtype)
        assert mi.segment_reduce(x, [0, 4], "prod").tolist() == [0]
        assert mi.segment_reduce(x[1:], [0, 3], "prod", initial=0).tolist() == [0]
        twos = mx.array([0] + [2] * 4095).astype(dtype)
        assert mi.index_reduce(twos[1:2], [0] * 4096, twos, reduce="prod").tolist() == [0]

    def test_gradients_of_products(self, backend):
        assert gradient_of_sum(mi.cumprod, [0, 0] + [100] * 24) == [1] + [0] * 25
        got = gradient_of_sum(lambda x: mi.segment_reduce(x, [0, 3], "prod"), [1e-25, 1e-25, 5])
        assert got == pytest.approx([5e-25, 5e-25, 0], rel=1e-6, abs=0)
        got = gradient_of_sum(lambda x: mi.segment_reduce(x, [0, 3], "prod"), [2, np.inf, 3])
        assert got == [np.inf, 6, np.inf]

    @pytest.mark.parametrize("dtype", [mx.float32, mx.complex64])
    @pytest.mark.parametrize("columns", [1, 5, 300])
    def test_gradients_behind_zeros_when_even_a_double_overflows(self, backend, dtype, columns):
        def gradient(function, values):
            x = mx.broadcast_to(mx.array(values)[:, None], (len(values), columns)).astype(dtype)
            return mx.vjp(function, [x], [mx.ones_like(function(x))])[1][0].T.tolist()

        huge = [0, 0] + [1e30] * 11
        assert gradient(lambda x: mi.cumprod(x, 0), huge) == [[1] + [0] * 12] * columns
        product = gradient(lambda x: mi.segment_reduce(x, [0, 13], "prod"), huge)
        assert product == [[0] * 13] * columns
        gates = gradient(lambda a: mi.linear_scan(a, mx.zeros_like(a), 0), [2.0] * 1200)
        assert gates == [[0] * 1200] * columns

    def test_the_gradient_of_a_zero_among_4095_twos(self, backend):
        def product(x):
            return mi.index_reduce(mx.ones(1), [0] * 4096, x, reduce="prod")

        assert gradient_of_sum(product, [0] + [2] * 4095) == [np.inf] + [0] * 4095

    def test_an_infinite_factor_that_reaches_no_result(self, backend):
        def exclusive(x, **options):
            return mi.cumprod(x, inclusive=False, **options)

        assert gradient_of_sum(exclusive, [1, 2, np.inf]) == [3, 1, 0]
        assert gradient_of_sum(lambda x: exclusive(x, reverse=True), [np.inf, 2, 1]) == [0, 1, 3]
        with_reset = gradient_of_sum(lambda x: exclusive(x, resets=[0, 0, 1, 0]), [2, np.inf, 3, 4])
        assert with_reset == [1, 0, 1, 0]
        assert gradient_of_sum(lambda h: exclusive([2, np.inf], initial=h), 5) == 3

    @pytest.mark.parametrize(("length", "columns"), [(20, 1), (5000, 1), (100, 9)])
    def test_an_infinite_factor_far_from_both_ends(self, backend, length, columns):
        x = np.ones((length, columns), np.float32)
        x[length // 2 + 1] = np.inf
        others = np.where(x == 1, np.inf, 1).tolist()
        for product in (
            lambda x: mi.cumprod(x, 0)[-1],
            lambda x: mi.segment_reduce(x, [0, length], "prod"),
            lambda x: mi.index_reduce(mx.ones((1, columns)), [0] * length, x, reduce="prod"),
        ):
            assert gradient_of_sum(product, x) == others

        # Only a state that is really 0 becomes NaN there.
        def last_state(x, **options):
            return mi.linear_scan(x, 0.0, 0, **options)[-1, 0].item()

        assert last_state(x, initial=2) == np.inf
        assert np.isnan(last_state(x, initial=0))
        assert np.isnan(last_state(x))
        assert np.isnan(last_state(x, initial=2, resets=np.arange(length) == 3))
        x[9] = 0
        assert np.isnan(last_state(x, initial=2))

    def test_an_infinite_first_factor(self, backend):
        assert gradient_of_sum(mi.cumprod, [np.inf]) == [1]
        tangent = mx.jvp(mi.cumprod, [mx.array([np.inf, 2])], [mx.ones(2)])[1][0]
        assert tangent.tolist() == [1, np.inf]

    def test_an_entry_in_no_bag_has_no_gradient(self, backend):
        def bags(table, weights):
            return mi.embedding_bag(table, [0, 1], [0, 1], weights=weights).sum()

        table, weights = mx.array([[2.0], [np.inf]]), mx.array([3.0, np.inf])
        of_table, of_weights = mx.grad(bags, (0, 1))(table, weights)
        assert (of_table.tolist(), of_weights.tolist()) == ([[3], [0]], [2, 0])

    def test_the_gradient_of_an_initial_value(self, backend):
        a = mx.array([1e-30, 1e30, 1e30])
        for scan in (mi.cumprod, lambda a, initial: mi.linear_scan(a, 0.0, initial=initial)):
            got = gradient_of_sum(lambda h, scan=scan: scan(a, initial=h)[-1], 1.0)
            assert got == pytest.approx(1e30, rel=1e-6)

    def test_an_infinite_cotangent_reaches_only_the_winner(self, backend):
        assert gradient_of_sum(lambda x: mx.sqrt(mi.cummin(x)), [4, 1, 0]) == [0.25, 0.5, np.inf]
        for smallest in (
            lambda x: mi.segment_reduce(x, [0, 3], "min"),
            lambda x: mi.index_reduce(x[:1], lazy([0, 0]), x[1:], reduce="min"),
            lambda x: mi.cummin(x[1:], initial=x[0])[-1],
        ):
            got = gradient_of_sum(lambda x, f=smallest: mx.sqrt(f(x)), [4, 1, 0])
            assert got == [0, 0, np.inf]

    def test_large_equal_inputs_share_the_gradient_of_logcumsumexp(self, backend):
        for value in (1e9, -3e38):
            assert gradient_of_sum(lambda x: mi.logcumsumexp(x)[-1], [value] * 4) == [0.25] * 4

    @pytest.mark.parametrize("length", [3, 20_000])
    def test_a_wholly_masked_segment_gives_zeros(self, backend, length):
        def softmax(x):
            return mi.segment_softmax(x, [0, length, length + 2])

        x = [-np.inf] * length + [1, 1]
        assert softmax(mx.array(x)).tolist() == [0] * length + [0.5, 0.5]
        assert gradient_of_sum(lambda x: softmax(x) ** 2, x) == [0] * (length + 2)
