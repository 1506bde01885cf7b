"""Groups and per-head bags, on each path of their kernels and on awkward values."""

import io

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support.arrays import BFLOAT16, FLOAT32, FLOAT64, INT32, lazy, to_mx, to_np, widen
from tests.support.tuning import around, tuning
from tests.table import BY_NAME
from tests.table.checks import assert_close, check
from tests.table.record import Call

REDUCE, SOFTMAX, BAG = (BY_NAME[op] for op in ("group_reduce", "group_softmax", "embedding_bag"))
INF, NAN = np.inf, np.nan


@pytest.fixture
def rng():
    return np.random.default_rng(3)


def check_softmax_gradient(x, ids, groups, cotangent):
    (shares,), (gradient,) = mx.vjp(
        lambda x: mi.group_softmax(x, ids, groups, mode="drop"), [to_mx(x)], [to_mx(cotangent)]
    )
    y, v = widen(to_np(shares)), widen(cotangent)
    means = REDUCE.reference(y * v, ids, groups, mode="drop")[np.maximum(ids, 0)]
    assert_close(to_np(gradient), (y * (v - means)).astype(x.dtype), floor=abs(y * v).max())


def check_all(rng, shape, groups, dtype=FLOAT32, order=lambda ids: ids):
    """Whole numbers tie often. A few entries are in no group."""
    x = rng.integers(-9, 10, shape).astype(dtype)
    ids = order(rng.integers(groups, size=len(x), dtype=INT32))
    ids[: len(x) // 3 : 101] = -1
    check(REDUCE, Call(x, ids, groups, "logsumexp", mode="drop"))
    check(REDUCE, Call(x, ids, groups, "min", return_indices=True, mode="drop"))
    check(SOFTMAX, Call(x, ids, groups, mode="drop"))
    check_softmax_gradient(x, ids, groups, rng.standard_normal(shape).astype(dtype))


@pytest.mark.parametrize("order", [lambda ids: ids, np.sort], ids=["shuffled", "sorted"])
def test_every_width_of_a_table(cpu, rng, order):
    for columns in (1, 2, 3, 4, 5, 8, 9, 17, *around(tuning.kMaxPeakColumns)):
        check_all(rng, (3 * tuning.kPeakBlock // columns, columns), 7, order=order)


@pytest.mark.parametrize("divided", ["entries", "groups"])
def test_threads_divide_the_entries_or_the_groups(cpu, rng, divided):
    """Small groups leave no room for a second table."""
    size = 500 if divided == "entries" else tuning.kMinShareToTableForElements
    for columns, dtype in ((1, FLOAT32), (5, BFLOAT16), (2, FLOAT64)):
        entries = 2 * tuning.kMinShareElements // columns + 9
        check_all(rng, (entries, columns), entries // size, dtype)


def test_one_outlier_makes_a_softmax_find_its_maxima(cpu, rng):
    limit, ids = tuning.kMaxUnshiftedLogit, np.arange(2 * tuning.kPeakBlock, dtype=INT32) % 5
    for outlier in (limit, -limit, limit + 1, 100, -100, 1e30):
        x = np.where(rng.random(len(ids)) < 0.5, limit, -INF).astype(FLOAT32)
        x[-1], ids[-1] = outlier, 5
        check(SOFTMAX, Call(x, ids, 6))


def test_softmax_and_logsumexp_of_any_magnitude(backend):
    groups = [[3e38, 3e38, -3e38], [-3e38] * 2, [-1e4, -1e4 - 1], [-INF, 0], [-INF] * 2, [1e-30]]
    groups += [[INF, 1, -INF], [INF, INF], [NAN, 1], [NAN, INF], [-INF, NAN]]
    x = np.concatenate(groups).astype(FLOAT32)[::-1].copy()
    ids = np.repeat(np.arange(len(groups)), list(map(len, groups)))[::-1].copy()
    check(SOFTMAX, Call(x, ids))
    check(REDUCE, Call(x, ids, len(groups) + 1, "logsumexp"))
    assert mi.group_reduce(x, ids, reduce="logsumexp")[5].item() == np.float32(1e-30)


def test_tiny_weights_add_up_in_a_large_group(backend):
    """Each is far below the rounding of a float32 sum that holds the maximum's."""
    x, ids = np.full(2**16, -20, FLOAT32), np.zeros(2**16, INT32)
    x[0], others = 0, (len(x) - 1) * np.exp(-20)
    assert mi.group_reduce(x, ids, 1, "logsumexp").item() == pytest.approx(others, rel=1e-3)
    assert mi.group_softmax(x, ids, 1)[0].item() == pytest.approx(1 / (1 + others), rel=2e-7)


@pytest.mark.parametrize("scale", [0, 1e-30, 1e37])
def test_the_gradient_of_a_softmax_at_any_scale(backend, rng, scale):
    x, cotangent = rng.standard_normal((2, 300, 2), FLOAT32)
    check_softmax_gradient(x, rng.integers(-1, 4, 300), 4, cotangent * np.float32(scale))


@pytest.mark.parametrize(("reduce", "sign"), [("max", 1), ("min", -1)])
def test_which_entry_wins(backend, reduce, sign):
    """The first tie, the first NaN, an entry that equals the identity, and none."""
    x = sign * mx.array([1, 2, 2, -0.0, 0.0, INF, NAN, NAN, -INF])
    ids, offsets = [0, 0, 0, 1, 1, 2, 2, 2, 3], [0, 3, 5, 8, 9, 9]
    for initial, expected in ((None, [1, 3, 6, 8, -1]), (2 * sign, [1, -1, 6, -1, -1])):
        options = {"reduce": reduce, "initial": initial, "return_indices": True}
        assert mi.group_reduce(x, ids, 5, **options)[1].tolist() == expected
        assert mi.segment_reduce(x, offsets, **options)[1].tolist() == expected


@pytest.mark.parametrize("return_indices", [False, True])
def test_ties_share_a_gradient_even_at_the_identity(backend, return_indices):
    def maxima(x):
        result = mi.group_reduce(x, [0, 1, 0, 1], 2, "max", return_indices=return_indices)
        return result[0] if return_indices else result

    gradient = mx.vjp(maxima, [mx.array([3, -INF, 3, -INF])], [mx.ones(2)])[1][0]
    assert gradient.tolist() == [0.5] * 4


def test_the_gradient_of_logsumexp_keeps_its_digits_far_from_zero(backend):
    def total(x):
        return mi.group_reduce(x, [0, 0, 1, 1, 2], 4, "logsumexp")[:2].sum()

    gradient = mx.grad(total)(mx.array([1e7, 1e7, -INF, 2, -INF]))
    assert gradient.tolist() == [0.5, 0.5, 0, 1, 0]


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_half_precision_accumulates_in_float32(backend, dtype):
    x, ids = mx.full((3000, 4), 64, dtype), mx.zeros(3000, mx.int32)
    assert mi.group_reduce(x, ids, 1, "mean").tolist() == [[64] * 4]
    assert mi.group_reduce(x / 64, ids, 1)[0, 0] == mx.array(3000, dtype)


def test_integers_give_float32_exponentials(backend):
    assert mi.group_softmax([3, 7, 3], [1, 0, 1]).tolist() == [0.5, 1, 0.5]
    assert mi.group_reduce([3], [0], reduce="logsumexp", initial=0.5).dtype == mx.float32


def bag_by_head(rng, heads, dims, dtype=FLOAT32, count=40):
    table = rng.integers(-2, 3, (9, heads, dims)).astype(dtype)
    weights = rng.integers(-2, 3, (count, heads)).astype(dtype)
    ids, offsets = rng.integers(-1, 9, count), np.array([1, 4, 4, count])
    return Call(table, ids, offsets, weights=weights, mode="drop")


def test_heads_joined_into_one_row_or_taken_in_turn(cpu, rng):
    shapes = [(2, 2), (3, 5), (8, 8), (5, 27), (4, 1), (1, 4)]
    shapes += [(heads, 2) for heads in around(tuning.kMaxJoinedHeads)]
    shapes += [(2, dims) for dims in around(tuning.kBlock // 2)]
    for heads, dims in shapes:
        check(BAG, bag_by_head(rng, heads, dims))
    for dtype in (FLOAT32, BFLOAT16):
        call = bag_by_head(rng, 3, 6, dtype, count=2 * tuning.kBlock + 300)
        check(BAG, call.with_options(reduce="mean"))
        check(BAG, call, lambda x: to_mx(x.T.copy()).T if x.ndim == 2 else to_mx(x))


def test_an_infinite_weight_stays_in_its_head(backend, rng):
    call = bag_by_head(rng, 3, 5)
    call.args[1][2], call.kwargs["weights"][2, 1] = 0, INF
    check(BAG, call)


@pytest.mark.parametrize("dims", [0, 3, tuning.kBlock + 5])
def test_the_gradient_of_weights_by_head(backend, rng, dims):
    call = bag_by_head(rng, 2, dims, count=tuning.kRowDotEntries + 3)
    (table, ids, offsets), weights = call.args, call.kwargs["weights"]
    cotangent = rng.integers(-2, 3, (3, 2, dims)).astype(FLOAT32)
    _, (gradient,) = mx.vjp(
        lambda w: mi.embedding_bag(table, ids, offsets, weights=w, mode="drop"),
        [to_mx(weights)],
        [to_mx(cotangent)],
    )
    bags = np.searchsorted(offsets, np.arange(len(ids)), "right") - 1
    expected = (table[ids] * cotangent[bags]).sum(-1) * ((ids >= 0) & (bags >= 0))[:, None]
    np.testing.assert_array_equal(gradient, expected)


def test_the_gradient_of_weights_alone_finds_a_bad_id(backend):
    def total(weights):
        return mi.embedding_bag(mx.ones((3, 2, 4)), lazy([0, 3]), [0, 2], weights=weights).sum()

    with pytest.raises(IndexError, match=r"\[embedding_bag\] index 3 \(at position 1\)"):
        mx.eval(mx.grad(total)(mx.ones((2, 2))))


def test_the_gradient_of_a_softmax_finds_a_bad_id(backend):
    gradient = mx.grad(lambda x: mi.group_softmax(x, lazy([0, 2]), 2)[0])
    with pytest.raises(IndexError, match=r"\[group_softmax\] index 2 \(at position 1\)"):
        mx.eval(gradient(mx.ones(2)))
    mi.check()


@pytest.mark.parametrize("shift", [0, 60, -60, 1000])
@pytest.mark.parametrize("scale", [1, 0, 1e-25, 1e25, INF])
def test_the_gradient_of_a_logsumexp_is_one_scaled_softmax(backend, rng, shift, scale):
    """A scale over its group's sum may be out of range, and an entry with no share gets nothing."""
    ids, x = np.arange(60) % 6 - 1, (rng.integers(-3, 4, (60, 3)) + shift).astype(FLOAT32)
    x[:6] = -INF
    cotangent = (rng.integers(1, 9, (6, 3)) * scale).astype(FLOAT32)
    gradient = mx.vjp(
        lambda x: mi.group_reduce(x, ids, 6, "logsumexp", mode="drop"),
        [mx.array(x)],
        [mx.array(cotangent)],
    )[1][0]
    mx.export_to_dot(graph := io.StringIO(), gradient)
    assert "Multiply" not in graph.getvalue()
    weights = np.exp(x.astype(FLOAT64) - shift).reshape(10, 6, 3)
    shares = (weights / weights.sum(0)).reshape(60, 3) * (ids >= 0)[:, None]
    expected = shares * np.where(shares > 0, cotangent[ids], 0)
    np.testing.assert_allclose(gradient, expected, rtol=1e-6)
