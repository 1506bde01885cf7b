"""Which calls the patch leaves to MLX on a GPU stream.

MLX's op stays wherever ours is not safer, more accurate or fewer dispatches. The facts about MLX
are from its source, in mlx/backend/metal.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

import mlx_indexing as mi
from mlx_indexing._native import ext
from mlx_indexing._types import INEXACT, MAX_SIZE, Stream

# It takes the arguments of MLX's op, and says whether that op serves them as well as ours. It may
# raise what MLX would.
Rule = Callable[..., bool]

# MLX sorts a row in blocks of this many elements, or of half as many 64-bit ones.
_SORTED_BLOCK = 2048
# Its sort has no kernel for the first, and its gradient none for the second.
_NOT_SORTED_BY_MLX = frozenset((mx.bool_, mx.complex64))
# MLX's arange rounds each position to the first two, and has no kernel for the last.
_NOT_COUNTED_BY_MLX = frozenset((mx.float16, mx.bfloat16, mx.complex64))
# MLX's arange holds its start in a double.
_WHOLE_DOUBLES_END = 2**53


def sort_dispatches_of_mlx(length: int, itemsize: int) -> int:
    """One for a block. More blocks add two for each round of merging, and a copy."""
    blocks = -(-length // (_SORTED_BLOCK // 2 if itemsize > 4 else _SORTED_BLOCK))
    return 1 if blocks <= 1 else 2 + 2 * (blocks - 1).bit_length()


def _may_have_rows_out_of_order(a: mx.array, length: int) -> bool:
    """MLX's sort of one block takes rows in the order of memory. That is the wrong one if they lie
    along two axes that are transposed, and `vmap` may hide one of those.
    """
    shape = a.shape
    return len(shape) - shape.count(1) - (length > 1) + ext.is_tracer(a) > 1


def _sorts_as_cheaply(
    ours: Callable[..., mx.array], a: Any, axis: Any, stream: Stream, *k: Any
) -> bool:
    """MLX sorts whole rows for every op of order."""
    # It locates rows in 32 bits.
    if type(a) is not mx.array or a.dtype in _NOT_SORTED_BY_MLX or a.size > MAX_SIZE:
        return False
    length = a.size if axis is None else a.shape[axis]
    stock = 1 if length <= _SORTED_BLOCK // 2 else sort_dispatches_of_mlx(length, a.itemsize)
    if stock == 1:
        return axis is None or not _may_have_rows_out_of_order(a, length)
    planned = ext.dispatches_between([a], ours(a, *k, axis, stream=stream))
    return planned is None or planned >= stock


def _sorting(ours: Callable[..., mx.array]) -> Rule:
    return lambda a, axis=-1, *, stream=None: _sorts_as_cheaply(ours, a, axis, stream)


def _partitioning(ours: Callable[..., mx.array]) -> Rule:
    return lambda a, kth, axis=-1, *, stream=None: _sorts_as_cheaply(ours, a, axis, stream, kth)


def _selecting(a: Any, k: Any, axis: Any = -1, *, stream: Stream = None) -> bool:
    return _sorts_as_cheaply(mi.topk, a, axis, stream, k)


def _is_plain_scan(a: Any, axis: Any) -> bool:
    """MLX's scan can write past its result along an axis of length 1 in a slice, and in a
    transposed array of more than two axes. It also lacks some derivatives, even of integers.
    """
    if type(a) is not mx.array or ext.is_tracer(a):
        return False
    return a.size > 1 if axis is None else a.ndim <= 2 and a.shape[axis] > 1


def _is_exact_scan(a: Any, axis: Any = None, *, dtype: Any = None, **_: Any) -> bool:
    """MLX accumulates in the result's dtype, which loses nothing only for integers."""
    return _is_plain_scan(a, axis) and a.dtype not in INEXACT and dtype not in INEXACT


def _is_real_extreme(a: Any, axis: Any = None, **_: Any) -> bool:
    """A running maximum is exact."""
    return _is_plain_scan(a, axis) and a.dtype != mx.complex64


def _has_one_dtype(sorted_sequence: Any, values: Any, side: Any = None, **_: Any) -> bool:
    """MLX rounds two dtypes to a common one, and cannot map over the sequence."""
    if not type(sorted_sequence) is type(values) is mx.array:
        return False
    return sorted_sequence.dtype == values.dtype and not ext.is_tracer(sorted_sequence)


def _is_by_a_number(array: Any, repeats: Any, axis: Any = None, *, stream: Stream = None) -> bool:
    return type(repeats) is int


def _keeps_numbers_whole(condition: Any, x: Any, y: Any, *, stream: Stream = None) -> bool:
    """MLX cuts a Python int to 32 bits beside a bool array."""
    number, other = (x, y) if type(x) is int else (y, x)
    if type(number) is not int or abs(number) <= MAX_SIZE:
        return True
    return type(other) is mx.array and other.dtype != mx.bool_


def _counts_exactly(
    start: Any = 0, stop: Any = 0, step: Any = None, dtype: Any = None, *, stream: Stream = None
) -> bool:
    dtype = step if type(step) is mx.Dtype else dtype
    is_whole = bool(abs(start) + abs(stop or 0) < _WHOLE_DOUBLES_END)
    return is_whole and dtype not in _NOT_COUNTED_BY_MLX


# Every patched name of mlx.core. Those with no rule are always ours, as are subscripts with arrays.
LEFT_TO_MLX: dict[str, Rule | None] = {
    # Ours check their indices.
    **dict.fromkeys(("take", "take_along_axis", "put_along_axis")),
    # MLX composes it of a sort and a dozen other ops.
    "unique": None,
    # Its result is always a float.
    "logcumsumexp": None,
    **dict.fromkeys(("cumsum", "cumprod", "cumulative_sum", "cumulative_prod"), _is_exact_scan),
    **dict.fromkeys(("cummax", "cummin"), _is_real_extreme),
    "sort": _sorting(mi.sort),
    "argsort": _sorting(mi.argsort),
    "partition": _partitioning(mi.partition),
    "argpartition": _partitioning(mi.argpartition),
    "topk": _selecting,
    "searchsorted": _has_one_dtype,
    "repeat": _is_by_a_number,
    "where": _keeps_numbers_whole,
    "arange": _counts_exactly,
}
