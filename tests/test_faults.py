"""How a fault that a kernel finds reaches the caller."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.table import for_ops, process
from tests.table.arrays import lazy, to_mx
from tests.table.record import ORDINARY


def faulty(index=7, **options):
    return mi.take(mx.arange(5.0), lazy([1, index]), **options)


def raises_fault(index=7):
    return pytest.raises(IndexError, match=rf"^\[take\] index {index} \(at position 1\)")


def assert_all_is_well():
    result = mi.take(mx.arange(5), lazy([4, 0]))
    mi.eval(result)
    mi.check()
    assert result.tolist() == [4, 0]


def test_eval_reports_it_once(backend):
    result = faulty()
    with raises_fault():
        mi.eval(result)
    mi.eval(result)
    np.testing.assert_array_equal(result, [1, np.nan])
    assert_all_is_well()


def test_eval_takes_trees(backend):
    with raises_fault():
        mi.eval({"a": [mx.ones(2), (faulty() + 1,)]}, mx.zeros(1))


def test_check_waits_for_the_stream(backend):
    for stream in (None, mx.new_stream(mx.cpu)):
        slow_seven = mx.sort(mx.arange(1 << 19, stream=mx.cpu), stream=mx.cpu)[6:8]
        mx.async_eval(mi.take(mx.arange(7.0), slow_seven, stream=stream))
        with raises_fault():
            mi.check()
        assert_all_is_well()


@for_ops()
def test_the_next_op_reports_it(op):
    call = next(op.samples(ORDINARY))
    operands = list(map(to_mx, call.arrays))
    mx.eval(faulty())
    with raises_fault():
        op.run(call, operands)
    mi.eval(op.run(call, operands))


def test_stock_mlx_is_not_disturbed(backend):
    result, neighbour = faulty(), mx.arange(3) + 1
    mx.eval(result, neighbour)
    assert (neighbour * 2).tolist() == [2, 4, 6]
    with raises_fault():
        mi.check()


def test_an_op_that_is_never_evaluated_reports_nothing(backend):
    faulty()
    assert_all_is_well()


def test_a_dropped_result_still_reports(backend):
    mx.eval(faulty().sum())
    with raises_fault():
        mi.check()


def test_of_several_faults_the_first_is_reported(backend):
    first = faulty(7)
    second = mi.take(first, mx.depends(lazy([0, 9]), first))
    with raises_fault(7):
        mi.eval(second)
    # Whether the second is dropped or kept is open, but nothing may be reported twice.
    try:
        mi.check()
    except IndexError as error:
        assert "index 9 " in str(error)
    assert_all_is_well()


def test_other_modes_record_nothing(backend):
    mi.eval([faulty(mode=mode) for mode in ("fill", "drop", "clip", "wrap")])
    assert_all_is_well()


def test_a_compiled_function_recovers(backend):
    lookup = mx.compile(lambda ids: mi.take(mx.arange(5), ids))
    for index in (7, 8):
        with raises_fault(index):
            mi.eval(lookup(mx.array([1, index])))
        result = lookup(mx.array([1, 2]))
        mi.eval(result)
        assert result.tolist() == [1, 2]


@pytest.mark.parametrize(
    "use",
    [
        lambda x, ids: mi.take(x, ids, 0),
        lambda x, ids: mi.embedding(x, ids),
        lambda x, ids: mi.take_along_axis(x, ids[:, None], 0),
        lambda x, ids: mi.gather_nd(x, ids[:, None]),
        lambda x, ids: mi.index_add(mx.zeros((5, 2)), ids, x[:2]),
        lambda x, ids: mi.index_put(x, ids, 0.0),
        lambda x, ids: mi.embedding_bag(x, ids, [0, 2]),
        lambda x, ids: mi.segment_reduce(x, ids),
    ],
    ids=lambda use: use.__code__.co_names[1],
)
def test_the_backward_pass_checks_too(backend, use):
    """The gradient of a sum needs no forward value, so the forward op never runs."""
    gradient = mx.grad(lambda x: use(x, lazy([1, 7])).sum())(mx.ones((5, 2)))
    with pytest.raises(IndexError, match="out of bounds"):
        mi.eval(gradient)
    assert_all_is_well()


def test_a_fault_of_both_passes_is_raised_once(backend):
    with raises_fault():
        mi.eval(mx.value_and_grad(lambda x: mi.take(x, lazy([1, 7])).sum())(mx.ones(5)))
    assert_all_is_well()


def test_a_fault_stays_in_its_own_thread(backend):
    with ThreadPoolExecutor(1) as worker:
        worker.submit(lambda: mx.eval(faulty(8))).result()
        assert_all_is_well()
        mx.eval(faulty(9))
        with raises_fault(8):
            worker.submit(mi.check).result()
        worker.submit(assert_all_is_well).result()
        with raises_fault(9):
            mi.check()


def test_a_function_compiled_in_one_thread_reports_to_its_caller(backend):
    lookup = mx.compile(lambda ids: mi.take(mx.arange(5), ids))
    mi.eval(lookup(mx.array([1, 2])))
    with ThreadPoolExecutor(1) as worker, raises_fault():
        worker.submit(lambda: mi.eval(lookup(mx.array([1, 7])))).result()
    assert_all_is_well()


class TestAtExit:
    FAULT = "mi.take(mx.arange(5), mx.array([1, 6]) + 1)"

    @pytest.mark.parametrize(
        "script",
        [
            f"mx.eval({FAULT})",
            f"mx.async_eval({FAULT})",
            f"import sys; mx.eval({FAULT}); sys.exit(0)",
            f"import threading; threading.Thread(target=lambda: mx.eval({FAULT})).start()",
        ],
        ids=["eval", "async_eval", "sys.exit", "finished thread"],
    )
    def test_an_unreported_fault_is_printed_and_fails_the_process(self, script):
        result = process.run(f"print('buffered output'); {script}")
        assert result.returncode > 0
        assert result.stderr.count("[take] index 7 (at position 1) is out of bounds") == 1
        assert result.stdout == "buffered output\n"

    def test_a_caught_fault_leaves_no_trace(self):
        result = process.run(f"""
            try:
                mi.eval({self.FAULT})
            except IndexError:
                print("caught")
        """)
        assert (result.returncode, result.stdout, result.stderr) == (0, "caught\n", "")
