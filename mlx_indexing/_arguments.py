"""Checks options, axes and shapes, and turns them into what the primitives take."""

import operator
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
INTEGERS = frozenset(
    (mx.int8, mx.int16, mx.int32, mx.int64, mx.uint8, mx.uint16, mx.uint32, mx.uint64)
)
FLOATS = frozenset((mx.float16, mx.bfloat16, mx.float32, mx.float64))
INEXACT = FLOATS | {mx.complex64}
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


def check_broadcasts(op: str, name: str, shape: Sequence[int], target: Sequence[int]) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(f"[{op}] {name} of shape {shape} does not broadcast to {tuple(target)}")


def broadcast_with(op: str, a: mx.array, other: mx.array, stream: Stream) -> mx.array:
    """`a` in the shape that it and `other` broadcast to."""
    try:
        return mx.broadcast_arrays(a, other, stream=stream)[0]
    except ValueError:
        raise ValueError(
            f"[{op}] the shapes {other.shape}, {a.shape} do not broadcast together"
        ) from None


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


def may_change_shape(a: mx.array) -> bool:
    """Whether a shapeless compilation may replay the ops on `a` with another shape."""
    return ext.is_tracer(a) and ext.is_tracing_shapeless()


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
