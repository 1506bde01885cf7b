"""The thread count changes no bit of any result."""

import itertools
import os

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support.arrays import BFLOAT16, lazy, to_mx
from tests.support.nucleus import FILTERS, KINDS, make_logits
from tests.support.tuning import tuning
from tests.table import for_ops
from tests.table.calculus import Differentiable
from tests.table.checks import assert_same_bits, fetch, naming

GEOMETRIES = (((300_007,), 0), ((6251, 48), 0), ((301, 1000), 1))


@pytest.fixture(autouse=True)
def _on_the_cpu_restoring_the_count():
    count = mi.get_num_threads()
    with mx.stream(mx.cpu):
        yield
    mi.set_num_threads(count)


def assert_repeatable(compute):
    runs = []
    for count in (1, 2, 8, 8):
        mi.set_num_threads(count)
        runs.append(fetch(compute()))
    for run in runs[1:]:
        for got, first in zip(run, runs[0], strict=True):
            assert_same_bits(got, first)


@for_ops()
def test_results(op):
    dtypes = itertools.cycle([op.dtypes[0]] * 3 + [BFLOAT16] * (BFLOAT16 in op.dtypes))
    for geometry, skew in zip(GEOMETRIES, ("hot", "uniform", "few"), strict=True):
        options = {"dtype": next(dtypes), "values": "distinct", "skew": skew, "density": 1}
        next(dtypes)
        for call in op.samples([geometry], **options):
            operands = list(map(to_mx, call.arrays))
            with naming(op, call):
                assert_repeatable(lambda: op.run(call, operands))  # noqa: B023


@for_ops(lambda op: op.differentiable)
def test_gradients(op):
    for call in op.samples([((2503, 48), 0)], values="distinct", skew="hot", density=1):
        f = Differentiable(op, call)
        if f.primals:
            cotangent = to_mx(f.random_like(f.output))
            with naming(op, call):
                assert_repeatable(lambda: mx.vjp(f, f.primals, [cotangent])[1])  # noqa: B023


@pytest.mark.parametrize("reduce", ["min", "max"])
@pytest.mark.parametrize("row", [(), (4,), (5,)])
def test_which_zero_or_nan_wins_whatever_the_number_of_private_copies(reduce, row):
    rng, slots = np.random.default_rng(3), 4 * tuning.kMaxTileEntries
    count = tuning.kMaxPrivateCopies * tuning.kMinUpdatesPerCopiedElement * slots
    ids = np.where(rng.random(count) < 0.5, 7, rng.integers(0, slots, count))
    zeros = rng.integers(0, 2, (count, *row), np.uint32) << 31
    nans = rng.integers(0x7FC00000, 0x7FFFFFFF, zeros.shape, np.uint32)
    values = np.where(rng.random(zeros.shape) < 0.002, nans, zeros).view(np.float32)
    # The last NaN of the hot slot opens a tile, in the share of a copy that starts there.
    values[count // 2 :][ids[count // 2 :] == 7] = 0
    ids[count * 3 // 4], values[count * 3 // 4] = 7, np.nan
    assert_repeatable(lambda: mi.group_reduce(values, ids, slots, reduce).view(mx.uint32))


@pytest.mark.parametrize("batch", [1, 5])
def test_sampling(batch):
    logits = mx.array(np.stack([make_logits(kind, 152_064) for kind in KINDS[:batch]]))
    keys = mx.random.split(mx.random.key(0), batch)
    assert_repeatable(
        lambda: [
            output
            for settings in (*FILTERS, {})
            for output in mi.sample(logits, key=keys, return_logprobs=True, **settings)
        ]
    )


@pytest.mark.parametrize("count", [1, 2, 8])
def test_the_first_fault_is_named(count):
    mi.set_num_threads(count)
    assert mi.get_num_threads() == count
    indices = np.zeros(1_000_003, np.int32)
    indices[123_457::1000] = 9
    with pytest.raises(IndexError, match="at position 123457"):
        mi.eval(mi.take(mx.zeros(5), lazy(indices)))


@pytest.mark.parametrize("count", [0, -1])
def test_a_bad_count(count):
    with pytest.raises(ValueError, match=r"^\[set_num_threads\] "):
        mi.set_num_threads(count)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="the pool is Linux's")
def test_no_thread_is_left_pinned():
    a, indices = mx.ones(300_000), mx.zeros(300_000, mx.int32)
    for _ in range(500):
        mi.eval(mi.take(a, indices))
    allowed = {frozenset(os.sched_getaffinity(int(t))) for t in os.listdir("/proc/self/task")}
    assert allowed == {frozenset(os.sched_getaffinity(0))}
