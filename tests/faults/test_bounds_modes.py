"""Indices and offsets outside their axis, in every mode, computed or lazy."""

import itertools

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support.arrays import BFLOAT16, FLOAT32, INT32, INTEGERS, LAYOUTS, lazy, to_mx
from tests.support.backends import is_slow
from tests.table import BY_NAME, for_ops
from tests.table.checks import assert_matches, check, fault_of, fetch, naming, reports
from tests.table.record import ORDINARY, Call
from tests.table.rules import OutOfBounds

MODES = ("raise", "fill", "drop", "clip", "wrap")
WITH_EMPTIES = (*ORDINARY, ((0,), 0), ((3, 0), 0), ((0, 2), 0))


def faulty_calls(op, geometries=WITH_EMPTIES, rounds=2, **options):
    calls = op.samples(geometries, rounds, mode="raise", **options)
    found = [(call, fault) for call in calls if (fault := fault_of(op, call))]
    assert found
    return found


@for_ops(lambda op: op.indexed)
def test_every_mode_and_index_dtype(backend, op):
    geometries = itertools.cycle(WITH_EMPTIES)
    wraps = itertools.cycle((None, False, True))
    for mode, index_dtype, place in itertools.product(MODES, INTEGERS, (to_mx, lazy)):
        options = {"mode": mode, "index_dtype": index_dtype, "wrap_negative": next(wraps)}
        for call in op.samples([next(geometries)], **options):
            check(op, call, place)


@for_ops(lambda op: op.indexed)
def test_modes_across_blocks_and_layouts(backend, op):
    geometries = [((1031,), 0), ((131, 48), 0)] + ([] if is_slow(backend) else [((70_001,), 0)])
    layouts = itertools.cycle((lazy, *LAYOUTS))
    for mode, geometry in itertools.product(("raise", "fill", "clip", "wrap"), geometries):
        recipes = list(op.recipes([geometry], mode=mode, density=1))
        for recipe in recipes[:: 2 if geometry[0][0] > 2000 else 1]:
            check(op, recipe(), next(layouts))


@for_ops(lambda op: op.indexed or op.name == "bincount")
def test_computed_indices_are_checked_during_the_call(backend, op):
    for call, fault in faulty_calls(op):
        operands = [(to_mx if x.dtype.kind == "i" else lazy)(x) for x in call.arrays]
        with naming(op, call), reports(op, fault):
            op.run(call, operands)


@for_ops(lambda op: op.indexed in ("gather", "scatter"))
def test_a_lazy_fault_gives_zero_or_skips_and_is_raised_later(backend, op):
    for dtype in (FLOAT32, BFLOAT16, INT32):
        for call, fault in faulty_calls(op, ORDINARY, dtype=dtype):
            if not any(isinstance(x, int) for x in call.args[1:] if op.name == "slice_assign"):
                with naming(op, call):
                    result = op.run(call, map(lazy, call.arrays))
                    with reports(op, fault):
                        mx.eval(result)
                    zero = {"fill_value": 0} if op.indexed == "gather" else {}
                    assert_matches(op, call.with_options(mode="fill", **zero), fetch(result))


@pytest.mark.parametrize("place", [to_mx, lazy], ids=["computed", "lazy"])
class TestOneBadIndex:
    def test_the_message(self, backend, place):
        with pytest.raises(IndexError) as caught:
            mi.eval(mi.take(mx.arange(5), place(np.array([0, 4, 7, 9])), axis=0))
        message = "[take] index 7 (at position 2) is out of bounds for axis 0 with size 5"
        assert str(caught.value) == message

    def test_the_axis_is_named(self, backend, place):
        with pytest.raises(IndexError, match=r"index -4 \(at position 3\).* axis 1 with size 3"):
            mi.eval(mi.take(mx.zeros((9, 3)), place(np.array([[0, 1], [2, -4]])), axis=1))

    @pytest.mark.parametrize("name", ["take", "index_add"])
    def test_the_first_of_many_is_named(self, backend, place, name):
        indices = np.zeros(70_001, np.int32)
        indices[34_567:] = np.arange(5, 5 + 70_001 - 34_567)
        values = [1.0] if name == "index_add" else []
        check(BY_NAME[name], Call(np.zeros(5, np.float32), indices, *values), place)

    @pytest.mark.parametrize("index", [np.int64(2**32 + 1), np.uint64(2**64 - 1), np.uint8(255)])
    def test_it_is_read_at_full_width(self, backend, place, index):
        with reports(BY_NAME["take"], OutOfBounds(f"index {index} ")):
            mi.eval(mi.take(mx.arange(5), place(np.array([index]))))

    def test_each_coordinate_has_its_own_axis(self, backend, place):
        with pytest.raises(IndexError, match=r"index 3 .* axis 1 with size 3"):
            mi.eval(mi.gather_nd(mx.zeros((4, 3)), place(np.array([[0, 3]]))))

    def test_rows_of_width_zero_are_checked(self, backend, place):
        for op in (mi.embedding, lambda a, i: mi.index_add(a, i, 1.0)):
            with pytest.raises(IndexError, match="index 4 "):
                mi.eval(op(mx.zeros((4, 0)), place(np.array([4]))))

    def test_a_short_source_for_masked_scatter(self, backend, place):
        a, mask = np.zeros(4, np.float32), np.array([True, False, True, True])
        check(BY_NAME["masked_scatter"], Call(a, mask, np.ones(2, np.float32)), place)
        check(BY_NAME["masked_scatter"], Call(a, mask, np.ones(0, np.float32)), place)

    def test_bincount_can_drop_padding(self, backend, place):
        ids = place(np.array([2, -1, 2, 0]))
        assert mi.bincount(ids, length=3, mode="drop").tolist() == [1, 0, 2]

    def test_the_extremes_of_64_bits_overflow_nothing(self, backend, place):
        row = np.arange(3, dtype=np.float32)
        for extreme in map(np.array, (2**63 - 1, 2**63 - 2, 1 - 2**63, -(2**63), 2**64 - 1)):
            check(BY_NAME["bincount"], Call(extreme[None], length=3), place)
            for mode in MODES:
                check(BY_NAME["take"], Call(row, extreme, mode=mode), place)
                check(BY_NAME["slice_assign"], Call(row, row[1:] + 5, extreme, mode=mode), place)

    def test_negative_repeat_counts(self, backend, place):
        with pytest.raises((ValueError, IndexError), match=r"^\[repeat\]"):
            mi.eval(mi.repeat(mx.arange(3), place(np.array([2, -1, 2])), size=3))


@pytest.mark.parametrize("indices", [7, [1, 7], np.array([7]), 2**40, [2**40], [-(2**40)]])
def test_host_indices_are_checked_during_the_call(indices):
    with pytest.raises(IndexError, match=rf"^\[take\] index {np.ravel(indices)[-1]} "):
        mi.take(mx.arange(5), indices)


def test_a_bag_skips_a_bad_id_unless_it_has_a_fill_value(backend):
    def mean(**options):
        table = mx.array([[2.0], [6.0]])
        bag = mi.embedding_bag(table, [1, -1], [0, 2], "mean", [1, 3], mode="fill", **options)
        return bag.item()

    assert (mean(), mean(fill_value=0), mean(fill_value=2)) == (6, 3, 6)


@pytest.mark.parametrize("offsets", [[0], [0, 0], [2, 3], [0, 1]])
def test_a_lazy_id_in_no_bag_is_still_checked(backend, offsets):
    bags = mi.embedding_bag(mx.ones((3, 2)), mx.array([0, 7, 1]) + 0, offsets)
    with pytest.raises(IndexError, match=r"index 7 \(at position 1\)"):
        mi.eval(bags)
