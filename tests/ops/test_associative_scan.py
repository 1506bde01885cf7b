"""The scan by any function: trees, functions that do not commute, and its depth."""

import itertools
import math
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi


@pytest.mark.parametrize("reverse", [False, True])
def test_products_of_matrices_at_every_short_length(reverse):
    rng = np.random.default_rng(0)
    order = slice(None, None, -1 if reverse else 1)
    for length in range(1, 20):
        # Permutations multiply exactly.
        matrices = np.eye(4, dtype=np.float32)[[rng.permutation(4) for _ in range(length)]]
        expected = list(itertools.accumulate(matrices[order], np.matmul))[order]
        ours = mi.associative_scan(mx.matmul, matrices, reverse=reverse)
        np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize("length", [0, 1, 2, 3, 1023, 1024, 100_001])
def test_depth_and_work(length):
    pairs = []

    def add(earlier, later):
        pairs.append(len(earlier))
        return earlier + later

    sums = mi.associative_scan(add, mx.ones(length, mx.int32))
    np.testing.assert_array_equal(sums, np.arange(1, length + 1))
    assert len(pairs) <= 2 * math.log2(length or 1)
    assert sum(pairs) < 2 * (length or 1)


class Extremes(NamedTuple):
    low: mx.array
    high: mx.array


def test_a_function_that_returns_numpy_arrays():
    assert mi.associative_scan(np.add, np.ones(3)).tolist() == [1, 2, 3]


def test_a_tree_keeps_its_form():
    def combine(earlier, later):
        (low, high), (next_low, next_high) = earlier["extremes"], later["extremes"]
        return {
            "rows": [earlier["rows"][0] + later["rows"][0], None],
            "extremes": Extremes(mx.minimum(low, next_low), mx.maximum(high, next_high)),
        }

    values = [2, 1, 3]
    tree = {"extremes": Extremes(values, np.array(values)), "rows": [mx.ones((3, 2)), None]}
    result = mi.associative_scan(combine, tree)
    assert result["extremes"].low.tolist() == [2, 1, 1]
    assert result["extremes"].high.tolist() == [2, 2, 3]
    assert result["rows"][0].tolist() == [[1, 1], [2, 2], [3, 3]]
    assert result["rows"][1] is None


@pytest.mark.parametrize("dtype", [mx.bool_, mx.uint64, mx.bfloat16, mx.complex64], ids=str)
def test_any_dtype(dtype):
    values = mx.array([0, 1, 0, 2, 1]).astype(dtype)
    result = mi.associative_scan(mx.add, values)
    assert result.dtype == dtype
    assert result.tolist() == mx.array([0, 1, 1, 3, 4]).astype(dtype).tolist()


def test_its_function_runs_on_the_given_stream():
    stream, seen = mx.new_stream(mx.cpu), set()

    def add(earlier, later):
        seen.add(mx.default_stream(mx.default_device()) == stream)
        return earlier + later

    assert mi.associative_scan(add, [1, 2, 3], stream=stream).tolist() == [1, 3, 6]
    assert seen == {True}
    local = mx.new_thread_local_stream(mx.cpu)
    assert mi.associative_scan(mx.add, [1, 2], stream=local).tolist() == [1, 3]


def test_it_agrees_with_jax():
    lax = pytest.importorskip("jax.lax")

    def compose(earlier, later):
        return earlier[0] * later[0], later[0] * earlier[1] + later[1]

    elems = tuple(np.random.default_rng(0).random((2, 3, 11), np.float32))
    options = {"axis": 1, "reverse": True}
    ours, expected = (m.associative_scan(compose, elems, **options) for m in (mi, lax))
    np.testing.assert_allclose(np.array(ours), np.array(expected), rtol=1e-6)
