"""Where an array's axes and its indices lie in a gather's result, or in a scatter's values.

A map is (rank, indexed axes, dimensions of the other axes, dimensions of the indices, packed,
flat), with sets as bit masks. A gather and the scatter that inverts it share one map.
"""

from typing import Any

import mlx.core as mx

from mlx_indexing._arguments import IndexMap, as_int, axis_of
from mlx_indexing._conversion import as_indices

MAX_INDEXED_AXES = 8
MAX_RANK = 48


class TooManyAxesError(ValueError):
    """A valid call that is beyond one of the limits above."""


def dims(first: int, last: int) -> int:
    return (1 << last) - (1 << first)


def _checked(op: str, rank: int) -> int:
    if rank > MAX_RANK:
        raise TooManyAxesError(f"[{op}] {rank} dimensions are more than the limit of {MAX_RANK}")
    return rank


def slices_map(op: str, a: mx.array, indices: mx.array, axis: int | None) -> IndexMap:
    """Each index picks a whole slice, as in `take`."""
    count = _checked(op, indices.ndim)
    if axis is None:
        return count, dims(0, _checked(op, a.ndim)), 0, dims(0, count), False, True
    axis = axis_of(op, axis, a)
    rank = _checked(op, a.ndim - 1 + count)
    index_dims = ((1 << count) - 1) << axis
    return rank, 1 << axis, ((1 << rank) - 1) ^ index_dims, index_dims, False, False


def elements_map(op: str, a: mx.array, indices: mx.array, axis: int | None) -> IndexMap:
    """Each index picks one element, as in `take_along_axis`."""
    rank, indexed = (1, 0) if axis is None else (_checked(op, a.ndim), 1 << axis_of(op, axis, a))
    if indices.ndim != rank:
        raise ValueError(
            f"[{op}] indices of shape {indices.shape} need {rank} dimensions "
            f"for axis={axis} of an array of shape {a.shape}"
        )
    if axis is None:
        return slices_map(op, a, indices, None)
    every = (1 << rank) - 1
    return rank, indexed, every ^ indexed, every, False, False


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
    return arrays, (
        rank,
        dims(batch_dims, batch_dims + count),
        dims(0, batch_dims) | dims(index_rank, rank),
        dims(0, index_rank),
        packed,
        False,
    )


def check_indexed_axes(op: str, count: int) -> None:
    if count > MAX_INDEXED_AXES:
        raise TooManyAxesError(
            f"[{op}] at most {MAX_INDEXED_AXES} axes can be indexed, not {count}"
        )
