"""Makes MLX arrays of Python numbers, lists, NumPy arrays and other libraries' tensors."""

import contextlib
import math
import reprlib
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_indexing._composition import widened
from mlx_indexing._native import ext
from mlx_indexing._types import FLOATS, INEXACT, INTEGERS, ArrayLike, Scalar, Stream

_LIMITS = {dtype: (mx.iinfo(dtype).min, mx.iinfo(dtype).max) for dtype in INTEGERS}
_INT64_END = 2**63
_WHOLE_TYPES = frozenset((bool, int))
_REAL_TYPES = _WHOLE_TYPES | {float}
# Promotion would take these through float32, the dtype of a list's floats and of uint64 with int32.
_ADOPTED_BY_LISTS = (mx.float64, mx.uint64)
_CONVERSION_ERRORS = (ValueError, OverflowError, RuntimeError, TypeError)


def as_array(op: str, value: Any, dtype: mx.Dtype | None = None) -> mx.array:
    """`value` as an array. `dtype` applies only to what is not an MLX array yet, which must fit."""
    if isinstance(value, mx.array):
        return value
    if type(value) is float and dtype in FLOATS:
        return mx.array(value, dtype)
    if hasattr(value, "__mlx_array__"):
        return as_array(op, value.__mlx_array__())
    try:
        return _converted(value, dtype)
    except _CONVERSION_ERRORS as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"[{op}] cannot make an array of this {type(value).__name__}: {error}") from None


def _converted(value: Any, dtype: mx.Dtype | None) -> mx.array:
    if isinstance(value, Scalar):
        return _scalar(value, dtype)
    if isinstance(value, mx.array):
        return value if dtype is None else value.astype(dtype)
    if isinstance(value, list | tuple):
        is_plain = set(map(type, value)) <= (_WHOLE_TYPES if dtype in INTEGERS else _REAL_TYPES)
        if not is_plain and _holds_opaque_arrays(value):
            return mx.stack([_converted(item, dtype) for item in value])
        if is_plain and value and dtype in INTEGERS:
            _check_fits(min(value), dtype)
            _check_fits(max(value), dtype)
        if is_plain or dtype is None:
            # MLX is the quicker, but refuses NumPy's values in a list, and integers past int64.
            with contextlib.suppress(ValueError, RuntimeError):
                return mx.array(value, dtype)
    numbers = _numbers(value)
    if isinstance(numbers, mx.array):
        if dtype not in INTEGERS:
            return _converted(numbers, dtype)
        numbers = _numbers(numbers.astype(widened(numbers.dtype)))
    if dtype is not None and numbers.size:
        if numbers.dtype.kind == "c":
            _check_fits(numbers.flat[np.argmax(abs(numbers.imag))].item(), dtype)
        if dtype in INTEGERS:
            _check_fits(numbers.min().item(), dtype)
            _check_fits(numbers.max().item(), dtype)
    return mx.array(numbers, dtype)


def _holds_opaque_arrays(items: Sequence[Any]) -> bool:
    """Whether nested lists hold an MLX array that NumPy cannot read: traced, lazy or bfloat16."""
    if set(map(type, items)) <= _REAL_TYPES:
        return False
    return any(
        ext.is_tracer(item) or not ext.is_ready(item) or item.dtype == mx.bfloat16
        if isinstance(item, mx.array)
        else isinstance(item, list | tuple) and _holds_opaque_arrays(item)
        for item in items
    )


def _numbers(value: Any) -> Any:
    """`value` at its own precision: in NumPy, or in MLX if it is a tensor that NumPy refuses."""
    if hasattr(value, "resolve_conj"):
        # PyTorch keeps a conjugation or negation as a flag, which DLPack would drop.
        value = value.resolve_conj().resolve_neg()
    try:
        array = np.asarray(value)
    except (TypeError, RuntimeError):
        # It is bfloat16, needs a gradient, or lies on another device.
        if not hasattr(value, "__dlpack__"):
            raise
        return mx.array(value)
    if array.dtype.kind in "OSUMm":
        raise TypeError(f"{reprlib.repr(value)} is not made of numbers that fit in 64 bits")
    if isinstance(value, list | tuple) and array.dtype.kind == "f" and np.any(array >= _INT64_END):
        # NumPy rounds a list of integers to floats if only some of them need uint64.
        items = np.asarray(value, object)
        if all(isinstance(item, int) and item >= 0 for item in items.flat):
            return items.astype(np.uint64)
    # MLX takes neither negative strides nor a foreign byte order.
    return array.astype(array.dtype.newbyteorder("="), order="C", copy=False)


def _check_fits(number: Scalar, dtype: mx.Dtype | None) -> None:
    """A fraction is not checked: assigning truncates it, as in NumPy."""
    if dtype in INTEGERS:
        lowest, highest = _LIMITS[dtype]
        fits = not number.imag and math.isfinite(number.real)
        fits = fits and lowest <= int(number.real) <= highest
    else:
        fits = not number.imag or dtype not in FLOATS
    if not fits:
        raise ValueError(f"{number} does not fit in {dtype}")


def _scalar(value: Scalar, dtype: mx.Dtype | None) -> mx.array:
    if dtype in INTEGERS:
        _check_fits(value, dtype)
        value = int(value.real)
    elif value.imag:
        _check_fits(value, dtype)
        # MLX would look only at the real part.
        value = value if dtype is None or dtype in INEXACT else True
    # MLX reads a Python int as an int64.
    is_unsigned = type(value) is int and value >= _INT64_END
    return mx.array(np.array(value, np.uint64) if is_unsigned else value, dtype)


def cast(op: str, value: ArrayLike, dtype: mx.Dtype, stream: Stream) -> mx.array:
    array = as_array(op, value, dtype)
    return array if array.dtype == dtype else array.astype(dtype, stream=stream)


def is_constant(given: ArrayLike, converted: mx.array) -> bool:
    """Whether a kernel can take the value as bits. An array may be lazy or carry a gradient."""
    return converted.ndim == 0 and not isinstance(given, mx.array) and ext.is_ready(converted)


def as_unrounded(op: str, value: Any) -> mx.array:
    """`as_array`, but Python's and NumPy's floats become float64."""
    array = as_array(op, value)
    return as_array(op, value, mx.float64) if array.dtype == mx.float32 else array


def check_whole(op: str, name: str, value: Any, dtype: mx.Dtype) -> None:
    """Refuses a typed fraction as a term of an integer fold. MLX's arrays are cast unread."""
    if dtype in INEXACT or isinstance(value, (mx.array, int)):
        return
    terms = as_unrounded(op, value)
    if terms.dtype not in FLOATS or not ext.is_ready(terms):
        return
    if not mx.array_equal(terms, mx.floor(terms, stream=mx.cpu), stream=mx.cpu):
        raise ValueError(
            f"[{op}] {name} must be whole to combine with {dtype}, but got {reprlib.repr(value)}: "
            "convert the array to a float dtype first"
        )


def as_pair(op: str, x: Any, y: Any) -> tuple[mx.array, mx.array]:
    """Two operands under MLX's rule: what is not an array adopts the other's dtype if it can."""
    if isinstance(x, mx.array):
        return x, y if isinstance(y, mx.array) else _beside(op, y, x.dtype)
    if isinstance(y, mx.array):
        return _beside(op, x, y.dtype), y
    return as_array(op, x), as_array(op, y)


def kind_of(dtype: mx.Dtype) -> int:
    """Numbers the kinds in the order of promotion: bool, integer, float, complex."""
    return (dtype != mx.bool_) + (dtype in INEXACT) + (dtype == mx.complex64)


def _beside(op: str, value: Any, dtype: mx.Dtype) -> mx.array:
    if type(value) is float:
        return mx.array(value, dtype if dtype in FLOATS else None)
    if type(value) is int:
        return as_array(op, value, None if dtype == mx.bool_ else dtype)
    array = as_array(op, value)
    is_weak = not isinstance(value, list | tuple) or dtype in _ADOPTED_BY_LISTS
    adopts = is_weak and array.dtype != dtype and kind_of(array.dtype) <= kind_of(dtype)
    return as_array(op, value, dtype) if adopts else array


def as_indices(op: str, value: Any, name: str = "indices", *, any_empty: bool = False) -> mx.array:
    """An integer array. With `any_empty`, also an empty one of another dtype, as `mx.array([])`."""
    if ext.holds_integers(value):
        return value  # type: ignore[no-any-return]
    if not isinstance(value, mx.array):
        if isinstance(value, int) and abs(value) < _INT64_END:
            return mx.array(int(value))
        is_listed = isinstance(value, list | tuple) and not _holds_opaque_arrays(value)
        value = as_array(op, _listed(op, value) if is_listed or isinstance(value, int) else value)
        # An empty list has no dtype of its own.
        any_empty = True
    indices: mx.array = value
    if indices.dtype in INTEGERS:
        return indices
    if indices.size or not any_empty:
        raise TypeError(f"[{op}] {name} must be integers, but have dtype {indices.dtype}")
    return mx.array(np.zeros(indices.shape, np.int32))


def _listed(op: str, indices: int | Sequence[Any]) -> np.ndarray[Any, Any]:
    """Through NumPy, so that computed arrays in a list stay computed and are checked at once."""
    try:
        array = np.asarray(indices)
    except ValueError as error:
        raise ValueError(f"[{op}] cannot make an array of these indices: {error}") from None
    if array.size and array.dtype.kind in "Of":
        # No dtype holds both uint64 and signed integers, so NumPy has made floats or objects.
        items = np.asarray(indices, object).ravel()
        if all(isinstance(item, int | np.integer) for item in items):
            numbers = [int(item) for item in items]
            if not -_INT64_END <= min(numbers) <= max(numbers) < _INT64_END:
                raise IndexError(
                    f"[{op}] index {max(numbers, key=abs)} is out of bounds of 64-bit integers"
                )
            return np.array(numbers, np.int64).reshape(array.shape)
    return array


def as_vector(op: str, name: str, value: ArrayLike) -> mx.array:
    indices = as_indices(op, value, name)
    if indices.ndim != 1:
        raise ValueError(f"[{op}] {name} must be 1-D, but have shape {indices.shape}")
    return indices
