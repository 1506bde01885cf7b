"""Inputs that stock MLX, or code written on it, gets wrong."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support.arrays import lazy, to_mx

pytestmark = pytest.mark.usefixtures("backend")
computed_or_lazy = pytest.mark.parametrize("place", [to_mx, lazy], ids=["computed", "lazy"])


@computed_or_lazy
@pytest.mark.parametrize("index", [7, 2**30])
def test_take_past_the_end(place, index):
    with pytest.raises(IndexError, match=f"index {index} "):
        mi.eval(mi.take(mx.arange(5), place([index])))


@computed_or_lazy
def test_put_past_the_end_of_a_row(place):
    with pytest.raises(IndexError, match="index 3 "):
        mi.eval(mi.put_along_axis(mx.zeros((2, 3)), place([[3], [0]]), mx.array(1.0), axis=1))


@computed_or_lazy
def test_a_cache_write_that_runs_off_its_row(place):
    cache, keys = mx.zeros((2, 4)), mx.ones((2, 2))
    with pytest.raises(IndexError, match=r"^\[slice_assign\]"):
        mi.eval(mi.slice_assign(cache, keys, place([3, 2]), axis=1))
    written = mi.slice_assign(cache, keys, place([3, 2]), axis=1, mode="drop")
    assert written.tolist() == [[0, 0, 0, 1], [0, 0, 1, 1]]


def test_cumsum_of_3000_float16_ones():
    assert mi.cumsum(mx.ones(3000, mx.float16))[-1].item() == 3000


def test_1000_bfloat16_ones_added_to_one_slot():
    total = mi.index_add(mx.zeros(2, mx.bfloat16), [1] * 1000, mx.ones(1000, mx.bfloat16))
    assert total.tolist() == [0, 1000]


def test_float32_cumsum_of_a_million_tenths():
    assert mi.cumsum(mx.full(10**6, 0.1))[-1].item() == pytest.approx(1e5, rel=1e-5)


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (lambda x: mi.cumprod(x), [1, 21, 263]),
        (lambda x: mi.cummax(x), [1, 1, 100]),
        (lambda x: mi.index_add(x, [0, 0, 2], x), [12, 10, 200]),
    ],
    ids=["cumprod", "cummax", "index_add"],
)
def test_jvp(function, wanted):
    _, (tangent,) = mx.jvp(function, [mx.array([2.0, 1, 3])], [mx.array([1.0, 10, 100])])
    assert tangent.tolist() == wanted


def test_group_min_without_the_old_value():
    least = mi.index_reduce(mx.zeros(2), [0, 0], mx.array([3.0, 4]), 0, "min", include_self=False)
    assert least.tolist() == [3, 0]


def test_group_softmax_of_very_negative_scores():
    weights = mi.segment_softmax(mx.array([-60.0, -61, 0]), [0, 2, 3])
    assert weights.tolist() == pytest.approx([0.731, 0.269, 1], abs=1e-3)


def test_bfloat16_group_mean_of_2000_ones():
    ones, ids, empty = (
        mx.ones(2000, mx.bfloat16),
        mx.zeros(2000, mx.int32),
        mx.zeros(1, mx.bfloat16),
    )
    assert mi.index_reduce(empty, ids, ones, reduce="mean", include_self=False).item() == 1
    assert mi.segment_reduce(ones, [0, 2000], "mean").item() == 1
    assert mi.embedding_bag(ones[:, None], ids, [0, 2000], "mean").item() == 1


@computed_or_lazy
def test_a_padding_id_in_a_grouped_sum(place):
    ids, values = place([0, -1, 1]), mx.array([1.0, 10, 100])
    total = mi.index_add(mx.zeros(2), ids, values, mode="drop", wrap_negative=False)
    assert total.tolist() == [1, 100]


def test_gradient_of_a_scatter_product():
    def product(a, values):
        return mi.scatter_reduce(a, mx.array([0, 0, 1, 1]), values, reduce="prod").sum()

    gradients = mx.grad(product, (0, 1))(mx.array([2.0, 3]), mx.array([4.0, 5, 0, 7]))
    assert [g.tolist() for g in gradients] == [[20, 0], [10, 8, 21, 0]]


@pytest.mark.parametrize(
    "choose",
    [
        lambda scores: mx.argsort(-scores)[:2],
        lambda scores: mi.top_k(scores, 2)[1],
        lambda scores: mi.argpartition(-scores, 1)[:2],
        lambda scores: mi.nonzero(scores > 2, size=2)[0],
    ],
    ids=["argsort", "top_k", "argpartition", "nonzero"],
)
def test_gradient_through_indices_chosen_from_trainable_scores(choose):
    def loss(scores):
        return (mi.take_along_axis(scores, choose(scores)) ** 2).sum()

    np.testing.assert_array_equal(mx.grad(loss)(mx.array([1.0, 4, 2, 3])), [0, 8, 0, 6])
