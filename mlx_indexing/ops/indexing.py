"""NumPy's `a[key]` and `a[key] = values`, with masks and bounds checks."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_indexing._arguments import bounds_of, check_broadcasts
from mlx_indexing._composition import with_rank
from mlx_indexing._conversion import as_array, as_indices, cast
from mlx_indexing._ext import Bounds, BoundsMode, IndexMap
from mlx_indexing._installed_mlx import release_of
from mlx_indexing._native import INSTALLED_MLX, ext
from mlx_indexing._tracing import evaluated
from mlx_indexing._types import ArrayLike, Mode, Reduce, Stream
from mlx_indexing.ops._index_maps import leading_map, slices_map
from mlx_indexing.ops._keys import (
    WHOLE,
    Entry,
    Rules,
    advanced_key,
    is_mask,
    read_key,
    with_trailing_axes,
    within,
)
from mlx_indexing.ops.gather import gather
from mlx_indexing.ops.masks import count_true, masked_scatter, masked_select, nonzero
from mlx_indexing.ops.scatter import scatter

_NUMPY = Rules.NUMPY
# What an update does to its old value where no two can meet.
_COMBINATIONS: dict[Reduce, Callable[[mx.array, mx.array], mx.array]] = {
    "sum": mx.add,
    "prod": mx.multiply,
    "min": mx.minimum,
    "max": mx.maximum,
}

# MLX's own slice assignment then misplaces values that are not mapped, also in its gradient.
_VMAP_SPOILS_SLICE_UPDATES = release_of(INSTALLED_MLX.version) < (0, 32, 5)


def _one_axis(op: str, a: mx.array, key: Any) -> tuple[mx.array, int, tuple[slice, ...]] | None:
    """For one integer array among slices, as in `a[ids]` or `a[:, ids]`: the array, its axis, and
    the slices unless all are whole. Such keys are the commonest, and need little parsing.
    """
    if ext.holds_integers(key):
        return (key, 0, ()) if a.ndim else None
    if type(key) is not tuple:
        return None
    rank, found, is_whole = a.ndim, -1, True
    if key and key[0] is Ellipsis and len(key) <= rank + 1:
        key = (WHOLE,) * (rank + 1 - len(key)) + key[1:]
    for axis, entry in enumerate(key):
        if type(entry) is slice:
            is_whole = is_whole and entry.start is entry.stop is entry.step is None
        elif found < 0 and ext.holds_integers(entry):
            found = axis
        else:
            return None
    if found < 0 or len(key) > rank:
        return None
    if is_whole:
        return key[found], found, ()
    sizes = enumerate(a.shape[: len(key)])
    return (
        key[found],
        found,
        tuple(WHOLE if d == found else within(op, key[d], n) for d, n in sizes),
    )


def _of_coordinates(op: str, a: mx.array, key: Any) -> IndexMap | None:
    """The map of a key that has only integer arrays of one shape, as in `a[rows, columns]`."""
    if type(key) is not tuple or not 0 < len(key) <= a.ndim:
        return None
    for entry in key:
        if not ext.holds_integers(entry) or entry.shape != key[0].shape:
            return None
    return leading_map(op, a.ndim, key[0].ndim, len(key))


def _entries(op: str, a: mx.array, key: Any, bounds: Bounds) -> list[tuple[int, Entry]]:
    """`read_key`, with any integer that is out of bounds refused or left to a kernel."""
    placed = read_key(op, a.shape, key)

    for i, (axis, entry) in enumerate(placed):
        if not isinstance(entry, int):
            continue
        size = a.shape[axis]
        if -size * bounds.wrap_negative <= entry < size:
            placed[i] = axis, entry % size
        elif bounds.mode is BoundsMode.RAISE:
            raise IndexError(
                f"[{op}] index {entry} is out of bounds for axis {axis} with size {size}"
            )
        else:
            placed[i] = axis, as_indices(op, entry)
    return placed


def _without_masks(
    op: str, a: mx.array, placed: list[tuple[int, Entry]]
) -> tuple[mx.array, list[Entry]]:
    """Replaces each mask with its true positions. A 0-d mask indexes a new axis of `a`."""
    entries: list[Entry] = []
    added = 0
    for axis, entry in placed:
        if not is_mask(entry):
            entries.append(entry)
            continue
        if entry.ndim == 0:
            a, entry = mx.expand_dims(a, axis + added), entry.reshape(1)
            added += 1
        entries += nonzero(entry, size=_count(op, entry))
    return a, entries


def _count(op: str, mask: mx.array) -> int:
    return evaluated(
        count_true(op, mask, None),
        f"[{op}] this key's mask makes a shape depend on data, which mx.compile and mx.vmap "
        "cannot trace: use masked_select or nonzero, and pass size=",
    )


def read(
    a: mx.array, key: Any, bounds: Bounds, fill_value: ArrayLike = 0, rules: Rules = Rules.NUMPY
) -> mx.array:
    """`getitem`, by the `rules` of NumPy or of MLX."""
    op = "getitem"
    if simple := _one_axis(op, a, key):
        indices, axis, window = simple
        view = a[window] if window else a
        index_map = slices_map(op, view, indices, axis)
        return gather(op, view, [indices], index_map, bounds, fill_value, None)
    if coordinates := _of_coordinates(op, a, key):
        return gather(op, a, key, coordinates, bounds, fill_value, None)
    placed = _entries(op, a, key, bounds)
    arrays = [entry for _, entry in placed if isinstance(entry, mx.array)]
    if not arrays:
        return a[tuple(entry for _, entry in placed if entry is not Ellipsis)]
    if len(placed) == 1 and is_mask(arrays[0]):
        return masked_select(a, arrays[0], size=_count(op, arrays[0]))

    a, entries = _without_masks(op, a, placed)
    advanced = advanced_key(op, entries, rules)
    windows = [axis if isinstance(axis, slice) else WHOLE for axis in advanced.axes]
    if any(window is not WHOLE for window in windows):
        a = a[tuple(windows)]
        advanced.axes = [WHOLE if isinstance(axis, slice) else axis for axis in advanced.axes]
    result = gather(op, a, *advanced.addressing(op, a.shape), bounds, fill_value, None)
    return mx.expand_dims(result, advanced.new_axes) if advanced.new_axes else result


def _fitted(op: str, values: mx.array, shape: list[int]) -> mx.array:
    """`values` with the rank of `shape`, once it is known to broadcast to it."""
    check_broadcasts(op, "values", values.shape, shape)
    return with_rank(values, len(shape), None)


def _combined(old: mx.array, values: mx.array, reduce: Reduce | None) -> mx.array:
    return values if reduce is None else _COMBINATIONS[reduce](old, values)


def _write_through_mask(
    op: str,
    a: mx.array,
    placed: list[tuple[int, Entry]],
    values: mx.array,
    mode: Mode,
    rules: Rules,
    reduce: Reduce | None,
) -> mx.array | None:
    """The writes through one mask that need not know its true positions, or else None."""
    at = next(i for i, (_, entry) in enumerate(placed) if isinstance(entry, mx.array))
    mask = placed[at][1]
    assert isinstance(mask, mx.array)
    before, after = (
        [entry for _, entry in part if entry is not Ellipsis]
        for part in (placed[:at], placed[at + 1 :])
    )
    trailing = sum(not isinstance(entry, int) for entry in after)
    spread = with_trailing_axes(mask, trailing)
    whole = all(entry is WHOLE for entry in before + after)

    if values.ndim <= trailing:
        window = (*before, *[WHOLE] * mask.ndim, *after)
        view = a if whole else a[window]
        check_broadcasts(op, "values", values.shape, view.shape[view.ndim - trailing :])
        filled = ext.select(op, spread, _combined(view, values, reduce), view, stream=None)
        return filled if whole else _write_window(a, window, filled)
    if before or not whole or reduce:
        return None
    # As in MLX, rows to spare are ignored where counting the mask would stall or stop a trace.
    lazy = rules is Rules.MLX_WRITE or mode != "raise" or ext.is_tracer(mask)
    shape = [len(values) if lazy else _count(op, mask), *a.shape[mask.ndim :]]
    source = mx.broadcast_to(_fitted(op, values, shape), shape)
    return masked_scatter(a, spread, source, mode=mode)


def _write_window(a: mx.array, window: tuple[Entry, ...], values: mx.array) -> mx.array:
    """Assigns through integers, slices and None. The values have the rank of `a[window]`."""
    kept = [entry for entry in window if not isinstance(entry, int)]
    values = mx.squeeze(values, [i for i, entry in enumerate(kept) if entry is None])
    axes = [entry for entry in window if entry is not None]
    values = mx.expand_dims(values, [i for i, entry in enumerate(axes) if isinstance(entry, int)])
    return write_slices(a, [slice(i, i + 1) if isinstance(i, int) else i for i in axes], values)


def write_slices(a: mx.array, slices: Sequence[Any], values: mx.array) -> mx.array:
    """Assigns through slices as `within` gives them. The values have the rank and dtype of `a`."""
    if _VMAP_SPOILS_SLICE_UPDATES and slices and (ext.is_tracer(a) or ext.is_tracer(values)):
        rows = mx.array(np.arange(len(a), dtype=np.int32)[slices[0]])
        return write("setitem", a, (rows, *slices[1:]), values, "raise", wrap_negative=False)
    result = a[...]
    result[tuple(slices)] = values
    return result


def write(
    op: str,
    a: mx.array,
    key: Any,
    values: Any,
    mode: Mode,
    wrap_negative: bool,
    rules: Rules = Rules.NUMPY,
    reduce: Reduce | None = None,
) -> mx.array:
    """`setitem`, by the `rules` of NumPy or of MLX. With `reduce`, it combines instead."""
    bounds = bounds_of(op, mode, wrap_negative)
    shares_ties = rules is _NUMPY
    if (simple := _one_axis(op, a, key)) and not simple[2]:
        ids, axis, _ = simple
        index_map = slices_map(op, a, ids, axis)
        return scatter(
            op, a, [ids], values, index_map, bounds, None, reduce=reduce, shares_ties=shares_ties
        )
    if coordinates := _of_coordinates(op, a, key):
        return scatter(
            op, a, key, values, coordinates, bounds, None, reduce=reduce, shares_ties=shares_ties
        )
    values = cast(op, values, a.dtype, None)
    while values.ndim and values.shape[0] == 1:
        values = values.squeeze(0)
    if values.ndim == 0 and is_mask(key) and key.shape == a.shape:
        return ext.select(op, key, _combined(a, values, reduce), a, stream=None)
    placed = _entries(op, a, key, bounds)
    arrays = [entry for _, entry in placed if isinstance(entry, mx.array)]
    if not arrays:
        window = tuple(entry for _, entry in placed if entry is not Ellipsis)
        view = a[window]
        values = _fitted(op, values, list(view.shape))
        return _write_window(a, window, _combined(view, values, reduce))
    if len(arrays) == 1 and is_mask(arrays[0]):
        result = _write_through_mask(op, a, placed, values, mode, rules, reduce)
        if result is not None:
            return result

    target, entries = _without_masks(op, a, placed)
    advanced = advanced_key(op, entries, rules)
    shape = advanced.shape(target.shape)
    for axis in advanced.new_axes:
        shape.insert(axis, 1)
    values = mx.squeeze(_fitted(op, values, shape), advanced.new_axes)
    # Slices become index arrays too, so that the scatter can work in place.
    indices, index_map = advanced.addressing(op, target.shape)
    result = scatter(
        op, target, indices, values, index_map, bounds, None, reduce=reduce, shares_ties=shares_ties
    )
    return result if target is a else result.reshape(a.shape)


def getitem(
    a: ArrayLike,
    key: Any,
    *,
    mode: Mode = "raise",
    wrap_negative: bool = True,
    fill_value: ArrayLike = 0,
    stream: Stream = None,
) -> mx.array:
    """`a[key]` by NumPy's rules: integers, slices, None, Ellipsis, index arrays and masks.

    A mask is evaluated, because the result's shape depends on it.

    Args:
        a: The array to read.
        key: Anything that NumPy takes between brackets.
        mode, wrap_negative, fill_value: What an index out of bounds does, as in `take`.

    Returns:
        An array of the shape that NumPy gives.

    >>> a = mx.array([[1, -2, 3], [-4, 5, -6]])
    >>> mi.getitem(a, a > 0).tolist()
    [1, 3, 5]
    >>> mi.getitem(a, np.s_[::-1, [True, False, True]]).tolist()
    [[-4, -6], [1, 3]]
    """
    a, bounds = as_array("getitem", a), bounds_of("getitem", mode, wrap_negative)
    if stream is None:
        return read(a, key, bounds, fill_value)
    with mx.stream(stream):
        return read(a, key, bounds, fill_value)


def setitem(
    a: ArrayLike,
    key: Any,
    values: ArrayLike,
    *,
    mode: Mode = "raise",
    wrap_negative: bool = True,
    stream: Stream = None,
) -> mx.array:
    """A copy of `a` after NumPy's `a[key] = values`. Among duplicate indices the last wins.

    Assigning one value, or one row, through one mask stays lazy and compiles.

    Args:
        a: The array to update.
        key: Anything that NumPy takes between brackets.
        values: They broadcast to the shape of `a[key]`.
        mode, wrap_negative: What an index out of bounds does, as in `index_put`.

    Returns:
        An array with the shape and dtype of `a`.

    >>> a = mx.array([[1, -2, 3], [-4, 5, -6]])
    >>> mi.setitem(a, a < 0, 0).tolist()
    [[1, 0, 3], [0, 5, 0]]
    >>> mi.setitem(a, ([0, 1], [2, 0]), [30, 40]).tolist()
    [[1, -2, 30], [40, 5, -6]]
    """
    with nullcontext() if stream is None else mx.stream(stream):
        return write("setitem", as_array("setitem", a), key, values, mode, wrap_negative)
