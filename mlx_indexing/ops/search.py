"""Searching sorted sequences, without rounding either side to the other's dtype."""

import contextlib
from typing import Literal

import mlx.core as mx

from mlx_indexing._composition import widened, with_rank
from mlx_indexing._conversion import as_array, as_unrounded
from mlx_indexing._ext import SearchOutput
from mlx_indexing._native import ext
from mlx_indexing._types import FLOATS, INEXACT, INTEGERS, ArrayLike, Stream

_SIDES = {"left": SearchOutput.LEFT, "right": SearchOutput.RIGHT}
_SIGNIFICAND_BITS = {mx.bfloat16: 8, mx.float16: 11, mx.float32: 24, mx.float64: 53}


def _is_narrow(given: ArrayLike, array: mx.array) -> bool:
    """Whether the operand's own dtype is inexact, with less precision than float64."""
    if isinstance(given, mx.array) or array.dtype != mx.float32:
        return array.dtype in INEXACT and array.dtype != mx.float64
    return getattr(getattr(given, "dtype", None), "itemsize", 8) < 8


def _operands(op: str, given_sequence: ArrayLike, given: ArrayLike) -> tuple[mx.array, mx.array]:
    """Typed floats keep their 64 bits, except beside narrower floats, which were rounded alike."""
    if isinstance(given_sequence, mx.array) and isinstance(given, mx.array):
        return given_sequence, given
    sequence, values = as_array(op, given_sequence), as_array(op, given)
    if not (_is_narrow(given_sequence, sequence) or _is_narrow(given, values)):
        sequence, values = as_unrounded(op, given_sequence), as_unrounded(op, given)
    if _cannot_promote(sequence, values) and isinstance(given, int | float | list):
        # Most typed numbers exist in the sequence's dtype, and then need only one search.
        with contextlib.suppress(ValueError):
            adopted = as_array(op, given, sequence.dtype)
            if ext.is_ready(adopted) and adopted.tolist() == values.tolist():
                return sequence, adopted
    return sequence, values


def _cannot_promote(sequence: mx.array, values: mx.array) -> bool:
    """Whether promotion would round an integer, or take an integer sequence off the GPU."""
    if sequence.dtype == values.dtype:
        return False
    common = mx.result_type(sequence, values)
    if common == mx.float64 and sequence.dtype in INTEGERS:
        return True
    bits = max(8 * a.itemsize if a.dtype in INTEGERS else 0 for a in (sequence, values))
    return common in FLOATS and bits > _SIGNIFICAND_BITS[common]


def _neighbours(op: str, x: mx.array, dtype: mx.Dtype) -> tuple[mx.array, mx.array, mx.array]:
    """`(n, x < n, x > n)`, where `n` has `dtype`, and no value of that lies between it and `x`."""
    if dtype in FLOATS:
        near = x.astype(dtype)
        whole, near_is_less, near_is_more = _neighbours(op, near, x.dtype)
        is_same = x == whole
        return near, (x < whole) | (is_same & near_is_more), (x > whole) | (is_same & near_is_less)
    lowest, highest = mx.iinfo(dtype).min, mx.iinfo(dtype).max
    if x.dtype in INTEGERS:
        inside = mx.clip(x, max(lowest, mx.iinfo(x.dtype).min), min(highest, mx.iinfo(x.dtype).max))
        return inside.astype(dtype), x < inside, x > inside
    x = x.astype(widened(x.dtype))
    # Both limits are powers of two or 0, which floats hold exactly. NaN is past the end.
    is_before_end = x < float(highest + 1)
    truncated = mx.maximum(x, float(lowest)).astype(dtype)
    near = ext.select(op, is_before_end, truncated, as_array(op, highest, dtype), stream=None)
    back = near.astype(x.dtype)
    return near, x < back, (x > back) | ~is_before_end


def _stream_for(operand: mx.array, stream: Stream) -> Stream:
    """A GPU has no float64."""
    return mx.cpu if operand.dtype == mx.float64 else stream


def searchsorted(
    sorted_sequence: ArrayLike,
    values: ArrayLike,
    side: Literal["left", "right"] = "left",
    *,
    stream: Stream = None,
) -> mx.array:
    """For each value, the place where inserting it keeps the sequence sorted.

    The two may differ in dtype, and are compared exactly.

    Args:
        sorted_sequence: An array that ascends along its last axis. Its leading axes, if any,
            broadcast with those of `values`.
        values: What to look for.
        side: Whether a value goes to the "left" or the "right" of its equals.

    Returns:
        A uint32 array of the shape of `values`, after that broadcast. Beside several sequences, a
        scalar counts as one value for each, on an axis of size 1.

    >>> mi.searchsorted(mx.array([1, 2, 2, 4]), [2, 3], side="right").tolist()
    [3, 3]
    """
    op = "searchsorted"
    if side not in ("left", "right"):
        raise ValueError(f"[{op}] side must be 'left' or 'right', but is {side!r}")
    sequence, values = _operands(op, sorted_sequence, values)
    if sequence.ndim == 0:
        raise ValueError(f"[{op}] the sequence needs at least one dimension, but has shape ()")
    stream = _stream_for(sequence, stream)
    if sequence.ndim > 1:
        sequence = with_rank(sequence, values.ndim, stream)
        values = with_rank(values, sequence.ndim, _stream_for(values, stream))
    if not _cannot_promote(sequence, values):
        return ext.search(op, sequence, values, _SIDES[side], stream=stream)

    with mx.stream(_stream_for(values, stream) or mx.default_device()):
        near, is_less, is_more = _neighbours(op, mx.stop_gradient(values), sequence.dtype)
        is_after = ~is_less if side == "right" else is_more
    after, before = (
        ext.search(op, sequence, near, _SIDES[end], stream=stream) for end in ("right", "left")
    )
    return ext.select(op, is_after, after, before, stream=stream)


def isin(
    a: ArrayLike, candidates: ArrayLike, *, invert: bool = False, stream: Stream = None
) -> mx.array:
    """Whether each element of `a` equals any of `candidates`. NaN equals nothing.

    The two may differ in dtype, and are compared exactly, as in `searchsorted`.

    Args:
        a: The elements to test.
        candidates: The values to look among, of any shape, or a Python set.
        invert: Whether to flag the elements that are not among them instead.

    Returns:
        A bool array of the shape of `a`.

    >>> mi.isin(mx.array([5, 2, 7, 2]), [2, 3]).tolist()
    [False, True, False, True]
    """
    op = "isin"
    if isinstance(candidates, set | frozenset):
        candidates = list(candidates)
    values, sequence = _operands(op, a, candidates)
    with mx.stream(_stream_for(values, _stream_for(sequence, stream)) or mx.default_device()):
        sequence = mx.flatten(mx.stop_gradient(sequence))
        sequence = ext.sorted(op, sequence, gives_order=False, descending=False, stream=None)
        if _cannot_promote(sequence, values):
            near, is_less, is_more = _neighbours(op, mx.stop_gradient(values), sequence.dtype)
            found = ext.search(op, sequence, near, SearchOutput.MEMBERSHIP, stream=None)
            found &= ~(is_less | is_more)
        else:
            found = ext.search(op, sequence, values, SearchOutput.MEMBERSHIP, stream=None)
        return ~found if invert else found
