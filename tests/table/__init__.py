"""One record per op: a NumPy reference, a builder of sample calls, and calls to refuse.

A new op needs only its record; the generic tests pick it up from `OPS`.
"""

import pytest

from tests.support.arrays import FLOAT64
from tests.support.backends import has_float64
from tests.table import gather, masks, ordering, recurrences, scan, scatter, segment

OPS = (
    *gather.OPS,
    *scatter.OPS,
    *masks.OPS,
    *ordering.OPS,
    *scan.OPS,
    *recurrences.OPS,
    *segment.OPS,
)
BY_NAME = {op.name: op for op in OPS}


def for_ops(condition=lambda op: True):
    """Parametrises a test by the records that meet `condition`."""
    return pytest.mark.parametrize(
        "op", [op for op in OPS if condition(op)], ids=lambda op: op.name
    )


def dtypes_on(backend, dtypes):
    return [dtype for dtype in dtypes if dtype != FLOAT64 or has_float64(backend)]


def takes_arrays(op):
    return any(call.arrays for call in op.samples())


def takes_indices(op):
    """Whether it has integer arguments besides its data."""
    return any(x.dtype.kind == "i" for call in op.samples() for x in call.arrays)
