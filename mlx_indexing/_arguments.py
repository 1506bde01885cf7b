"""Turns arguments, as users write them, into what the primitives take."""

import contextlib
import math
import operator
import reprlib
from collections.abc import Sequence
from typing import Any, Literal, SupportsIndex, TypeAlias

import mlx.core as mx
import numpy as np

from mlx_indexing._native import ext

Scalar: TypeAlias = bool | int | float | complex
ArrayLike: TypeAlias = mx.array | np.ndarray[Any, Any] | np.generic | Scalar | Sequence[Any]
Stream: TypeAlias = mx.Stream | mx.ThreadLocalStream | mx.Device | mx.DeviceType | None
Mode: TypeAlias = Literal["raise", "fill", "drop", "clip", "wrap"]
Reduce: TypeAlias = Literal["sum", "prod", "min", "max", "mean"]

# These mirror Bounds and Fold in metal_kernels/shared, and IndexMap in csrc/primitives/ops.h.
Bounds: TypeAlias = tuple[int, bool]
IndexMap: TypeAlias = tuple[int, int, int, int, bool, bool]
RAISE, FILL, CLIP, WRAP, TRUNCATE = range(5)
ASSIGN, SUM, PROD, MIN, MAX, LOGADDEXP, AFFINE = range(7)
DROP: Bounds = (FILL, False)

_MODES = {"raise": RAISE, "fill": FILL, "drop": FILL, "clip": CLIP, "wrap": WRAP}
_FOLDS = {"sum": SUM, "prod": PROD, "min": MIN, "max": MAX, "mean": SUM}
_INTEGERS = frozenset(
    (mx.int8, mx.int16, mx.int32, mx.int64, mx.uint8, mx.uint16, mx.uint32, mx.uint64)
)
_FLOATS = frozenset((mx.float16, mx.bfloat16, mx.float32, mx.float64))
INEXACT = _FLOATS | {mx.complex64}
MAX_SIZE = 2**31 - 1


class AxisError(ValueError, IndexError):
    """MLX raises either of these for a bad axis, depending on the op."""


def bounds_of(op: str, mode: str, wrap_negative: bool) -> Bounds:
    if mode not in _MODES:
        raise ValueError(f"[{op}] mode must be one of {tuple(_MODES)}, but is {mode!r}")
    return _MODES[mode], bool(wrap_negative)


def fold_of(op: str, reduce: str) -> int:
    if reduce not in _FOLDS:
        raise ValueError(f"[{op}] reduce must be one of {tuple(_FOLDS)}, but is {reduce!r}")
    return _FOLDS[reduce]


def as_int(op: str, name: str, value: SupportsIndex) -> int:
    try:
        return operator.index(value)
    except (TypeError, ValueError):
        raise TypeError(f"[{op}] {name} must be an integer, but is {value!r}") from None


def as_size(op: str, name: str, value: SupportsIndex) -> int:
    size = as_int(op, name, value)
    if not 0 <= size <= MAX_SIZE:
        raise ValueError(f"[{op}] {name} must be between 0 and {MAX_SIZE}, but is {size}")
    return size


def axis_of(op: str, axis: int, a: mx.array) -> int:
    """The non-negative form of `axis`."""
    if type(axis) is not int:
        axis = as_int(op, "axis", axis)
    rank = a.ndim
    if not -rank <= axis < rank:
        raise AxisError(f"[{op}] axis {axis} is out of bounds for an array of shape {a.shape}")
    return axis % rank


def as_array(op: str, value: Any, dtype: mx.Dtype | None = None) -> mx.array:
    """`value` as an array. `dtype` applies only to what is not an MLX array yet."""
    if isinstance(value, mx.array):
        return value
    if hasattr(value, "__mlx_array__"):
        return as_array(op, value.__mlx_array__())
    try:
        if isinstance(value, bool | int | float | complex):
            return _scalar(value, dtype)
        if isinstance(value, list | tuple):
            # MLX keeps the lazy arrays in a list lazy, but refuses one that holds NumPy's.
            with contextlib.suppress(ValueError, RuntimeError):
                return mx.array(value, dtype)
        array = np.asarray(value)
        if array.dtype.kind in "OSUMm":
            raise TypeError(f"{reprlib.repr(value)} is not made of numbers that fit in 64 bits")
        # MLX takes neither negative strides nor a foreign byte order.
        return mx.array(array.astype(array.dtype.newbyteorder("="), order="C", copy=False), dtype)
    except (ValueError, OverflowError, RuntimeError, TypeError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"[{op}] cannot make an array of this {type(value).__name__}: {error}") from None


def _scalar(value: Scalar, dtype: mx.Dtype | None) -> mx.array:
    if dtype in _INTEGERS:
        limits = mx.iinfo(dtype)
        if not (math.isfinite(value.real) and limits.min <= int(value.real) <= limits.max):
            raise ValueError(f"{value} does not fit in {dtype}")
        whole = int(value.real)
        return mx.array(np.array(whole, np.uint64) if dtype == mx.uint64 else whole, dtype)
    return mx.array(value, dtype)


def cast(op: str, value: ArrayLike, dtype: mx.Dtype, stream: Stream) -> mx.array:
    array = as_array(op, value, dtype)
    return array if array.dtype == dtype else array.astype(dtype, stream=stream)


def as_pair(op: str, x: Any, y: Any) -> tuple[mx.array, mx.array]:
    """Two operands under MLX's rule: what is not an array adopts the other's dtype if it can."""
    if isinstance(x, mx.array):
        return x, y if isinstance(y, mx.array) else _beside(op, y, x.dtype)
    if isinstance(y, mx.array):
        return _beside(op, x, y.dtype), y
    return as_array(op, x), as_array(op, y)


def _beside(op: str, value: Any, dtype: mx.Dtype) -> mx.array:
    if isinstance(value, list | tuple) or hasattr(value, "__mlx_array__"):
        return as_array(op, value)
    kinds = "buif" if dtype in _FLOATS else "bui" if dtype in _INTEGERS else "b"
    kind = (
        "f" if type(value) is float else "i" if type(value) is int else np.asarray(value).dtype.kind
    )
    return as_array(op, value, dtype if kind in kinds else None)


def as_indices(op: str, value: Any, name: str = "indices") -> mx.array:
    if not isinstance(value, mx.array):
        if isinstance(value, int) and abs(value) < 2**63:
            return mx.array(int(value))
        if isinstance(value, int | list | tuple | range):
            value = _integer_array(op, value)
        value = as_array(op, value)
    if value.dtype not in _INTEGERS:
        raise TypeError(f"[{op}] {name} must be integers, but have dtype {value.dtype}")
    indices: mx.array = value
    return indices


def _integer_array(op: str, value: int | Sequence[Any]) -> np.ndarray[Any, Any]:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"[{op}] cannot make an array of these indices: {error}") from None
    if array.size == 0:
        return array.astype(np.int32)
    if array.dtype.kind in "Of":
        items = np.asarray(value, object).ravel()
        if all(isinstance(item, int) for item in items):
            raise IndexError(
                f"[{op}] index {max(items, key=abs)} is out of bounds of 64-bit integers"
            )
    return array


def as_vector(op: str, name: str, value: ArrayLike) -> mx.array:
    indices = as_indices(op, value, name)
    if indices.ndim != 1:
        raise ValueError(f"[{op}] {name} must be 1-D, but have shape {indices.shape}")
    return indices


def check_broadcasts(op: str, name: str, shape: Sequence[int], target: Sequence[int]) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(f"[{op}] {name} of shape {shape} does not broadcast to {tuple(target)}")


def with_rank(a: mx.array, rank: int, stream: Stream) -> mx.array:
    """`a` with leading axes of size 1 added."""
    return a if a.ndim >= rank else mx.expand_dims(a, list(range(rank - a.ndim)), stream=stream)


def along(vector: mx.array, axis: int, rank: int, stream: Stream) -> mx.array:
    """A 1-D array with axes of size 1 around it, so that it lies along `axis`."""
    others = [d for d in range(rank) if d != axis]
    return mx.expand_dims(vector, others, stream=stream) if others else vector


def spread(value: Scalar, dtype: mx.Dtype, like: mx.array, stream: Stream) -> mx.array:
    """A constant of the shape of `like` that takes no memory."""
    return mx.broadcast_arrays(mx.array(value, dtype), like, stream=stream)[0]


def widened(dtype: mx.Dtype) -> mx.Dtype:
    """The dtype in which a mean's sum neither overflows nor stalls."""
    if dtype in INEXACT:
        return mx.float32 if dtype.size == 2 else dtype
    return dtype if dtype == mx.uint64 else mx.int64


def mean_of(total: mx.array, count: mx.array, dtype: mx.Dtype, stream: Stream) -> mx.array:
    """`total / count` as `dtype`, floored for integers, where a count of 0 stands for 1."""
    count = mx.maximum(count, 1, stream=stream).astype(total.dtype, stream=stream)
    if dtype in INEXACT:
        return mx.divide(total, count, stream=stream).astype(dtype, stream=stream)
    exact = mx.subtract(total, mx.remainder(total, count, stream=stream), stream=stream)
    return mx.floor_divide(exact, count, stream=stream).astype(dtype, stream=stream)


def evaluated(scalar: mx.array, refusal: str) -> int:
    """Evaluates an integer, or raises `refusal` where compile or vmap is tracing it."""
    try:
        ext.evaluate_now(scalar)
        return int(scalar)
    except (ValueError, RuntimeError) as error:
        if not ext.is_tracer(scalar):
            raise
        raise ValueError(refusal) from error


def concrete(op: str, argument: str, scalar: mx.array) -> int:
    """Evaluates a size that depends on data."""
    return evaluated(
        scalar,
        f"[{op}] the result's shape depends on data, which compile and vmap cannot see: "
        f"pass {argument}=",
    )
