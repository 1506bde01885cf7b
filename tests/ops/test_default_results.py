"""Results that need no option to be usable."""

import math

import mlx.core as mx
import pytest

import mlx_indexing as mi

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize(("reduce", "infinity"), [("max", -math.inf), ("min", math.inf)])
def test_an_empty_bag_gives_zero_and_an_infinite_row_stays(reduce, infinity):
    def bags(table, **options):
        return mi.embedding_bag(table, [0, 1, -1], [0, 0, 1, 2, 3], reduce, mode="drop", **options)

    table = mx.array([[-2.0], [infinity]])
    assert bags(table).tolist() == [[0], [-2], [infinity], [0]]
    assert bags(table, fill_value=7).tolist() == [[0], [-2], [infinity], [7]]
    assert mx.grad(lambda x: bags(x).sum())(mx.array([[-2.0], [3.0]])).tolist() == [[1], [1]]


@pytest.mark.parametrize("dtype", [mx.bool_, mx.uint8, mx.int8, mx.uint16, mx.int16], ids=str)
def test_bincount_widens_as_sum_does(dtype):
    weights = mx.full(3, True if dtype == mx.bool_ else mx.iinfo(dtype).max, dtype)
    bins, total = mi.bincount([0, 0, 0], weights), weights.sum()
    assert (bins.dtype, bins.item()) == (total.dtype, total.item())


def test_an_array_broadcasts_to_its_mask():
    a, mask = mx.array([1, 2]), [[True, False], [True, True]]
    assert mi.masked_fill(a, mask, 0).tolist() == [[0, 2], [0, 0]]
    assert mi.masked_scatter(a, mask, [7, 8, 9]).tolist() == [[7, 2], [8, 9]]
    assert mi.masked_scatter(a, mask, [7, 8], mode="wrap").tolist() == [[7, 2], [8, 7]]
