"""Checks options, axes and shapes, and turns them into what the primitives take."""

import operator
from collections.abc import Sequence
from typing import SupportsIndex

import mlx.core as mx

from mlx_indexing._ext import Bounds, BoundsMode, Fold
from mlx_indexing._types import INTEGERS, MAX_SIZE

DROP = Bounds(BoundsMode.FILL, wrap_negative=False)
# For ids, of which a negative one is a mistake.
STRICT = Bounds(BoundsMode.RAISE, wrap_negative=False)

_MODES = {
    "raise": BoundsMode.RAISE,
    "fill": BoundsMode.FILL,
    "drop": BoundsMode.FILL,
    "clip": BoundsMode.CLIP,
    "wrap": BoundsMode.WRAP,
}
# Made once, because every call needs one.
_BOUNDS = {
    name: (Bounds(mode, wrap_negative=False), Bounds(mode, wrap_negative=True))
    for name, mode in _MODES.items()
}
_FOLDS = {"sum": Fold.SUM, "prod": Fold.PROD, "min": Fold.MIN, "max": Fold.MAX, "mean": Fold.SUM}


class AxisError(ValueError, IndexError):
    """MLX raises either of these for a bad axis, depending on the op."""


def bounds_of(op: str, mode: str, wrap_negative: bool) -> Bounds:
    try:
        return _BOUNDS[mode][1 if wrap_negative else 0]
    except KeyError:
        raise ValueError(f"[{op}] mode must be one of {tuple(_MODES)}, but is {mode!r}") from None


def fold_of(op: str, reduce: str) -> Fold:
    if reduce not in _FOLDS:
        raise ValueError(f"[{op}] reduce must be one of {tuple(_FOLDS)}, but is {reduce!r}")
    return _FOLDS[reduce]


def as_int(op: str, name: str, value: SupportsIndex) -> int:
    try:
        return operator.index(value)
    except (TypeError, ValueError):
        # Arrays have no __index__ in MLX 0.32.2.
        is_scalar = isinstance(value, mx.array) and value.ndim == 0 and value.dtype in INTEGERS
        if is_scalar and not hasattr(value, "__index__"):
            return int(value)
        raise TypeError(f"[{op}] {name} must be an integer, but is {value!r}") from None


def as_size(op: str, name: str, value: SupportsIndex) -> int:
    size = value if type(value) is int else as_int(op, name, value)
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
