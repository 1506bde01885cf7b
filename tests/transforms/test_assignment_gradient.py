"""The gradients of an assignment of elements, which the Withdraw primitive gives together."""

import io

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support.tuning import tuning


def is_fused(arrays):
    graph = io.StringIO()
    mx.export_to_dot(graph, *arrays)
    return "mlx_indexing.Withdraw" in graph.getvalue()


def pulled_back(cotangent, ids, axis):
    def put(a, values):
        return mi.put_along_axis(a, ids, values, axis, mode="drop")

    shape = list(cotangent.shape)
    shape[axis] = ids.shape[axis]
    primals = [mx.zeros_like(cotangent), mx.zeros(shape, cotangent.dtype)]
    return mx.vjp(put, primals, [cotangent])[1]


def reference(cotangent, ids, axis):
    """A last slot takes the updates that are dropped."""
    size, ids = cotangent.shape[axis], np.moveaxis(ids, axis, 0)
    rest = np.moveaxis(cotangent, axis, 0)
    rest = np.concatenate([rest, np.zeros_like(rest[:1])])
    taken, others = np.zeros((len(ids), *rest.shape[1:]), rest.dtype), np.indices(rest.shape[1:])
    for i in reversed(range(len(ids))):
        slots = (np.minimum(ids[i], size), *others)
        taken[i], rest[slots] = rest[slots], 0
    return np.moveaxis(rest[:size], 0, axis), np.moveaxis(taken, 0, axis)


def check(shape, index_shape, axis, beyond, dtype=np.float32):
    rng = np.random.default_rng(3)
    cotangent = rng.choice([1, 2, 3, -5, np.inf], shape).astype(dtype)
    ids = rng.integers(0, shape[axis] + beyond, index_shape)
    gradients = pulled_back(mx.array(cotangent), mx.array(ids), axis)
    assert is_fused(gradients)
    for got, expected in zip(gradients, reference(cotangent, ids, axis), strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("beyond", [0, 2])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.complex64])
def test_the_last_of_duplicates_gets_the_gradient(backend, dtype, beyond):
    check((5, 7), (5, 300), 1, beyond, dtype)
    check((7, 5), (9, 5), 0, beyond, dtype)
    check((7, 5), (9, 1), 0, beyond, dtype)
    check((5, 7), (1, 9), 1, beyond, dtype)
    check((5, 7), (5, 0), 1, beyond, dtype)


@pytest.mark.parametrize("beyond", [0, 2])
def test_duplicates_in_other_tiles_and_threads(cpu, beyond):
    long = 3 * tuning.kMaxTileEntries + 9
    check((3, 5000), (3, long), 1, beyond)
    check((500, 300), (900, 300), 0, beyond)
    check((300, 900), (300, 500), 1, beyond)
    check((9, tuning.kMaxTileColumns + 9), (20, 1), 0, beyond)


def test_values_that_broadcast_the_indices_are_not_fused(backend):
    def put(values):
        return mi.put_along_axis(mx.zeros(3), [1], values, 0)

    gradients = mx.vjp(put, [mx.zeros(4)], [mx.array([5.0, 6.0, 7.0])])[1]
    assert not is_fused(gradients)
    assert gradients[0].tolist() == [0, 0, 0, 6]


def test_a_batch_of_indices_shares_one_cotangent(backend):
    cotangent, ids = np.arange(1, 7, dtype=np.float32).reshape(2, 3), np.arange(24) ** 2 % 3
    batch = ids.reshape(3, 2, 4)
    gradients = mx.vmap(lambda i: pulled_back(mx.array(cotangent), i, 1))(mx.array(batch))
    assert is_fused(gradients)
    for k, one in enumerate(batch):
        for got, expected in zip(gradients, reference(cotangent, one, 1), strict=True):
            np.testing.assert_array_equal(got[k], expected)


def test_the_gradients_can_be_differentiated_both_ways(backend):
    ids, a, values = mx.array([2, 0, 2]), mx.array([1.0, 2.0, 3.0]), mx.array([4.0, 5.0, 6.0])

    def gradients(cotangent):
        return pulled_back(cotangent, ids, 0)

    assert mx.vjp(gradients, [a], [a, values])[1][0].tolist() == [5, 2, 6]
    assert [t.tolist() for t in mx.jvp(gradients, [a], [values])[1]] == [[0, 5, 0], [0, 4, 6]]
