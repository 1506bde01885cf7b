"""The CUDA runner's copies to and from a device, with the emulator and host memory as that."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support.arrays import LAYOUTS, computed, lazy, offset, repeated_along, to_mx
from tests.support.marks import METAL_TOOLING
from tests.table import for_ops, takes_arrays
from tests.table.checks import check
from tools.cuda.copying import Copying, joined_spans
from tools.cuda.devices import EmulatedDevice
from tools.stand_ins import Operand, standing_in

pytestmark = [pytest.mark.cuda, *METAL_TOOLING]


@pytest.fixture(autouse=True)
def executor():
    with standing_in(Copying(EmulatedDevice())) as copying:
        yield copying


@for_ops(takes_arrays)
def test_views_and_empty_arrays(op):
    for call in op.samples((((5, 8), 0), ((3, 0), 0))):
        for layout in LAYOUTS:
            check(op, call, layout)


def test_a_broadcast():
    x = repeated_along(np.arange(12, dtype=np.int32).reshape(3, 4), 0)
    assert np.array_equal(mi.cumsum(to_mx(x), 0), x.cumsum(0))


@pytest.mark.parametrize("by", range(4))
def test_an_array_keeps_its_alignment(by):
    """Only some of these rows can be read as vectors, and the emulator refuses a misaligned one."""
    x = np.arange(8 * 37, dtype=np.int32).reshape(8, 37)
    assert np.array_equal(
        mi.segment_reduce(computed(offset(x, by)), [0, 37], axis=1)[:, 0], x.sum(1)
    )


def test_an_output_that_takes_over_its_input():
    class Watching(EmulatedDevice):
        def prepare(self, plan, addresses):
            given, *_, output, _flag = addresses
            in_place.append(given == output)
            return super().prepare(plan, addresses)

    in_place = []
    with standing_in(Copying(Watching())):
        result = mi.index_add(mx.arange(4) + 1, [2, 2], 10)
        assert result.tolist() == [1, 2, 23, 4]
    assert in_place == [True]


def test_operands_share_memory_on_the_device_only_where_they_overlap():
    whole, inside = Operand(100, 0, 40, 0), Operand(104, 0, 8, 4)
    backwards, adjacent, empty = Operand(146, -16, 4, 0), Operand(150, 0, 4, 0), Operand(0, 0, 0, 0)
    assert joined_spans([adjacent, inside, empty, backwards, whole]) == [[100, 150], [150, 154]]


def test_the_fault_flag_comes_back(executor):
    assert mi.take(mx.arange(5), lazy([4])).tolist() == [4]
    assert not executor.flagged
    with pytest.raises(IndexError, match="index 5 "):
        mi.take(mx.arange(5), lazy([5])).tolist()
    assert executor.flagged
