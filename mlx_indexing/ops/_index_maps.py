"""Where an array's axes and its indices lie in a gather's result, or in a scatter's values.

A gather and the scatter that inverts it share one map. csrc/primitives/ops.h describes its fields,
in which a set of dimensions is a bit mask.
"""

import functools
from typing import Any

import mlx.core as mx

from mlx_indexing._arguments import as_int, axis_of
from mlx_indexing._conversion import as_indices
from mlx_indexing._ext import MAX_INDEXED_AXES, IndexMap

MAX_RANK = 48


class TooManyAxesError(ValueError):
    """A valid call that is beyond MAX_RANK or MAX_INDEXED_AXES."""


def dims(first: int, last: int) -> int:
    """The set of dimensions from `first` up to `last`, which is left out."""
    return (1 << last) - (1 << first)


def _checked(op: str, rank: int) -> int:
    if rank > MAX_RANK:
        raise TooManyAxesError(f"[{op}] {rank} dimensions are more than the limit of {MAX_RANK}")
    return rank


def outer_map(rank: int, indexed_axes: int, index_dims: int) -> IndexMap:
    """The indices span `index_dims`, and the array's other axes all the other dimensions."""
    array_dims = dims(0, rank) ^ index_dims
    return IndexMap(
        rank=rank, indexed_axes=indexed_axes, array_dims=array_dims, index_dims=index_dims
    )


# These are cached, because looking a map up is quicker than checking and making it.
@functools.cache
def _flat_map(op: str, array_rank: int, index_rank: int) -> IndexMap:
    return IndexMap(
        rank=_checked(op, index_rank),
        indexed_axes=dims(0, _checked(op, array_rank)),
        array_dims=0,
        index_dims=dims(0, index_rank),
        flat=True,
    )


@functools.cache
def _slices_map(op: str, array_rank: int, index_rank: int, axis: int) -> IndexMap:
    rank = _checked(op, array_rank - 1 + _checked(op, index_rank))
    return outer_map(rank, indexed_axes=1 << axis, index_dims=dims(axis, axis + index_rank))


@functools.cache
def _elements_map(op: str, rank: int, axis: int) -> IndexMap:
    every, indexed = dims(0, _checked(op, rank)), 1 << axis
    return IndexMap(rank=rank, indexed_axes=indexed, array_dims=every ^ indexed, index_dims=every)


@functools.cache
def leading_map(op: str, array_rank: int, index_rank: int, count: int) -> IndexMap:
    """`count` index arrays address the first axes."""
    check_indexed_axes(op, count)
    rank = _checked(op, array_rank - count + index_rank)
    return outer_map(rank, indexed_axes=dims(0, count), index_dims=dims(0, index_rank))


@functools.cache
def positions_map(rank: int, axis: int, per_row: bool) -> IndexMap:
    """The indices list positions along `axis`, perhaps other ones for each entry of axis 0."""
    indexed, rows = 1 << axis, dims(0, 1) if per_row else 0
    return IndexMap(
        rank=rank,
        indexed_axes=indexed,
        array_dims=dims(0, rank) ^ indexed,
        index_dims=indexed | rows,
    )


def slices_map(op: str, a: mx.array, indices: mx.array, axis: int | None) -> IndexMap:
    """Each index picks a whole slice, as in `take`."""
    rank = a.ndim
    if axis is None:
        return _flat_map(op, rank, indices.ndim)
    if type(axis) is not int or not 0 <= axis < rank:
        axis = axis_of(op, axis, a)
    return _slices_map(op, rank, indices.ndim, axis)


def elements_map(op: str, a: mx.array, indices: mx.array, axis: int | None) -> IndexMap:
    """Each index picks one element, as in `take_along_axis`."""
    if axis is None:
        rank, index_map = 1, _flat_map(op, a.ndim, 1)
    else:
        rank = a.ndim
        index_map = _elements_map(op, rank, axis_of(op, axis, a))
    if indices.ndim != rank:
        raise ValueError(
            f"[{op}] indices of shape {indices.shape} need {rank} dimensions "
            f"for axis={axis} of an array of shape {a.shape}"
        )
    return index_map


def coordinates_map(
    op: str, a: mx.array, indices: Any, batch_dims: int
) -> tuple[list[mx.array], IndexMap]:
    """Coordinates pick from the axes after `batch_dims`, as in `gather_nd`."""
    packed = not isinstance(indices, tuple)
    arrays = [as_indices(op, index) for index in ([indices] if packed else indices)]
    if packed:
        count, index_rank = (arrays[0].shape or (0,))[-1], arrays[0].ndim - 1
    else:
        count, index_rank = len(arrays), max((index.ndim for index in arrays), default=0)
    batch_dims = as_int(op, "batch_dims", batch_dims)
    if not (0 <= batch_dims <= index_rank and 1 <= count <= a.ndim - batch_dims):
        raise ValueError(
            f"[{op}] {count} coordinates (indices of shape "
            f"{', '.join(str(index.shape) for index in arrays)}) and batch_dims={batch_dims} "
            f"do not fit an array of shape {a.shape}"
        )
    check_indexed_axes(op, count)
    rank = _checked(op, index_rank + a.ndim - batch_dims - count)
    return arrays, IndexMap(
        rank=rank,
        indexed_axes=dims(batch_dims, batch_dims + count),
        array_dims=dims(0, batch_dims) | dims(index_rank, rank),
        index_dims=dims(0, index_rank),
        packed=packed,
    )


def check_indexed_axes(op: str, count: int) -> None:
    if count > MAX_INDEXED_AXES:
        raise TooManyAxesError(
            f"[{op}] at most {MAX_INDEXED_AXES} axes can be indexed, not {count}"
        )
