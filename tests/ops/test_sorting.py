"""sort, argsort, partition, isin and unique_consecutive, on each path of their kernels."""

import itertools

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support.arrays import BFLOAT16, to_mx, to_np
from tests.support.backends import has_float64
from tests.support.tuning import LANES, around, tuning
from tests.table import ordering

# The longest row that one threadgroup sorts.
TILE = 2048


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def check_sorts(a, axis=-1):
    for descending in (False, True):
        order = ordering.argsort(a, axis, descending=descending)
        np.testing.assert_array_equal(mi.argsort(to_mx(a), axis, descending=descending), order)
        values = to_np(mi.sort(to_mx(a), axis, descending=descending))
        assert values.tobytes() == np.take_along_axis(a, order, axis).tobytes()


def kinds_of_rows(rng, shape):
    """Keys that fit beside a position, that tie in their leading bits a little, and a lot."""
    scores = rng.standard_normal(shape).astype(np.float32)
    yield from (scores, scores.astype(BFLOAT16), rng.integers(0, 9, shape, np.uint8))
    yield rng.integers(-(2**63), 2**63, shape)
    for dtype in (np.int32, np.uint64):
        crowded = rng.integers(0, 1000, shape, dtype)
        crowded[..., shape[-1] // 2] = np.iinfo(dtype).max
        yield crowded
    specials = np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1e-45], np.float32)
    yield np.where(scores > 0, rng.choice(specials, shape), scores)


def test_rows_of_every_short_length(cpu, rng):
    for length in range(1, 140):
        check_sorts(rng.integers(-length, length, (19, length), np.int32))


def test_rows_in_a_network_or_one_by_one(cpu, rng):
    per_lane = tuning.kMaxNetworkLengthPerLane
    shapes = [(17, length) for length in around(*(per_lane * lanes for lanes in LANES))]
    for shape in (*shapes, *((2, length) for length in around(2 * per_lane)), (700, 3)):
        for a in kinds_of_rows(rng, shape):
            check_sorts(a)


def test_one_row_in_a_network_or_split_first(cpu, rng):
    longest = (tuning.kMaxNetworkVectors * lanes for lanes in LANES)
    for length in (*range(65, 1400, 19), *around(*longest), 20_011):
        a = rng.integers(-(2**31), 2**31, length, np.int32)
        a[::7] = 2**31 - 1  # as in the network's padding
        np.testing.assert_array_equal(mi.sort(to_mx(a)), np.sort(a))


def hard_rows(rng, length):
    """For a quicksort: in order, in a pattern that evenly spaced samples miss, and mostly tied."""
    scores = rng.standard_normal(length).astype(np.float32)
    yield from (scores, np.sort(scores), -np.sort(scores), scores.astype(BFLOAT16))
    yield np.resize(scores[: length // tuning.kMaxPivotSamples], length)
    ids = rng.integers(0, 2**32, length, np.uint32)
    yield from (np.where(scores < 2, tie, ids) for tie in np.uint32([0, 2**31, 2**32 - 1]))


def test_rows_that_are_hard_to_split(cpu, rng):
    for a in hard_rows(rng, 40_000):
        check_sorts(a)


def test_a_long_row_partitioned(cpu, rng):
    for a, kth in itertools.product(hard_rows(rng, 40_000), (400, 20_001, -999)):
        values, expected = (np.float64(v) for v in (to_np(mi.partition(to_mx(a), kth)), a))
        assert (values[:kth] <= values[kth]).all() and (values[kth:] >= values[kth]).all()
        np.testing.assert_array_equal(np.sort(values), np.sort(expected))


def test_a_long_row_shared_among_threads(cpu, rng):
    for a in kinds_of_rows(rng, (4 * tuning.kCostPerThread // tuning.kReadKeyCost + 5,)):
        check_sorts(a)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.uint32, np.float32])
def test_values_written_a_run_at_a_time(cpu, rng, dtype):
    # Most bins are empty, and neighbouring floats have neighbouring keys.
    steps = np.array([0, 1, 5, 99], f"u{np.dtype(dtype).itemsize}")
    choices = (np.ones(1, dtype).view(steps.dtype) + steps).view(dtype)
    for length in (*around(100 * tuning.kMinKeysPerFilledBin), 200_000):
        check_sorts(rng.choice(choices, length))


@pytest.mark.parametrize(
    "shape", [(70, 1), (300, 8), (9, 100), (3, 1025), *((1, n) for n in around(TILE))]
)
def test_rows_in_a_threadgroup_or_by_radix(backend, rng, shape):
    for a in kinds_of_rows(rng, shape):
        check_sorts(a)


@pytest.mark.parametrize(("tokens", "experts", "chosen"), [(1, 256, 8), (4096, 128, 8)])
def test_a_router_sorts_as_mlx_does(cpu, tokens, experts, chosen):
    gates = mx.random.normal((tokens, experts), key=mx.random.key(0)).astype(mx.bfloat16)
    assert mx.array_equal(mi.argsort(gates), mx.argsort(gates))
    ids = mi.argsort(gates, descending=True)[:, :chosen].flatten()
    order = mi.argsort(ids)
    assert mx.array_equal(order, mx.argsort(ids))
    assert mx.array_equal(mi.argsort(order), mx.argsort(order))


def test_derivatives_follow_the_stable_order(backend, rng):
    a = mx.array(rng.integers(0, 4, (9, 5)), mx.float32)
    weights = mx.arange(45.0).reshape(9, 5)
    for function, order in (
        (lambda x: mi.partition(x, 3, 0), mi.argsort(a, 0)),
        (lambda x: mi.sort(x, 0, descending=True), mi.argsort(a, 0, descending=True)),
    ):
        (values,), (gradient,) = mx.vjp(function, [a], [weights])
        assert mx.array_equal(values, mx.take_along_axis(a, order, 0))
        assert mx.array_equal(mx.take_along_axis(gradient, order, 0), weights)
        tangent = mx.jvp(function, [a], [weights])[1][0]
        assert mx.array_equal(tangent, mx.take_along_axis(weights, order, 0))


@pytest.mark.parametrize(
    ("kth", "is_near"), [(0, True), (64, True), (65, False), (-65, False), (-9, True), (8191, True)]
)
def test_only_a_gpu_sorts_to_partition_and_not_near_an_end(backend, rng, kth, is_near):
    ranks = mx.array(rng.permutation(8192), mx.float32)
    # Each value is its own cotangent, so the gradient is the input again.
    (values,), (gradient,) = mx.vjp(
        lambda x: mi.partition(x, kth), [ranks], [mi.partition(ranks, kth)]
    )
    place, values = kth % 8192, np.array(values)
    assert values[place] == place and (values[:place] < place).all()
    assert mx.array_equal(gradient, ranks)
    tangent = mx.jvp(lambda x: mi.partition(x, kth), [ranks], [ranks])[1][0]
    np.testing.assert_array_equal(tangent, values)
    is_on_gpu = not has_float64(backend)
    assert (values == np.arange(8192)).all() == (is_on_gpu and not is_near)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_isin_by_a_table_or_by_searching(cpu, rng, dtype):
    size, count = 3000, 40
    limits = np.iinfo(dtype)
    for span, lowest in itertools.product(
        around(tuning.kMaxMembershipBytesPerElement * (size + count)), (limits.min + 9, -7)
    ):
        candidates = lowest + np.append(rng.integers(0, span, count - 2), [0, span]).astype(dtype)
        a = rng.choice(candidates, size) + rng.integers(-1, 2, size, dtype)
        a[:2] = limits.min, limits.max
        np.testing.assert_array_equal(mi.isin(to_mx(a), to_mx(candidates)), np.isin(a, candidates))


@pytest.mark.parametrize(
    ("a", "candidates", "expected"),
    [
        (mx.array([2**24, 2**24 + 1]), mx.array([2.0**24]), [True, False]),
        (mx.array([2.0**24, 0.5, mx.nan]), mx.array([2**24 + 1, 0]), [False] * 3),
        (mx.array([255, 44], mx.uint8), [-1, 300], [False, False]),
        (np.array([2**64 - 1, 3], np.uint64), mx.array([-1, 3]), [False, True]),
        (mx.array([0.2, -0.0, mx.nan]), [0.2, 0, mx.nan], [True, True, False]),
        (mx.array([1, 2]), mx.array([1.5, 2.0]), [False, True]),
        (mx.array([1, 2]), {2, 7}, [False, True]),
        (mx.array([1, 2]), 1, [True, False]),
        (mx.array([1, 2]), [], [False, False]),
    ],
)
def test_isin_compares_exactly(backend, a, candidates, expected):
    assert mi.isin(a, candidates).tolist() == expected


def test_isin_keeps_all_64_bits_of_python_floats():
    assert mi.isin(mx.array([1, 2**24 + 1, 2**24]), [1.5, 2.0**24 + 1]).tolist() == [0, 1, 0]


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.int64, np.complex64])
def test_runs_across_blocks(backend, rng, dtype):
    choices = [0, -1, 1] if np.issubdtype(dtype, np.integer) else [0.0, -0.0, 1, np.nan]
    a = np.repeat(rng.choice(choices, 3 * tuning.kBlock), 2).astype(dtype)
    for part in (np.s_[:], np.s_[1:], np.s_[::-3]):
        starts = np.append(True, a[part][1:] != a[part][:-1])
        inverse = mi.unique_consecutive(mx.array(a)[part], return_inverse=True)[1]
        np.testing.assert_array_equal(inverse, starts.cumsum() - 1)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_unique_consecutive_agrees_with_pytorch(rng, axis):
    torch = pytest.importorskip("torch")
    a = rng.choice(np.float32([0, 1, np.nan]), (40, 2), p=[0.7, 0.25, 0.05])
    expected = torch.unique_consecutive(torch.from_numpy(a), True, True, axis)
    for ours, theirs in zip(mi.unique_consecutive(a, True, True, axis), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)
