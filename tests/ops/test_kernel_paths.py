"""Inputs that steer a kernel onto a path of its own: narrow rows, transposes, dense keys.

Sizes come from the CPU kernels' thresholds, and lie on both sides of each. The values are small
integers, so that every path must give the same result exactly.
"""

import itertools

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support.arrays import to_mx
from tests.support.tuning import LANES, around, tuning

BY_WIDTH = (np.uint8, np.int16, np.float32, np.int64)


@pytest.fixture
def rng():
    return np.random.default_rng(8)


def same(ours, expected):
    np.testing.assert_array_equal(np.array(ours), expected)


def transposed(values):
    return mx.array(np.ascontiguousarray(values.swapaxes(-1, -2))).swapaxes(-1, -2)


def small_integers(rng, shape):
    return rng.integers(-2, 3, shape).astype(np.float32)


# Staging and Select


@pytest.mark.parametrize("dtype", BY_WIDTH)
def test_transposed_operands(backend, rng, dtype):
    panel, long = tuning.kPanelRows, tuning.kBlock + 76
    squares = [(side, side) for side in around(panel)]
    for shape in (
        *squares,
        (3 * panel - 1, panel + 1),
        (3, 37, 70),
        (2 * panel + 1, long),
        (long, 5),
    ):
        x, y = rng.integers(0, 200, (2, *shape)).astype(dtype)
        mask = rng.random(shape) < 0.5
        same(mi.where(mask, transposed(x), y), np.where(mask, x, y))
        same(mi.where(transposed(mask), x, transposed(y)), np.where(mask, x, y))
        written = x.copy()
        written[1] = 7
        same(mi.index_put(transposed(x), [1], 7), written)


@pytest.mark.parametrize("dtype", BY_WIDTH)
def test_operands_broadcast_over_narrow_rows(backend, rng, dtype):
    widest_broadcast = tuning.kMaxBroadcastRowBytes // np.dtype(dtype).itemsize
    limits = around(tuning.kMaxLoopCopyElements, tuning.kMinRowCopyColumns, widest_broadcast)
    rows = tuning.kRowsPerColumnCopy + 44
    for width in (2, 3, *limits):
        x, mask = rng.integers(0, 200, (2, rows, width)).astype(dtype), rng.random((rows, 1)) < 0.5
        for y in (x[:, :, :1] + 1, x[:, :1] + 1, x[:1, :1] + 1):
            same(mi.where(mask, x, y), np.where(mask, x, y))
        same(mi.masked_select(x, mask), x[np.broadcast_to(mask, x.shape)])


def test_where_by_blocks_rows_or_panels(cpu, rng):
    for length in around(tuning.kMinSelectRowLength, tuning.kMaxSelectRowLength):
        x = small_integers(rng, (tuning.kPanelRows + 1, length))
        mask = rng.random(length) < 0.5
        for operand in (x, transposed(x)):
            same(mi.where(mask, operand, 7), np.where(mask, x, 7))


# Gather, and the tiles that it shares with Scatter


def check_transposed_table(rng, dtype, rows, columns, count):
    table = rng.integers(1, 200, (rows, columns)).astype(dtype)
    ids = rng.integers(-9, rows + 9, count)
    expected = np.where((ids < rows)[..., None], table[ids % rows], 0)
    same(mi.take(transposed(table), ids, 0, mode="fill"), expected)
    same(mi.take(transposed(table)[:, ::-1], ids, 0, mode="fill"), expected[..., ::-1])


@pytest.mark.parametrize("dtype", BY_WIDTH)
def test_most_rows_of_a_transposed_table(backend, rng, dtype):
    count = tuning.kMinElementsToTranspose // 53
    check_transposed_table(rng, dtype, count + 65, 53, (2, count // 2 + 1))


def test_when_a_transposed_table_is_copied(cpu, rng):
    enough = tuning.kMinElementsToTranspose // 53 + 1
    for count in around(enough):
        check_transposed_table(rng, np.float32, enough, 53, count)
        check_transposed_table(
            rng, np.float32, enough * tuning.kMaxTableRowsPerIndex + 2, 53, count
        )


def check_rows(rng, table, ids):
    """Gathers, assigns and adds the rows `ids`."""
    same(mi.take(table, ids, 0), table[ids])
    values = rng.integers(0, 3, table[ids].shape).astype(table.dtype)
    assigned, added = table.copy(), table.copy()
    assigned[ids] = values
    np.add.at(added, ids, values)
    same(mi.index_put(table, ids, values), assigned)
    same(mi.index_add(table, ids, values), added)


def test_rows_of_every_way_of_copying(cpu, rng):
    moves = (4, 8, 16, 32, 64)
    limits = (tuning.kMinFollowedRowBytes, tuning.kMaxInlineCopyBytes, tuning.kMaxTileColumns)
    shapes = [(width, np.uint8) for width in around(*moves, *limits)]
    shapes += [(width, np.int32) for width in around(tuning.kMaxFollowedRowBytes // 4)]
    for width, dtype in shapes:
        table, ids = rng.integers(1, 200, (9, width)).astype(dtype), rng.integers(0, 11, 70)
        check_rows(rng, table, ids % 9)
        same(mi.take(table, ids, 0, mode="fill"), np.where(ids[:, None] < 9, table[ids % 9], 0))


@pytest.mark.parametrize("dtype", BY_WIDTH)
def test_elements_and_small_rows_in_groups_and_left_over(cpu, rng, dtype):
    for count, row in itertools.product(range(30, 50), [(), (16 // np.dtype(dtype).itemsize,)]):
        # So few slots make the updates of one group meet.
        table, ids = rng.integers(0, 50, (5, *row)).astype(dtype), rng.integers(0, 5, count)
        check_rows(rng, table, ids)
        same(mi.take(mx.array(table)[::-1], ids, 0), table[::-1][ids])


def test_one_tile_or_two(cpu, rng):
    for width in (1, 40):
        for count in around(min(tuning.kMaxTileEntries, tuning.kTileElements // width)):
            check_rows(rng, small_integers(rng, (999, width)), rng.integers(0, 999, count))


def test_runs_of_consecutive_indices(cpu, rng):
    for runs, count in itertools.product(
        (1, *around(tuning.kMaxRuns)), (*around(tuning.kMinEntriesForRuns), 200)
    ):
        ids = np.arange(count) + 3 * (np.arange(count) * runs // count)
        check_rows(rng, small_integers(rng, ids[-1] + 5), ids)


def test_short_lines_are_joined_or_tiled_across(cpu, rng):
    rows = max(tuning.kMaxInterleavedTileEntries, tuning.kMaxJoinedLineLength) + 44
    for length in around(tuning.kMinTileEntries, tuning.kMaxJoinedLineLength):
        table, ids = small_integers(rng, (rows, 70)), rng.integers(0, 70, (rows, length))
        same(mi.take_along_axis(table, ids, 1), np.take_along_axis(table, ids, 1))
        # Indices that all lines share cannot be joined.
        same(mi.take(table, ids[0], 1), table[:, ids[0]])
    for width in around(tuning.kMinTileElements // 2):
        table = small_integers(rng, (5, 3, width))
        same(mi.take(table, [2, 0], 1), table[:, [2, 0]])


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.int16])
def test_one_unusual_index_among_many(backend, rng, dtype):
    a, limits = np.arange(1, 1001, dtype=np.float32), np.iinfo(dtype)
    for unusual in {limits.min, limits.max, 1000, max(-1, limits.min), max(-1001, limits.min)}:
        indices = rng.integers(0, 1000, 3 * tuning.kMaxTileEntries + 700).astype(dtype)
        indices[tuning.kMaxTileEntries + 900] = unusual
        wide = indices.astype(np.int64)
        inside = (wide >= -1000) & (wide < 1000)
        same(mi.take(a, indices, mode="fill"), np.where(inside, a[wide % 1000], 0))
        counts = np.bincount(wide[inside] % 1000, minlength=1000)
        same(mi.index_add(a, indices, 1, mode="drop"), a + counts)


# Scatter


def check_index_add(rng, dtype, shape, ids):
    values = small_integers(rng, (len(ids), *shape[1:]))
    expected = np.ones(shape, np.float32)
    np.add.at(expected, ids, values)
    result = mi.index_add(mx.ones(shape, dtype), ids, mx.array(values, dtype))
    same(result.astype(mx.float32), expected)


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16])
def test_each_number_of_private_copies(cpu, rng, dtype):
    slots = tuning.kMaxTileEntries  # so that there are more tiles than copies
    per_copy = tuning.kMinUpdatesPerCopiedElement * slots
    for count in around(2 * per_copy, tuning.kMaxPrivateCopies * per_copy):
        check_index_add(rng, dtype, (slots,), rng.integers(0, slots, count))


def test_the_largest_outputs_that_get_private_copies(cpu, rng):
    narrow = tuning.kMaxNarrowRowColumns
    limits = {narrow: tuning.kMaxCopyElementsForNarrowRows, narrow + 1: tuning.kMaxCopyElements}
    for width, elements in limits.items():
        for rows in (elements // width, elements // width + 1):
            ids = rng.integers(0, rows, 2 * tuning.kMinUpdatesPerCopiedElement * rows)
            check_index_add(rng, mx.float32, (rows, width), ids)


def test_tiles_that_each_reach_one_line_of_the_output(cpu, rng):
    slots = tuning.kMaxJoinedLineLength
    ids = rng.integers(0, slots, 2 * tuning.kMinUpdatesPerCopiedElement * slots)
    for lines in around(tuning.kMinOutputPerLocalTile):
        values, expected = small_integers(rng, (lines, len(ids))), np.ones((lines, slots))
        np.add.at(expected.T, ids, values.T)
        same(mi.index_add(mx.ones((lines, slots)), ids, values, 1), expected)


@pytest.mark.parametrize("width", [1, 5])
def test_widening_all_rows_or_only_the_touched_ones(cpu, rng, width):
    ids = rng.integers(0, 50, 20)
    work = len(ids) * (tuning.kTouchedEntryWeight + tuning.kTouchedElementWeight * width)
    for rows in around(work // width):
        check_index_add(rng, mx.float16, (rows, width), ids)
        expected = np.ones((rows, width), np.float32)
        np.multiply.at(expected, ids, 2)
        same(mi.index_reduce(mx.ones((rows, width)), ids, 2, reduce="prod"), expected)


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16])
def test_tiles_that_seem_sorted_but_stray_into_another_range(cpu, rng, dtype):
    slots, tile = 3 * tuning.kWidenedRangeElements, tuning.kMaxTileEntries
    ids = np.sort(rng.integers(0, slots, 12 * tile))
    check_index_add(rng, dtype, (slots,), ids)
    # Neither place is among the samples.
    ids[tile + 1], ids[-tile + 1] = slots - 1, 0
    check_index_add(rng, dtype, (slots,), ids)


def test_each_number_of_widened_ranges(cpu, rng):
    elements = tuning.kWidenedRangeElements
    for slots in (elements - 1, elements, (tuning.kMaxWidenedRanges + 1) * elements):
        ids = rng.integers(0, slots, slots // tuning.kTouchedEntryWeight)
        check_index_add(rng, mx.float16, (slots,), ids)


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
def test_a_hot_row_adds_in_float32(backend, rng, dtype):
    for slots, width in ((9000, 3), (9000, 37), (40, 150), (30_000, 20)):
        ids = np.where(rng.random(900) < 0.8, 5, rng.integers(0, slots, 900))
        check_index_add(rng, dtype, (slots, width), ids)


@pytest.mark.parametrize("width", [1, 3])
def test_when_a_location_counts_as_hot(cpu, rng, width):
    for count, votes in itertools.product(
        around(tuning.kMinEntriesForHotLocation), around(tuning.kMinHotVotes)
    ):
        ids = rng.permutation(count)
        ids[: votes * (count // (tuning.kHotSamples + 1)) + 1] = count
        check_index_add(rng, mx.float32, (count + 1, width), ids)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_runs_of_updates_to_one_row(cpu, rng, dtype):
    ids = np.sort(rng.integers(0, 30, 5 * tuning.kRunSamples + 9))
    ids[: tuning.kRunSamples] = 0
    vectors = (1, tuning.kRunVectors, tuning.kRunVectors + 1)
    for width in around(*(count * lanes for count in vectors for lanes in LANES)):
        check_index_add(rng, dtype, (30, width), ids)
        values, expected = (
            rng.permuted(np.indices((len(ids), width))[0], axis=0),
            np.ones((30, width)),
        )
        np.maximum.at(expected, ids, values)
        best = mi.index_reduce(mx.ones((30, width), dtype), ids, values, reduce="max")
        same(best.astype(mx.float32), expected)


def check_shared_indices(rng, lines, entries, slots):
    """Some indices are out of bounds."""
    base, ids = small_integers(rng, (lines, slots)), rng.integers(-slots, slots + 2, entries)
    values, kept = small_integers(rng, (lines, entries + 3))[:, :entries], ids < slots
    assigned, added = base.copy(), base.copy()
    assigned[:, ids[kept]] = values[:, kept]
    np.add.at(added.T, ids[kept], values.T[kept])
    same(
        mi.index_put(transposed(base), ids, mx.array(values.base)[:, :entries], 1, mode="drop"),
        assigned,
    )
    same(mi.index_add(mx.array(base) + 0, ids, values, 1, mode="drop"), added)


def test_lines_that_share_their_indices_go_in_panels(cpu, rng):
    side, ratio = tuning.kMinPanelScatterSide, tuning.kMinPanelUpdatesPerElement
    for lines, entries in itertools.product(around(side), around(side, tuning.kPanelEntries)):
        for slots in (1, tuning.kPanelRows + 1, entries // ratio, entries // ratio + 1):
            check_shared_indices(rng, lines, entries, slots)
    for slots in around(tuning.kMaxPanelSlots):
        check_shared_indices(rng, side + 5, ratio * slots, slots)
    with pytest.raises(IndexError, match="index 3 "):
        mi.eval(mi.index_add(mx.ones((side, 3)), mx.arange(side), mx.ones((side, side)), 1))


def test_a_panel_adds_in_order(cpu):
    """A hot element of a single line is regrouped, and would keep the ones."""
    side, entries = tuning.kMinPanelScatterSide, tuning.kMinEntriesForHotLocation
    for lines, in_order in ((side - 1, False), (side, True)):
        ones = np.ones((lines, 4 * entries), np.float32)
        sums = mi.index_add(mx.full((lines, 2), 2.0**24), [0] * 4 * entries, ones, 1)
        assert (sums == 2**24).all().item() == in_order


# TopK, Sort and Search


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


def test_top_k_side_by_side_or_row_by_row(cpu, rng):
    most = tuning.kMaxSideBySideK
    lengths = around(
        tuning.kMaxSideBySideLength,
        tuning.kMaxRankedKeys,
        *(tuning.kMaxSideBySideStepsPerRow * lanes // most for lanes in LANES),
        *(tuning.kMaxVectorsWithoutSurvey * lanes for lanes in LANES),
    )
    for length, k in itertools.product(lengths, (1, *around(most))):
        values = rng.integers(0, length, (19, length)).astype(np.float32)
        same(mi.top_k(values, min(k, length))[1], best_first(values, largest=True)[:, :k])


@pytest.mark.parametrize("k", around(tuning.kMaxRankedKeys // tuning.kGroupsPerWantedKey))
def test_each_way_to_survey_a_row(cpu, rng, k):
    groups = tuning.kMaxRankedKeys
    lengths = around(
        tuning.kBlock,
        tuning.kMinKeysPerGroup * groups,
        *(tuning.kMinBlocksPerGroup * tuning.kBlock * groups // lanes for lanes in LANES),
    )
    # With few distinct values, too many keys reach the floor to be listed.
    for length, distinct in itertools.product(lengths, (tuning.kEntriesPerListedKey // 2, 10**6)):
        values = rng.integers(0, distinct, length).astype(np.float32)
        same(mi.top_k(values, k)[1], best_first(values, largest=True)[:k])


LONG_ROW = (tuning.kEntriesPerListedKey + 1) * tuning.kBlock - 7


@pytest.mark.parametrize(
    ("rows", "length"), [(19, 1), (19, 9), (19, 100), (3, 3000), (2, LONG_ROW)]
)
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
    values = (rng.integers(-2000, 2000, (2, LONG_ROW)) + centre).astype(dtype)
    ranks = values.astype(np.float64)
    if np.issubdtype(dtype, np.floating):
        values[1, [900, 9000]], ranks[1, [900, 9000]] = (-np.nan, np.nan), np.inf
    same(mi.top_k(values, 20)[1], best_first(ranks, largest=True)[:, :20])


def check_unique(values):
    options = {"return_index": True, "return_inverse": True, "return_counts": True}
    for ours, expected in zip(
        mi.unique(values, **options), np.unique(values, **options), strict=True
    ):
        same(ours, expected)
    # Without positions, only the values are sorted.
    for ours, expected in zip(
        mi.unique(values, return_counts=True), np.unique(values, return_counts=True), strict=True
    ):
        same(ours, expected)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint64, np.float32])
def test_unique_of_a_dense_range(backend, rng, dtype):
    top = 100 if dtype == np.float32 else np.iinfo(dtype).max
    check_unique(
        np.array([top - 3 * step for step in range(40)], dtype)[rng.integers(0, 40, 40_000)]
    )


def test_unique_by_one_counting_pass_or_by_radix(cpu, rng):
    per_key, most = tuning.kMaxCountingBinsPerKey, tuning.kMaxCountingBins
    for count in (2**tuning.kMinRadixBits - 1, 300, most // per_key + 9):
        for highest in around(min(per_key * count, most)):
            values = rng.integers(0, highest, count).astype(np.int32)
            values[:2] = highest, 0
            check_unique(values)


def test_unique_of_few_keys_for_each_bin(cpu, rng):
    # Enough for several threads, with empty bins and one crowded bin.
    bins = tuning.kCostPerThread // 4
    values = rng.integers(-9, bins - 9, 3 * bins).astype(np.int32)
    values[::7] = 12
    check_unique(values)


@pytest.mark.parametrize("zeros", [[0.0, -0.0], [-0.0, 0.0]])
def test_unique_gives_the_first_of_equal_values(backend, zeros):
    a = mx.array([3.0, *zeros, 3.0])
    same(np.signbit(mi.unique(a)), [np.signbit(zeros[0]), False])
    same(mx.grad(lambda x: mi.unique(x, 2).sum())(a), [1, 1, 0, 0])


def test_unique_keeps_every_nan_when_there_is_nothing_else(backend):
    same(mi.unique(mx.full(5, mx.nan)), np.full(5, np.nan))


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_searchsorted_finds_every_gap(backend, rng, dtype):
    for length, side in itertools.product((*range(70), 127, 128, 1000), ("left", "right")):
        sequence = np.sort(rng.integers(0, length + 1, length)).astype(dtype)
        wanted = np.arange(-1, length + 2).astype(dtype)
        same(mi.searchsorted(sequence, wanted, side), np.searchsorted(sequence, wanted, side))


@pytest.mark.parametrize("dtype", [np.int16, np.float32, np.int64, np.uint64])
def test_searches_with_a_directory_or_without(cpu, rng, dtype):
    is_float = dtype == np.float32
    limits = np.finfo(dtype) if is_float else np.iinfo(dtype)
    extremes = np.array([limits.min, limits.max, *[-np.inf, np.inf, np.nan] * is_float], dtype)
    even = rng.integers(9, 3000, 2000).astype(dtype)
    # The extremes crowd all other keys into a few buckets.
    for sequence in map(np.sort, (even, np.append(even, extremes), np.full(2000, 9, dtype))):
        for count in around(tuning.kMinSearchesPerDirectoryEntry * len(sequence)):
            wanted = rng.integers(0, 3009, count).astype(dtype)
            wanted[: len(extremes)] = extremes
            operands = to_mx(sequence), to_mx(wanted)
            for side in ("left", "right"):
                same(mi.searchsorted(*operands, side), np.searchsorted(sequence, wanted, side))
            same(mi.isin(*operands[::-1]), np.isin(wanted, sequence))
    unsorted = np.array(mi.searchsorted(to_mx(even), to_mx(np.tile(wanted, 2))))
    assert unsorted.max() <= len(even)


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.int64])
def test_isin_compares_with_each_of_a_few_candidates(cpu, rng, dtype):
    choices = np.array([*range(-20, 20), *[np.nan, -0.0] * (dtype == np.float32)], dtype)
    a = rng.choice(choices, 2 * tuning.kBlock + 77)
    for count, part in itertools.product(around(2, *LANES), (np.s_[:], np.s_[::-3])):
        candidates = np.append(rng.choice(choices, count - 1), choices[-2])
        same(mi.isin(mx.array(a)[part], mx.array(candidates)), np.isin(a[part], candidates))


def test_searchsorted_converts_the_sequence_or_each_probe(cpu, rng):
    per_search, most = tuning.kMaxConvertedKeysPerSearch, tuning.kMaxConvertedKeys
    count = mi.get_num_threads()
    mi.set_num_threads(1)  # each task decides by its own number of searches
    try:
        for searches in (*around(tuning.kSearchesInStep), most // per_search + 9):
            for length in around(min(per_search * searches, most)):
                sequence = np.sort(rng.integers(0, length, length)).astype(np.float32)
                wanted = rng.integers(-1, length + 1, searches).astype(np.float32)
                same(mi.searchsorted(sequence, wanted), np.searchsorted(sequence, wanted))
    finally:
        mi.set_num_threads(count)


# Scan


def check_cumsum(x, axis):
    sums = x.cumsum(axis)
    same(mi.cumsum(x, axis), sums)
    same(mi.cumsum(x, axis, reverse=True, inclusive=False), x.sum(axis, keepdims=True) - sums)
    # An initial value rules out packed lines.
    same(mi.cumsum(x, axis, initial=5), sums + 5)


def test_contiguous_scans_of_short_lines(cpu, rng):
    lengths = around(
        tuning.kMinContiguousScanLength,
        tuning.kMinVectorScanLength,
        tuning.kMinVectorScanVectors * min(LANES) // 2,
        tuning.kMaxPackedScanLength,
    )
    for length, dtype in itertools.product(lengths, (np.float32, np.int64)):
        check_cumsum(small_integers(rng, (150, length)).astype(dtype), 1)


def test_contiguous_scans_whole_or_in_chunks(cpu, rng):
    most, long = tuning.kMaxChunkedScanLines, tuning.kMinChunkedScanLength
    for shape in (*((most, length) for length in around(long)), (most + 1, long)):
        x = small_integers(rng, shape)
        check_cumsum(x, 1)
        rising = x + np.arange(shape[1], dtype=np.float32) // 100
        same(mi.cummax(rising, 1), np.maximum.accumulate(rising, 1))


@pytest.mark.parametrize(
    "width", [7, 16, 33, *around(tuning.kMinStridedScanColumns, tuning.kMinScanPieceColumns)]
)
def test_strided_scans_of_narrow_rows(backend, rng, width):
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


# Segments, masks and the sampler


def test_flags_listed_a_few_at_a_time_or_by_vectors(cpu, rng):
    for density in (0.002, 0.02, 0.04, 0.5):
        mask = rng.random(5 * tuning.kBlock + 9) < density
        # One crowded word among sparse ones.
        mask[70 : 71 + 2 * tuning.kFlagsAtOnce] = True
        same(mi.nonzero(mask)[0], np.flatnonzero(mask))


SHORT_LENGTHS = around(
    tuning.kMaxTransposedSegmentEntries,
    tuning.kMaxSideBySideSoftmaxLength,
    tuning.kMaxPackedMaskLength,
)


@pytest.mark.parametrize("length", [1, 3, *SHORT_LENGTHS])
def test_many_short_lines(backend, rng, length):
    x = rng.integers(-3, 4, (tuning.kBlock + 76, length)).astype(np.float32)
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


def test_counts_of_the_shortest_masks(cpu, rng):
    for length in range(1, 19):
        mask = rng.random((tuning.kBlock + 77, length)) < 0.5
        mask[::5] = True
        same(mi.masked_count(mask, -1), mask.sum(-1))


def check_segment_sums(x, offsets):
    sums = np.stack([x[:, begin:end].sum(1) for begin, end in itertools.pairwise(offsets)], 1)
    same(mi.segment_reduce(x, offsets, axis=1), sums)


def test_when_short_lines_of_segments_are_transposed(cpu, rng):
    for lines in around(tuning.kMinTransposedSegmentLines):
        check_segment_sums(small_integers(rng, (lines, 9)), [0, 4, 9])


def test_segments_that_hold_a_whole_chunk(cpu, rng):
    chunk = tuning.kMinSegmentChunkElements
    for lines, end in itertools.product(around(tuning.kMaxChunkedSegmentLines), around(2 * chunk)):
        check_segment_sums(small_integers(rng, (lines, 2 * chunk + 5)), [0, 3, end, end + 2])
    # Wide rows have the shortest chunks.
    entries = tuning.kMinSegmentChunkEntries
    x = small_integers(rng, (2 * entries + 5, chunk // entries + 9))
    for end in around(2 * entries):
        same(mi.segment_reduce(x, [3, end])[0], x[3:end].sum(0))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_segments_of_rows_that_fit_the_registers_or_not(cpu, rng, dtype):
    vectors = (1, tuning.kOtherColumnVectors, tuning.kFloatColumnVectors)
    offsets = np.cumsum([0, *around(tuning.kMinRowsPerFold, tuning.kMaxRowsPerFold)])
    for width in around(*(count * lanes for count in vectors for lanes in LANES)):
        x = small_integers(rng, (offsets[-1], width)).astype(dtype)
        same(mi.segment_reduce(x, offsets), np.add.reduceat(x, offsets[:-1]))


@pytest.mark.parametrize("width", [2, 37, 150, tuning.kBlock + 5])
def test_many_short_segments_of_rows(cpu, rng, width):
    """They cross blocks of entries and of results, and one sum overflows if it is regrouped."""
    fitting = min(tuning.kElementsPerFold // width, tuning.kMaxRowsPerFold)
    sizes = np.concatenate([rng.integers(0, 3, tuning.kBlock + 76), around(fitting), [0, 0]])
    offsets, segments = np.cumsum([0, *sizes]), np.repeat(np.arange(len(sizes)), sizes)
    x, kept = small_integers(rng, (offsets[-1], width)), rng.random(offsets[-1]) < 0.8
    sums, counts = np.zeros((len(sizes), width), np.float32), np.zeros((len(sizes), 1), np.float32)
    np.add.at(sums, segments[kept], x[kept])
    np.add.at(counts, segments[kept], 1)
    halves = mi.segment_reduce(mx.array(x, mx.float16), offsets, mask=kept, initial=5)
    same(halves, sums + 5)
    ids = np.where(kept, np.arange(len(x)), -1)
    same(mi.embedding_bag(x, ids, offsets, "mean", mode="drop"), sums / np.maximum(counts, 1))

    pair = np.flatnonzero(sizes == 2)[9]
    x[offsets[pair] : offsets[pair + 1]] = 2.0**127
    initial = np.where(np.arange(len(sizes))[:, None] == pair, -(2.0**127), 0).astype(np.float32)
    assert (mi.segment_reduce(x, offsets, initial=initial)[pair.item()] == 2.0**127).all()


def test_softmax_of_segments_in_one_block_or_many(cpu, rng):
    lengths = around(tuning.kSoftmaxBlock, tuning.kMinThreadedSoftmaxElements)
    offsets = np.cumsum([0, *lengths])
    x = small_integers(rng, offsets[-1])
    weights = np.exp(x.astype(np.float64))
    shares = weights / np.repeat(np.add.reduceat(weights, offsets[:-1]), lengths)
    np.testing.assert_allclose(mi.segment_softmax(x, offsets), shares, rtol=1e-5)


def test_masks_of_one_chunk_or_two(cpu, rng):
    for length in around(tuning.kCompactChunk):
        x = small_integers(rng, length)
        x[-1] = 1
        same(mi.masked_select(x, x > 0), x[x > 0])


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_values_compacted_a_vector_at_a_time_or_singly(cpu, rng, dtype):
    # Each chunk of the mask decides by its own density.
    densities = np.repeat([0.5, 0.01, 1, 0.2, 0.9], tuning.kCompactChunk)[: -tuning.kBlock - 5]
    mask = rng.random(len(densities)) < densities
    x = np.arange(len(mask)).astype(dtype)
    same(mi.masked_select(mx.array(x)[::-1], mask), x[::-1][mask])
    padded = np.append(x[mask], np.zeros(9))
    for size in (mask.sum() // 2, *around(mask.sum())):
        same(mi.masked_select(x, mask, size=int(size)), padded[:size])


def test_the_first_bad_row_among_many_short_ones(backend):
    checked_together = tuning.kLogitsPerRowCheck // 5
    first = 2 * checked_together + 400
    logits = np.zeros((4 * checked_together, 5), np.float32)
    logits[[first, first + checked_together], 2] = np.nan
    with pytest.raises(ValueError, match=f"row {first} "):
        mi.eval(mi.sample(logits))
