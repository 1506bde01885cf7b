"""Every op at the sizes where vectors, blocks, threadgroups and threads begin and end."""

import itertools
import math
from functools import partial

from tests.support.arrays import ALL_DTYPES, FLOAT32, HALVES, LAYOUTS, offset
from tests.support.backends import is_slow
from tests.table import dtypes_on, for_ops
from tests.table.checks import check

LENGTHS = (15, 17, 255, 257, 1023, 1025, 4095, 4097)
ROWS = ((257, 1), (1025, 3), (67, 48), (5, 1000))
LARGE = (((70_001,), 0), ((1461, 48), 0), ((71, 1000), 1), ((3, 1031, 17), 1))
HUGE = (((300_007,), 0), ((301, 1000), 0), ((6251, 48), 1), ((2, 150_001), 1), ((100_003, 3), 0))
SKEWED = (((20_011,), 0), ((1201, 48), 0))


def one_of_each_width(backend, op):
    return {dtype.itemsize: dtype for dtype in dtypes_on(backend, op.dtypes)[::-1]}.values()


@for_ops(lambda op: op.streams)
def test_every_short_length_at_misaligned_offsets(backend, op):
    for turn, dtype in enumerate(one_of_each_width(backend, op)):
        for length in range(71):
            recipes = list(op.recipes([((length,), 0)], dtype=dtype, density=1))
            call = recipes[(length + turn) % len(recipes)]()
            check(op, call, partial(offset, by=1 + (length + turn) % 7))


@for_ops()
def test_around_block_boundaries(backend, op):
    geometries = [((n,), 0) for n in LENGTHS] + list(itertools.product(ROWS, (0, 1)))
    others = itertools.cycle(dtypes_on(backend, op.dtypes)[::-1])
    layouts = itertools.cycle(LAYOUTS[1:])
    for geometry in geometries:
        for call in op.samples([geometry], density=1):
            check(op, call)
        for call in op.samples([geometry], dtype=next(others), density=1.3):
            check(op, call, next(layouts))


@for_ops()
def test_many_blocks_and_threads(backend, op):
    preferred = [dtype for dtype in ALL_DTYPES if dtype in dtypes_on(backend, op.dtypes)]
    dtypes = itertools.cycle(x for other in preferred for x in (preferred[0], other, other))
    layouts = itertools.cycle((*LAYOUTS[:1] * 6, *LAYOUTS[1:]))
    for geometry in LARGE if is_slow(backend) else LARGE + HUGE:
        for variant in range(len(op.variants)):
            recipes = list(op.recipes([geometry], dtype=next(dtypes), density=1))
            check(op, recipes[variant](), next(layouts))


@for_ops(lambda op: op.indexed or op.name == "bincount")
def test_heavy_duplicates_and_one_hot_slot(backend, op):
    for skew, geometry in itertools.product(("few", "hot"), SKEWED):
        for call in op.samples([geometry], skew=skew, density=1):
            check(op, call, repeats_factors=True)


@for_ops(lambda op: op.indexed == "scatter" or op.name in ("bincount", "embedding_bag"))
def test_sparse_and_dense_updates(backend, op):
    """A half-precision scatter may widen only the slots that it touches, or all of them."""
    cases = (((20_011,), 0.002), ((601, 48), 0.02), ((101,), 40), ((13, 48), 30))
    for dtype, (shape, density) in itertools.product((*HALVES, FLOAT32), cases):
        skew = "few" if math.prod(shape) * density < 100 else "uniform"
        for call in op.samples([(shape, 0)], dtype=dtype, density=density, skew=skew):
            check(op, call)
