"""Arrays of more than 2^31 elements. One axis of an MLX array holds fewer, so these are 2-D."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi

pytestmark = pytest.mark.slow
ROWS, WIDTH = 2**16 + 3, 2**15 + 1
LAST = ROWS * WIDTH - 1
# The start, either side of element 2^31, and the end.
PROBES = [0, 2**31 // WIDTH, 2**31 // WIDTH + 1, ROWS - 1]


def rows_of_big(rows):
    """Element (r, c) is (r + c) % 251, which no truncated offset reproduces."""
    return ((np.array(rows)[:, None] + np.arange(WIDTH)) % 251).astype(np.uint8)


@pytest.fixture(scope="module")
def big():
    diagonals = mx.array((np.arange(ROWS + WIDTH) % 251).astype(np.uint8))
    x = mx.contiguous(mx.as_strided(diagonals, (ROWS, WIDTH), (1, 1)), stream=mx.cpu)
    assert x.size > 2**31
    assert_rows(x, rows_of_big(PROBES))
    return x


def assert_rows(x, wanted):
    mi.eval(x)
    np.testing.assert_array_equal(np.asarray(x)[PROBES], wanted)


def test_gather(big):
    backwards = mx.arange(ROWS)[::-1]
    assert_rows(mi.take(big, backwards, axis=0), rows_of_big(ROWS - 1 - np.array(PROBES)))
    columns = mx.arange(WIDTH)[None, ::-1]
    assert_rows(mi.take_along_axis(big, columns, axis=1), rows_of_big(PROBES)[:, ::-1])
    assert mi.gather_2d(big, [-1], [-1]).item() == rows_of_big([ROWS - 1])[0, -1]


def test_gather_by_flat_position(big):
    positions = np.array([0, 2**31 - 1, 2**31, LAST])
    assert mi.take(big, mx.array(positions)).tolist() == np.asarray(big).ravel()[positions].tolist()
    with pytest.raises(IndexError, match=f"index {LAST + 1} "):
        mi.take(big, mx.array([LAST + 1]))


def test_scatter(big):
    assert_rows(mi.index_add(big, PROBES, 2), rows_of_big(PROBES) + 2)
    wanted = rows_of_big(PROBES)
    wanted[:, -1] = 255
    assert_rows(mi.put_along_axis(big, mx.array([[-1]]), mx.array(255, mx.uint8), axis=1), wanted)


def test_scatter_of_that_many_updates(big):
    groups = mx.arange(ROWS) // (ROWS - 1)
    total = mi.index_add(mx.zeros((2, WIDTH), mx.uint8), groups, big)
    wanted = [np.asarray(big)[:-1].sum(0, np.uint8), np.asarray(big)[-1]]
    np.testing.assert_array_equal(total, wanted)
    np.testing.assert_array_equal(mi.segment_reduce(big, [0, ROWS - 1, ROWS]), wanted)


def test_select(big):
    rows = rows_of_big(PROBES)
    assert_rows(mi.where(big, big, 7), np.where(rows, rows, 7))


def test_compaction(big):
    mask = mi.scatter_nd(mx.zeros(big.shape, mx.bool_), [[0, 1], [-1, -2], [-1, -1]], True)
    assert mi.argwhere(mask).tolist() == [[0, 1], [ROWS - 1, WIDTH - 2], [ROWS - 1, WIDTH - 1]]
    assert mi.masked_select(big, mask).tolist() == [1, *rows_of_big([ROWS - 1])[0, -2:]]
    count = mi.masked_count(mx.broadcast_to(mx.array(True), big.shape))
    assert (count.dtype, count.item()) == (mx.int64, big.size)


def test_scan(big):
    assert_rows(mi.cumsum(big, axis=1), rows_of_big(PROBES).cumsum(1, np.uint8))
    assert_rows(mi.cumsum(big, axis=0), [np.asarray(big)[: r + 1].sum(0, np.uint8) for r in PROBES])
