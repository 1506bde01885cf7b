"""Reads a NumPy-style key, and turns it into index arrays and their map."""

import operator
from dataclasses import dataclass
from enum import Enum, auto
from types import EllipsisType
from typing import Any, TypeGuard

import mlx.core as mx
import numpy as np

from mlx_indexing._arguments import as_int
from mlx_indexing._conversion import as_array, as_indices
from mlx_indexing._ext import IndexMap
from mlx_indexing._native import ext
from mlx_indexing._types import INEXACT
from mlx_indexing.ops._index_maps import check_indexed_axes, dims, outer_map

Entry = int | slice | EllipsisType | mx.array | None
WHOLE = slice(None)
_ARRAY_ENTRIES = (mx.array, list, tuple, range, bool)
# A tensor of one integer has __index__ too, but its axes count.
_ARRAY_PROTOCOLS = ("__array__", "__mlx_array__")


class MalformedKeyError(IndexError, ValueError):
    """NumPy raises the first of these for a key of the wrong form, and MLX the second."""


def is_mask(entry: Entry) -> TypeGuard[mx.array]:
    return isinstance(entry, mx.array) and entry.dtype == mx.bool_


def _entry(op: str, item: Any) -> Entry:
    if item is None or item is Ellipsis or isinstance(item, slice) or type(item) is int:
        return item
    if isinstance(item, np.integer):
        return int(item)
    if not isinstance(item, _ARRAY_ENTRIES) and not any(hasattr(item, x) for x in _ARRAY_PROTOCOLS):
        if hasattr(item, "__index__"):
            return operator.index(item)
        raise TypeError(f"[{op}] cannot index with {item!r} of type {type(item).__name__}")
    array = as_array(op, item)
    if array.dtype in INEXACT:
        if array.size or isinstance(item, mx.array):
            raise TypeError(f"[{op}] indices must be integers or booleans, not {array.dtype}")
        return as_indices(op, item)
    if array.ndim == 0 and array.dtype != mx.bool_ and not isinstance(item, mx.array):
        return operator.index(item) if hasattr(item, "__index__") else array
    return array


def axes_taken(entry: Entry) -> int:
    if isinstance(entry, mx.array):
        return entry.ndim if entry.dtype == mx.bool_ else 1
    return int(entry is not None and entry is not Ellipsis)


def within(op: str, window: slice, size: int) -> slice:
    """The same slice with both ends on the axis, where MLX and NumPy read it alike."""
    if window.start is None and window.stop is None and window.step is None:
        return WHOLE
    bounds: Any = window.start, window.stop, window.step
    if mx.array in map(type, bounds):
        window = slice(*(x if x is None else as_int(op, "a slice's bound", x) for x in bounds))
    try:
        steps = range(*window.indices(size))
    except (TypeError, ValueError) as error:
        raise type(error)(f"[{op}] {error}, in {window}") from None
    if len(steps) <= 1:
        steps = range(steps[0], steps[0] + 1) if steps else range(0)
    if steps == range(size):
        return WHOLE
    return slice(steps.start, steps.stop if steps.stop >= 0 else None, steps.step)


def read_key(op: str, shape: tuple[int, ...], key: Any) -> list[tuple[int, Entry]]:
    """Each entry of `key` with the first axis that it indexes, and a slice for each other axis.

    An Ellipsis stays in the list, taking no axis, because it parts index arrays even then.
    """
    entries = [_entry(op, item) for item in (key if isinstance(key, tuple) else (key,))]
    spare = len(shape) - sum(map(axes_taken, entries))
    if spare < 0:
        raise MalformedKeyError(
            f"[{op}] the key indexes {len(shape) - spare} axes of shape {shape}"
        )
    ellipses = [i for i, entry in enumerate(entries) if entry is Ellipsis]
    if len(ellipses) > 1:
        raise MalformedKeyError(f"[{op}] a key can hold one Ellipsis, not {len(ellipses)}")
    gap = ellipses[0] if ellipses else len(entries)
    entries[gap:gap] = [WHOLE] * spare

    placed: list[tuple[int, Entry]] = []
    axis = 0
    for entry in entries:
        if isinstance(entry, slice):
            entry = within(op, entry, shape[axis])
        elif is_mask(entry) and entry.shape != shape[axis : axis + entry.ndim]:
            raise MalformedKeyError(
                f"[{op}] a mask of shape {entry.shape} does not match shape {shape} "
                f"from axis {axis}"
            )
        placed.append((axis, entry))
        axis += axes_taken(entry)
    return placed


@dataclass
class AdvancedKey:
    """A key with a slice or an integer array on each axis.

    The arrays broadcast to one block of dimensions. In the result, that block comes after
    `block_at` of the slices, and `new_axes` are the positions that a None adds.
    """

    axes: list[slice | mx.array]
    block: tuple[int, ...]
    block_at: int
    new_axes: list[int]

    def shape(self, sizes: tuple[int, ...]) -> list[int]:
        """The result's shape, without the new axes."""
        lengths = [
            len(range(size)[axis])
            for size, axis in zip(sizes, self.axes, strict=True)
            if isinstance(axis, slice)
        ]
        return [*lengths[: self.block_at], *self.block, *lengths[self.block_at :]]

    def addressing(self, op: str, sizes: tuple[int, ...]) -> tuple[list[mx.array], IndexMap]:
        """An index array for each axis that is not whole, and their map, without the new axes."""
        block_end = self.block_at + len(self.block)
        rank = len(self.block) + sum(isinstance(axis, slice) for axis in self.axes)
        slice_dims = iter([*range(self.block_at), *range(block_end, rank)])
        index_dims, indexed = dims(self.block_at, block_end), 0
        # Each index array, and the result's first dimension after its own.
        spans = []
        for number, axis in enumerate(self.axes):
            if isinstance(axis, slice):
                dim = next(slice_dims)
                if axis is WHOLE:
                    continue
                index_dims |= 1 << dim
                steps = np.arange(*axis.indices(sizes[number]), dtype=np.int32)
                spans.append((mx.array(steps), dim + 1))
            else:
                spans.append((axis, block_end))
            indexed |= 1 << number
        check_indexed_axes(op, len(spans))
        indices = [_aligned(x, (index_dims >> end).bit_count()) for x, end in spans]
        return indices, outer_map(rank, indexed, index_dims)


def with_trailing_axes(array: mx.array, count: int) -> mx.array:
    return mx.expand_dims(array, list(range(-count, 0))) if count else array


def _aligned(index: mx.array, trailing: int) -> mx.array:
    if trailing and ext.is_ready(index):
        # Indices that stay computed are checked during the call.
        return mx.array(np.asarray(index).reshape(index.shape + (1,) * trailing))
    return with_trailing_axes(index, trailing)


class Rules(Enum):
    """Whose way to place the dimensions of a key's index arrays in the result.

    NumPy leaves them where the arrays are if nothing stands between those, and otherwise puts them
    first. An integer counts as an array.
    """

    NUMPY = auto()
    MLX_READ = auto()  # an Ellipsis that takes no axis does not stand between
    MLX_WRITE = auto()  # nor do integers count


def advanced_key(op: str, entries: list[Entry], rules: Rules) -> AdvancedKey:
    """For the entries of a key that has integer arrays and no masks."""
    axes: list[slice | mx.array] = []
    kept: list[slice | None] = []
    places: list[tuple[int, bool]] = []
    after_ellipsis = False
    for entry in entries:
        if isinstance(entry, mx.array | int):
            axes.append(entry if isinstance(entry, mx.array) else mx.array(entry))
            if not (rules is Rules.MLX_WRITE and isinstance(entry, int)):
                places.append((len(kept), after_ellipsis))
        elif isinstance(entry, EllipsisType):
            after_ellipsis = rules is Rules.NUMPY
        else:
            kept.append(entry)
            axes += [] if entry is None else [entry]

    shapes = [axis.shape for axis in axes if isinstance(axis, mx.array)]
    try:
        block = shapes[0] if len(shapes) == 1 else mx.broadcast_shapes(*shapes)
    except ValueError:
        raise MalformedKeyError(
            f"[{op}] index arrays of shapes {shapes} do not broadcast"
        ) from None
    place = places[0][0] if len(set(places)) == 1 else 0
    new_axes = [i + len(block) * (i >= place) for i, entry in enumerate(kept) if entry is None]
    return AdvancedKey(axes, block, sum(entry is not None for entry in kept[:place]), new_axes)
