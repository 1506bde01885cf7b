"""Runs a call and compares it with the reference."""

from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support.arrays import FLOAT64, is_inexact, to_mx, to_np, widen
from tests.table.rules import OutOfBounds


def leaves(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def fetch(result):
    """The outputs in NumPy, after reporting any fault."""
    mi.eval(*leaves(result))
    return [to_np(output) for output in leaves(result)]


@contextmanager
def naming(op, call, *details):
    """Adds the sample to the report of whatever goes wrong."""
    try:
        yield
    except BaseException as error:
        error.add_note(" ".join([f"in {op.name}{call}", *map(str, details)]))
        raise


def _assert_everywhere(agrees, actual, expected):
    if not agrees.all():
        wrong = np.flatnonzero(~agrees)
        raise AssertionError(
            f"{wrong.size} of {agrees.size} elements differ, first at {wrong[:5]}: "
            f"got {actual.flat[wrong[:5]]}, expected {expected.flat[wrong[:5]]}"
        )


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.tobytes() != expected.tobytes():
        bits = f"u{actual.itemsize}"
        _assert_everywhere(actual.view(bits) == expected.view(bits), actual, expected)


def assert_close(actual, expected, terms=1, floor=1.0):
    """Allows one rounding of the result, plus the accumulator's error over `terms` operations."""
    if not is_inexact(expected.dtype):
        return assert_same_bits(actual, expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.tobytes() == expected.tobytes():
        return
    result = ml_dtypes.finfo(expected.dtype)
    accumulator = np.finfo(np.float64 if expected.dtype == FLOAT64 else np.float32)
    drift = float(accumulator.eps) * (32 + np.sqrt(terms))
    with np.errstate(all="ignore"):
        got, want = widen(actual), widen(expected)
        allowed = (float(result.eps) + drift) * abs(want) + drift * floor
        near = np.isfinite(want) & (abs(got - want) <= allowed + float(result.smallest_subnormal))
        _assert_everywhere(near | (got == want) | (np.isnan(got) & np.isnan(want)), got, want)


def assert_matches(op, call, outputs, expected=None, repeats_factors=False):
    expected = leaves(op.expected(call) if expected is None else expected)
    terms = max((x.size for x in call.arrays), default=1)
    if repeats_factors and "prod" in [
        x for x in (*call.args, *call.kwargs.values()) if isinstance(x, str)
    ]:
        # Products of the same factors round alike, so their errors add up instead of cancelling.
        terms **= 2
    for actual, wanted in zip(outputs, map(np.asarray, expected), strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        with np.errstate(all="ignore"):
            actual, wanted = op.canonical(call, actual), op.canonical(call, wanted)
        if op.moves_bits and call.kwargs.get("reduce") is None:
            assert_same_bits(actual, wanted)
        else:
            assert_close(actual, wanted, terms, op.error_floor(wanted))


@contextmanager
def reports(op, fault):
    """Expects the IndexError that the reference's `fault` describes, and no second one."""
    with pytest.raises(IndexError) as caught:
        yield
    mi.check()
    assert str(caught.value).startswith(f"[{op.name}] ")
    for phrase in ("out of bounds", *fault.args):
        assert phrase in str(caught.value)


def fault_of(op, call):
    try:
        op.expected(call)
    except OutOfBounds as fault:
        return fault
    return None


def check(op, call, place=to_mx, repeats_factors=False):
    """The op gives the reference's result or fault, and leaves its inputs as they were."""
    with naming(op, call, "placed by", getattr(place, "__name__", place)):
        operands = [place(x) for x in call.arrays]
        try:
            expected = op.expected(call)
        except OutOfBounds as fault:
            with reports(op, fault):
                fetch(op.run(call, operands))
        else:
            result = op.run(call, operands)
            assert isinstance(result, tuple) == isinstance(expected, tuple)
            assert_matches(op, call, fetch(result), expected, repeats_factors)
        for operand, original in zip(operands, call.arrays, strict=True):
            assert_same_bits(to_np(operand), original)
