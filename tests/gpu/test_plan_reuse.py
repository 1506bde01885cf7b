"""A job is planned once, and its plan serves only the calls that it fits."""

import mlx.core as mx
import numpy as np

import mlx_indexing as mi
from mlx_indexing._ext import _testing
from tests.support.arrays import lazy
from tests.support.marks import METAL_TOOLING
from tools.stand_ins import Emulated, PlanExecutor, standing_in


def plans_made_by(work):
    before = _testing.plans_made()
    work()
    return _testing.plans_made() - before


def test_the_calls_plan_serves_its_evaluation_and_later_calls():
    def step():
        table = mx.contiguous(mx.ones((50, 8)))
        rows = mi.take(table, lazy([3, 1, 4]), 0)
        mx.eval(mi.cumsum(rows, 1))

    with standing_in(PlanExecutor()) as gpu:
        assert [plans_made_by(step) for _ in range(3)] == [2, 0, 0]
    assert len(gpu.plans) == 6
    with standing_in(PlanExecutor()):
        assert plans_made_by(step) == 2


def test_a_donated_input_has_a_plan_without_the_copy():
    def assign(cache):
        return mi.slice_assign(cache, mx.ones((1, 8)), 3)

    with standing_in(PlanExecutor()) as gpu:
        held = mx.ones((50, 8))
        for _ in range(2):
            mx.eval(assign(held))
            mx.eval(assign(mx.ones((50, 8))))
    assert [len(plan["dispatches"]) for plan in gpu.plans] == [2, 1, 2, 1]


def test_only_so_many_plans_are_kept():
    with standing_in(PlanExecutor()):
        for _ in range(2):
            assert plans_made_by(lambda: [mi.arange(n) for n in range(1, 1001)]) == 1000


class TestInTheEmulator:
    pytestmark = METAL_TOOLING

    def test_calls_of_one_shape_differ_by_layout_alignment_donation_and_settings(self):
        numbers = np.arange(400, dtype=np.float32)
        views = [
            *(lambda x, i=i: x[i : i + 96].reshape(8, 12) for i in range(5)),
            lambda x: x[:96].reshape(12, 8).T,
            lambda x: x[:192].reshape(8, 24)[:, ::2],
            lambda x: x[:96].reshape(8, 12)[::-1],
            lambda x: x[:96].reshape(8, 12) + 0,  # nobody holds this one
        ]
        base, ids = mx.array(numbers), [7, 9, 7]
        with standing_in(Emulated()):
            for view in views * 2:
                a = view(numbers)
                for mode in ("clip", "wrap"):
                    taken = mi.take(view(base), lazy(ids), 0, mode=mode)
                    assert np.array_equal(taken, a.take(ids, 0, mode=mode))
                added = a.copy()
                added[7] += 2
                assert np.array_equal(mi.index_add(view(base), lazy(ids), 1, mode="drop"), added)
                assert np.array_equal(mi.cumsum(view(base), 1), a.cumsum(1))
