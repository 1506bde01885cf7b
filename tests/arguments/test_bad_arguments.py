"""Bad arguments are refused at the call, in a message that starts with the op's name."""

import inspect

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support.arrays import to_mx
from tests.table import for_ops, takes_indices
from tests.table.checks import naming
from tests.table.record import ORDINARY


def refusal(op, call, exception):
    with naming(op, call), pytest.raises(exception, match=rf"^\[{op.name}\] ") as caught:
        op.run(call, map(to_mx, call.arrays))
    return caught.value


def has_parameter(name):
    return lambda op: name in inspect.signature(op.reference).parameters


@for_ops()
def test_recorded_errors(op):
    for exception, call in op.errors:
        refusal(op, call, exception)


@for_ops(has_parameter("axis"))
def test_a_bad_axis(op):
    for call in op.samples(ORDINARY):
        rank = max(x.ndim for x in call.arrays[: 2 if op.name == "linear_scan" else 1])
        for axis in (rank, -rank - 1):
            error = refusal(op, call.with_options(axis=axis), ValueError)
            assert isinstance(error, IndexError)
            assert str(axis) in str(error)


@for_ops(takes_indices)
@pytest.mark.parametrize("dtype", [np.float32, bool])
def test_indices_that_are_not_integers(op, dtype):
    for call in op.samples(ORDINARY):
        for which, x in enumerate(call.arrays):
            if x.dtype.kind == "i":
                arrays = call.arrays
                arrays[which] = x.astype(dtype)
                refusal(op, call.with_arrays(arrays), TypeError)


@for_ops(lambda op: op.indexed)
def test_an_unknown_mode(op):
    for call in op.samples(ORDINARY):
        assert "ignore" in str(refusal(op, call.with_options(mode="ignore"), ValueError))


@for_ops(has_parameter("reduce"))
def test_an_unknown_reduction(op):
    for call in op.samples(ORDINARY):
        assert "median" in str(refusal(op, call.with_options(reduce="median"), ValueError))


@pytest.mark.parametrize("value", [None, "1", [1, None], [2**70]])
def test_what_is_not_numbers_is_named(value):
    with pytest.raises(TypeError, match=r"\[cumsum\] .* is not made of numbers"):
        mi.cumsum(value)


def test_a_list_may_hold_numpy_values():
    rows = np.array([[1, 2], [3, 4]], np.float32)
    assert mi.cumsum(list(rows), 0).tolist() == [[1, 2], [4, 6]]
    assert mi.cumsum(list(rows[0])).tolist() == [1, 3]


def test_an_empty_history_may_have_any_dtype():
    (penalize,) = mi.make_logits_processors(repetition_penalty=2.0)
    assert penalize(mx.array([]), mx.array([[1.0, 2.0]])).tolist() == [[1, 2]]
