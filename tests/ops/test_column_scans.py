"""Scans down columns: in overlapping vectors, in pieces, in parts, transposed, and in pairs."""

import itertools

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support.tuning import around, tuning

# Below a vector, between vectors, the widest that are cut into parts, and two pieces.
WIDTHS = (2, 5, 17, 129, tuning.kBlock - 1, tuning.kBlock + 161)


@pytest.fixture
def rng():
    return np.random.default_rng(3)


def in_parts(width):
    """The shape of an array whose axis is cut into parts, of which the last is ragged."""
    return max(tuning.kMinChunkedScanLength // width, tuning.kMinStepsForScanParts) + 3, width


def same(ours, expected):
    np.testing.assert_array_equal(np.array(ours), expected)


@pytest.mark.parametrize("width", WIDTHS)
def test_parts_of_the_axis(cpu, rng, width):
    x = rng.integers(-2, 3, in_parts(width)).astype(np.float32)
    seeds, rising = x[0] + 7, x + np.arange(len(x), dtype=np.float32)[:, None] // 50
    same(mi.cumsum(x, 0, initial=seeds), x.cumsum(0) + seeds)
    # Adding 0 gives an input that nobody holds, which is scanned in place.
    same(mi.cumsum(mx.array(x) + 0, 0, reverse=True, inclusive=False), x.sum(0) - x.cumsum(0))
    same(mi.cumsum(x.astype(np.int16), 0), x.cumsum(0))
    same(mi.cummax(rising, 0, initial=seeds), np.maximum(np.maximum.accumulate(rising), seeds))
    same(mi.cummin(rising, 0, reverse=True), np.minimum.accumulate(rising[::-1])[::-1])
    logs = np.log(np.exp(x.astype(np.float64)).cumsum(0))
    np.testing.assert_allclose(mi.logcumsumexp(x, 0), logs, atol=1e-5)


@pytest.mark.parametrize("width", WIDTHS[1:4])
def test_sums_in_parts_never_fall_drift_or_move_at_a_zero(cpu, rng, width):
    shape = in_parts(width)
    x = (rng.random(shape) ** 8 * (rng.random(shape) < 0.3)).astype(np.float32)
    sums = np.array(mi.cumsum(x, 0))
    rises = np.diff(sums, axis=0)
    assert (rises >= 0).all() and (rises[x[1:] == 0] == 0).all()
    np.testing.assert_allclose(sums, x.cumsum(0, np.float64), rtol=5e-7)


@pytest.mark.parametrize("last", [0, -3e38], ids=["to its end", "for one step"])
def test_a_part_that_overflows_on_its_own(cpu, last):
    x = np.zeros(in_parts(17), np.float32)
    step = (len(x) // tuning.kStepsPerCompensation - 1) * tuning.kStepsPerCompensation
    x[[0, step - 40, step, step + 1], 16] = -3e38, 3e38, 3e38, last
    same(mi.cumsum(x, 0), x.cumsum(0))


def test_an_infinity_leaves_the_bits_of_other_columns(cpu, rng):
    x = rng.random((64, 19), np.float32)
    clean = np.array(mi.cumsum(x, 0))
    x[9, 14] = np.inf
    clean[9:, 14] = np.inf
    same(mi.cumsum(x, 0), clean)


def test_resets_in_overlapping_vectors(cpu, rng):
    for width in (5, 9, 19):
        x = rng.integers(-2, 3, (12, width)).astype(np.float32)
        resets, sums = rng.random(x.shape) < 0.3, x.copy()
        for t in range(1, len(x)):
            sums[t] += np.where(resets[t], 0, sums[t - 1])
        same(mi.cumsum(x, 0, resets=resets), sums)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_contiguous_lines_turned_into_columns(cpu, rng, dtype):
    block = tuning.kBlock // tuning.kTransposedScanLines
    for lines, steps in itertools.product(
        around(tuning.kMinTransposedScanLines), (*around(tuning.kMaxSquareSide), 2 * block + 3)
    ):
        a, b = rng.integers(-1, 2, (2, lines, steps)).astype(np.float32)
        # A coefficient for each element, for each line, and for each step.
        for gates, reverse in ((a, False), (a, True), (a[:, :1], True), (a[:1], False)):
            state, expected = b[:, 0] + 2, np.empty_like(b)
            ours = mi.linear_scan(
                *(mx.array(v, dtype) for v in (gates, b)), 1, initial=state, reverse=reverse
            )
            for t in range(steps)[:: -1 if reverse else 1]:
                expected[:, t] = state = np.broadcast_to(gates, b.shape)[:, t] * state + b[:, t]
            same(ours.astype(mx.float32), expected)
        logs = np.logaddexp.accumulate(b.astype(np.float64), 1)
        np.testing.assert_allclose(mi.logcumsumexp(b, 1), logs, atol=1e-5)


def test_gradients_of_many_turns(cpu, rng):
    steps = tuning.kMinTransposedScanLines + 1
    widest = min(tuning.kMaxPairedElements // steps, tuning.kBlock)
    shapes = [(3, steps, w) for w in (3, 19, *around(tuning.kMinScanPieceColumns))]
    for shape, axis in itertools.product((*shapes, (1, steps, widest + 1)), (1, 2)):
        a, b, cotangent = rng.integers(-1, 2, (3, *shape)).astype(np.float32)
        (h,), (da, db) = mx.vjp(
            lambda a, b: mi.linear_scan(a, b, axis),  # noqa: B023
            [mx.array(a), mx.array(b)],
            [mx.array(cotangent)],
        )
        a, h, da, db, adjoint = (np.array(v).swapaxes(0, axis) for v in (a, h, da, db, cotangent))
        for t in range(len(a) - 1, 0, -1):
            adjoint[t - 1] += a[t] * adjoint[t]
        same(db, adjoint)
        same(da[1:], adjoint[1:] * h[:-1])
