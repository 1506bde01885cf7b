"""Inputs that steer a kernel onto a path of its own: narrow rows, transposes, dense keys."""

import itertools

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi

BY_WIDTH = (np.uint8, np.int16, np.float32, np.int64)


@pytest.fixture
def rng():
    return np.random.default_rng(8)


def same(ours, expected):
    np.testing.assert_array_equal(np.array(ours), expected)


def transposed(values):
    return mx.array(np.ascontiguousarray(values.swapaxes(-1, -2))).swapaxes(-1, -2)


@pytest.mark.parametrize("dtype", BY_WIDTH)
def test_transposed_operands(backend, rng, dtype):
    for shape in ((16, 16), (47, 17), (3, 37, 70), (33, 1100), (1100, 5)):
        x, y = rng.integers(0, 200, (2, *shape)).astype(dtype)
        mask = rng.random(shape) < 0.5
        same(mi.where(mask, transposed(x), y), np.where(mask, x, y))
        same(mi.where(transposed(mask), x, transposed(y)), np.where(mask, x, y))
        written = x.copy()
        written[1] = 7
        same(mi.index_put(transposed(x), [1], 7), written)


@pytest.mark.parametrize("dtype", BY_WIDTH)
def test_most_rows_of_a_transposed_table(backend, rng, dtype):
    table, ids = rng.integers(1, 200, (1301, 53)).astype(dtype), rng.integers(-9, 1310, (2, 700))
    expected = np.where((ids < 1301)[..., None], table[ids % 1301], 0)
    same(mi.take(transposed(table), ids, 0, mode="fill"), expected)
    same(mi.take(transposed(table)[:, ::-1], ids, 0, mode="fill"), expected[..., ::-1])


@pytest.mark.parametrize("dtype", BY_WIDTH)
def test_operands_broadcast_over_narrow_rows(backend, rng, dtype):
    for width in (2, 3, 9, 17, 40, 70):
        x, mask = rng.integers(0, 200, (2, 300, width)).astype(dtype), rng.random((300, 1)) < 0.5
        for y in (x[:, :, :1] + 1, x[:, :1] + 1):
            same(mi.where(mask, x, y), np.where(mask, x, y))
        same(mi.masked_select(x, mask), x[np.broadcast_to(mask, x.shape)])


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.int16])
def test_one_unusual_index_among_many(backend, rng, dtype):
    a, limits = np.arange(1, 1001, dtype=np.float32), np.iinfo(dtype)
    for unusual in {limits.min, limits.max, 1000, max(-1, limits.min), max(-1001, limits.min)}:
        indices = rng.integers(0, 1000, 13_000).astype(dtype)
        indices[5000] = unusual
        wide = indices.astype(np.int64)
        inside = (wide >= -1000) & (wide < 1000)
        same(mi.take(a, indices, mode="fill"), np.where(inside, a[wide % 1000], 0))
        counts = np.bincount(wide[inside] % 1000, minlength=1000)
        same(mi.index_add(a, indices, 1, mode="drop"), a + counts)


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
def test_a_hot_row_adds_in_float32(backend, rng, dtype):
    for slots, width in ((9000, 3), (9000, 37), (40, 150), (30_000, 20)):
        ids = np.where(rng.random(900) < 0.8, 5, rng.integers(0, slots, 900))
        values = rng.integers(-2, 3, (900, width)).astype(np.float32)
        expected = np.ones((slots, width), np.float32)
        np.add.at(expected, ids, values)
        result = mi.index_add(mx.ones((slots, width), dtype), ids, mx.array(values, dtype))
        same(result.astype(mx.float32), expected)


def best_first(values, largest):
    return np.argsort(-values if largest else values, axis=-1, kind="stable")


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint8])
def test_top_k_of_short_rows_with_ties_and_extremes(backend, rng, dtype):
    limits = np.iinfo(dtype)
    choices = np.array([limits.min, 1, 2, limits.max], dtype)
    for length, k, largest in itertools.product((1, 5, 16, 17, 100), (1, 2, 3, 8), (True, False)):
        ranks = rng.integers(0, rng.integers(1, 5, (37, 1)), (37, length))
        k = min(k, length)
        same(mi.top_k(choices[ranks], k, largest=largest)[1], best_first(ranks, largest)[:, :k])


@pytest.mark.parametrize(("rows", "length"), [(19, 1), (19, 9), (19, 100), (3, 3000), (2, 17_001)])
def test_argpartition_splits_as_a_stable_sort_at_every_kind_of_kth(backend, rng, rows, length):
    # The rows range from nearly all ties to few.
    values = rng.integers(0, np.geomspace(2, length + 1, rows)[:, None], (rows, length))
    stable = np.argsort(values, kind="stable")
    for kth in {0, 3 % length, 70 % length, length // 2, -4 % length, -70 % length, length - 1}:
        order = np.array(mi.argpartition(values.astype(np.float32), kth)).astype(np.int64)
        for side in (np.s_[:, :kth], np.s_[:, kth : kth + 1], np.s_[:, kth + 1 :]):
            same(np.sort(order[side]), np.sort(stable[side]))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int16, np.uint16, np.int32])
@pytest.mark.parametrize("centre", [-5000, 0, 5000])
def test_top_k_of_long_rows_on_either_side_of_zero(backend, rng, dtype, centre):
    values = (rng.integers(-2000, 2000, (2, 17_001)) + centre).astype(dtype)
    ranks = values.astype(np.float64)
    if np.issubdtype(dtype, np.floating):
        values[1, [900, 9000]], ranks[1, [900, 9000]] = (-np.nan, np.nan), np.inf
    same(mi.top_k(values, 20)[1], best_first(ranks, True)[:, :20])


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint64, np.float32])
def test_unique_of_a_dense_range(backend, rng, dtype):
    top = 100 if dtype == np.float32 else np.iinfo(dtype).max
    values = np.array([top - 3 * step for step in range(40)], dtype)[rng.integers(0, 40, 40_000)]
    options = {"return_index": True, "return_inverse": True, "return_counts": True}
    for ours, expected in zip(
        mi.unique(values, **options), np.unique(values, **options), strict=True
    ):
        same(ours, expected)


def test_unique_keeps_every_nan_when_there_is_nothing_else(backend):
    same(mi.unique(mx.full(5, mx.nan)), np.full(5, np.nan))


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_searchsorted_finds_every_gap(backend, rng, dtype):
    for length, side in itertools.product((*range(70), 127, 128, 1000), ("left", "right")):
        sequence = np.sort(rng.integers(0, length + 1, length)).astype(dtype)
        wanted = np.arange(-1, length + 2).astype(dtype)
        same(mi.searchsorted(sequence, wanted, side), np.searchsorted(sequence, wanted, side))


@pytest.mark.parametrize("width", [4, 7, 16, 33, 128])
def test_scans_down_narrow_rows(backend, rng, width):
    x = rng.integers(-3, 4, (2, 301, width)).astype(np.float32)
    seeds, gates = x[:, 0] + 1, rng.integers(-1, 2, x.shape).astype(np.float32)
    for reverse in (False, True):
        flip = np.s_[:, :: -1 if reverse else 1]
        sums = (x[flip].cumsum(1) + seeds[:, None])[flip]
        # Adding 0 gives an input that nobody holds, which is scanned in place.
        same(mi.cumsum(mx.array(x) + 0, 1, reverse=reverse, initial=seeds), sums)
        same(mi.cumsum(x, 1, reverse=reverse, initial=seeds, inclusive=False), sums - x)
        states = [seeds]
        for gate, step in zip(gates[flip].swapaxes(0, 1), x[flip].swapaxes(0, 1), strict=True):
            states.append(gate * states[-1] + step)
        same(
            mi.linear_scan(gates, x, 1, initial=seeds, reverse=reverse),
            np.stack(states[1:], 1)[flip],
        )


@pytest.mark.parametrize("length", [1, 3, 48, 64, 65, 256])
def test_many_short_lines(backend, rng, length):
    x = rng.integers(-3, 4, (1100, length)).astype(np.float32)
    same(mi.masked_count(x, -1), np.count_nonzero(x, -1))
    same(mi.masked_count(transposed(x > 0), -1), np.count_nonzero(x > 0, -1))
    parts, offsets = np.split(x, [0, length // 3], 1), [0, 0, length // 3, length]
    sums = np.stack([part.sum(1) for part in parts], 1)
    same(mi.segment_reduce(x, offsets, axis=1), sums)
    kept = np.arange(length) % 2 == 0
    same(
        mi.segment_reduce(x, [0, length], axis=1, mask=kept, initial=5)[:, 0], x[:, kept].sum(1) + 5
    )
    shares = np.hstack([np.exp(part) / np.exp(part).sum(1, keepdims=True) for part in parts])
    np.testing.assert_allclose(mi.segment_softmax(x, offsets, axis=1), shares, rtol=1e-5)


def test_the_first_bad_row_among_many_short_ones(backend):
    logits = np.zeros((9000, 5), np.float32)
    logits[[7001, 8500], 2] = np.nan
    with pytest.raises(ValueError, match="row 7001 "):
        mi.eval(mi.sample(logits))
