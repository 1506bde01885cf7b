"""Wide accumulation, NaN, ties and the other promises about values."""

import math

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support.arrays import BFLOAT16, HALVES, mx_dtype, to_mx, to_np
from tests.support.backends import is_slow
from tests.table.checks import assert_same_bits

pytestmark = pytest.mark.usefixtures("backend")
N = 4096
INF, NAN = math.inf, math.nan


def same_slot(ones):
    return mx.zeros(ones.size, mx.int32)


def pulled_back(function, ones):
    """The gradient of the first element of the input, which every output depends on."""
    return mx.vjp(function, [ones[:1]], [ones])[1][0]


SUMS_OF_ONES = {
    "cumsum": lambda x: mi.cumsum(x)[-1],
    "cumsum of columns": lambda x: mi.cumsum(mx.stack([x] * 3, 1), 0, reverse=True)[0, 1],
    "linear_scan": lambda x: mi.linear_scan(x, x)[-1],
    "index_add": lambda x: mi.index_add(0 * x[:1], same_slot(x), x),
    "index_add, sparsely": lambda x: mi.index_add(mx.zeros(70_001, x.dtype), same_slot(x), x)[0],
    "scatter_reduce": lambda x: mi.scatter_reduce(0 * x[:1], same_slot(x), x),
    "scatter_nd": lambda x: mi.scatter_nd(0 * x[:1], same_slot(x)[:, None], x, "sum"),
    "bincount": lambda x: mi.bincount(same_slot(x), x),
    "segment_reduce": lambda x: mi.segment_reduce(x, [0, N]),
    "embedding_bag": lambda x: mi.embedding_bag(x[:1, None], same_slot(x), [0, N]),
    "segment_softmax": lambda x: 1 / mi.segment_softmax(x, [0, N])[0],
    "take's gradient": lambda x: pulled_back(lambda a: mi.take(a, same_slot(x)), x),
    "embedding's gradient": lambda x: pulled_back(
        lambda a: mi.embedding(a[:, None], same_slot(x))[:, 0], x
    ),
    "embedding_bag's gradient": lambda x: pulled_back(
        lambda a: mi.embedding_bag(a[:, None], same_slot(x), mx.arange(N + 1))[:, 0], x
    ),
    "repeat's gradient": lambda x: pulled_back(lambda a: mi.repeat(a, N), x),
    "cumsum's gradient": lambda x: mx.vjp(mi.cumsum, [x], [x])[1][0][0],
    "initial's gradient": lambda x: pulled_back(lambda a: mi.cumsum(x, 0, initial=a), x),
    "where's gradient": lambda x: pulled_back(lambda a: mi.where(x > 0, a, x), x),
    "broadcast values' gradient": lambda x: pulled_back(
        lambda v: mi.index_add(x, mx.arange(N), v), x
    ),
}


@pytest.mark.parametrize("name", SUMS_OF_ONES)
def test_half_precision_ones_sum_exactly(name):
    for dtype in map(mx_dtype, HALVES):
        total = SUMS_OF_ONES[name](mx.ones(N, dtype))
        assert (total.dtype, total.item()) == (dtype, N)


def test_half_precision_is_rounded_once():
    # Sixteenths sum exactly in float32, so the only rounding is the last.
    terms = np.random.default_rng(0).integers(-48, 49, 5003) / 16
    slots = np.arange(terms.size) % 7
    for dtype in HALVES:
        x = to_mx(terms.astype(dtype))
        assert_same_bits(to_np(mi.cumsum(x)), np.cumsum(terms).astype(dtype))
        added = mi.index_add(x[:7], slots, x)
        assert_same_bits(to_np(added), (terms[:7] + np.bincount(slots, terms)).astype(dtype))


def test_a_float16_mean_whose_sum_would_overflow():
    big = mx.full(100, 60000, mx.float16)
    assert mi.segment_reduce(big, [0, 100], "mean").item() == 60000
    assert mi.index_reduce(big[:1], [0] * 100, big, reduce="mean").item() == 60000


def test_long_float32_sums_do_not_drift(backend):
    n = 10**5 if is_slow(backend) else 10**6
    tenths = mx.full((n, 2), 0.1)
    for total in (
        mi.cumsum(tenths[:, 0], reverse=True)[0],
        mi.cumsum(tenths, axis=0)[-1, 1],
        mx.exp(mi.logcumsumexp(mx.log(tenths[:, 0]))[-1]),
    ):
        assert total.item() == pytest.approx(n / 10, rel=1e-5)


def test_integer_means_are_floored_and_do_not_overflow():
    x = mx.array([-7, 0, 7, 0, 100, 100], mx.int8)
    assert mi.segment_reduce(x, [0, 2, 4, 6], "mean").tolist() == [-4, 3, 100]
    mean = mi.index_reduce(x[:3], [0, 0, 1, 1, 2, 2], x, reduce="mean", include_self=False)
    assert mean.tolist() == [-4, 3, 100]


@pytest.mark.parametrize("reduce", ["min", "max"])
def test_min_and_max_propagate_nan_from_any_position(reduce):
    rows = mx.array(np.where(np.eye(67), NAN, 1).astype(np.float32))
    for axis in (0, 1):
        running = getattr(mi, f"cum{reduce}")(rows, axis)
        np.testing.assert_array_equal(np.isnan(running), np.eye(67).cumsum(axis))
        assert np.isnan(mi.segment_reduce(rows, [0, 67], reduce, axis=axis)).all()
        assert (
            np.isnan(mi.index_reduce(mx.ones((67, 67)), [0] * 67, rows, axis, reduce)).sum() == 67
        )


def test_the_last_duplicate_wins(backend):
    n = 20_011 if is_slow(backend) else 300_007
    order = mx.arange(n)
    last = sorted(range(n - 3, n), key=lambda i: i % 3)
    assert mi.index_put(order[:3], order % 3, order).tolist() == last
    assert mi.put_along_axis(order[:3], order % 3, order).tolist() == last
    assert mi.scatter_nd(order[:3], (order % 3,), order).tolist() == last


def test_values_are_cast_to_the_destination():
    a, values = mx.zeros(3, mx.int8), mx.array([1.75, -2.5])
    for result in (
        mi.index_put(a, [0, 1], values),
        mi.index_add(a, [0, 1], values),
        mi.put_along_axis(a, [0, 1], values),
        mi.scatter_nd(a, [[0], [1]], values),
        mi.slice_assign(a, values, 0),
        mi.masked_scatter(a, mx.array([True, True, False]), values),
    ):
        assert (result.dtype, result.tolist()) == (mx.int8, [1, -2, 0])
    filled = mi.masked_fill(a, mx.array([True, False, False]), mx.array(2.5))
    assert (filled.dtype, filled.tolist()) == (mx.int8, [2, 0, 0])


def test_64_bit_scalars_keep_every_bit():
    a, big = mx.zeros(2, mx.int64), 2**62 + 1
    assert mi.take(a, [5], mode="fill", fill_value=big).tolist() == [big]
    assert mi.masked_fill(a, mx.array([True, False]), big).tolist() == [big, 0]
    assert mi.index_add(a, [1], big).tolist() == [0, big]
    assert mi.cumsum(a, initial=big).tolist() == [big, big]


def test_a_reset_forgets_infinity_and_nan():
    x, resets = mx.array([INF, NAN, 2, 3]), mx.array([False, False, True, False])
    assert mi.cumsum(x, resets=resets)[2:].tolist() == [2, 5]
    assert mi.cumprod(x, resets=resets, inclusive=False)[2:].tolist() == [1, 2]
    assert mi.linear_scan(x, x, resets=resets)[2:].tolist() == [2, 9]


def test_linear_scan_through_zero_and_vanishing_coefficients():
    assert mi.linear_scan(mx.array([5.0, 0, 2]), mx.array([1.0, 3, 1])).tolist() == [1, 3, 7]
    settled = mi.linear_scan(mx.array(0.5), mx.ones(5003))
    np.testing.assert_allclose(settled[30:], 2, rtol=1e-6)


def test_logcumsumexp_over_a_wide_range():
    x = np.array([-INF, -1e4, -1e4, -90, 0, 90, -INF, 1e4, 1e4, 3e38, INF, INF, 0], np.float32)
    for spread in (x, np.repeat(x, 97), np.linspace(-3000, 3000, 5003, dtype=np.float32)):
        wanted = np.logaddexp.accumulate(spread.astype(np.float64))
        np.testing.assert_allclose(mi.logcumsumexp(mx.array(spread)), wanted, rtol=2e-6, atol=2e-5)


def test_segment_softmax_of_any_finite_input():
    x = mx.array([3e38, -3e38, 3e38, -3e38, -3e38, 1e4, 1e4 - 1, 0, -INF])
    wanted = [0.5, 0, 0.5, 0.5, 0.5, 0.7310586, 0.2689414, 1, 0]
    assert mi.segment_softmax(x, [0, 3, 5, 7, 9]).tolist() == pytest.approx(wanted, abs=1e-6)


def test_top_k_ties_zeros_and_nan():
    x = mx.array([1, NAN, -0.0, 1, 0.0, -NAN, -INF])
    assert mi.top_k(x, 7)[1].tolist() == [1, 5, 0, 3, 2, 4, 6]
    assert mi.top_k(x, 7, largest=False)[1].tolist() == [6, 2, 4, 0, 3, 1, 5]
    assert mi.top_k(mx.ones(70_001), 5)[1].tolist() == [0, 1, 2, 3, 4]


def test_top_k_of_keys_that_differ_only_in_their_last_bits():
    ranks = np.random.default_rng(0).permutation(70_001)
    for x in ((ranks + 0x3F800000).astype(np.int32).view(np.float32), ranks + 2**60):
        for k in (1, 40, 3000):
            np.testing.assert_array_equal(mi.top_k(to_mx(x), k)[1], np.argsort(-ranks)[:k])


def test_where_with_one_argument_is_nonzero():
    found = mi.where(mx.array([[0, NAN], [-0.0, 2]]))
    assert [(x.dtype, x.tolist()) for x in found] == [(mx.int32, [0, 1]), (mx.int32, [1, 1])]


def test_arange_keeps_no_running_sum():
    step = np.float32(1.1) - np.float32(1)
    np.testing.assert_allclose(mi.arange(1, 7001, 0.1), 1 + np.arange(70_000) * step, rtol=2e-7)
    assert_same_bits(to_np(mi.arange(1000, dtype=mx.bfloat16)), np.arange(1000).astype(BFLOAT16))
    assert mi.arange(0, 3, 0.5, dtype=mx.int32).tolist() == [0] * 6
    assert mi.arange(2**40, 2**40 + 2).tolist() == [2**40, 2**40 + 1]


def test_group_by_feeds_the_segment_ops():
    ids, values = mx.array([2, 0, -1, 2, 0]), mx.array([1.0, 2, 4, 8, 16])
    order, offsets = mi.group_by(ids, 3, mode="drop", wrap_negative=False)
    assert (order.tolist(), offsets.tolist()) == ([1, 4, 0, 3, 2], [0, 2, 2, 4])
    assert mi.segment_reduce(mi.take(values, order), offsets).tolist() == [18, 0, 9]
