"""Reading at indices."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlx_indexing._arguments import DROP, as_int, as_size, bounds_of, check_broadcasts
from mlx_indexing._composition import spread
from mlx_indexing._conversion import as_array, as_indices, as_vector, cast, is_constant
from mlx_indexing._ext import Bounds, BoundsMode, IndexMap
from mlx_indexing._native import ext
from mlx_indexing._types import ArrayLike, Mode, Stream
from mlx_indexing.ops._index_maps import (
    check_indexed_axes,
    coordinates_map,
    elements_map,
    outer_map,
    slices_map,
)

# Looking up a member of an enum takes as long as a call.
_FILL = BoundsMode.FILL


def gather(
    op: str,
    a: mx.array,
    indices: Sequence[mx.array],
    index_map: IndexMap,
    bounds: Bounds,
    fill_value: ArrayLike,
    stream: Stream,
) -> mx.array:
    """The Gather primitive, with a `fill_value` of any kind."""
    if bounds.mode is not _FILL:
        return ext.gather(op, a, indices, index_map, bounds, stream=stream)
    fill = cast(op, fill_value, a.dtype, stream)
    if is_constant(fill_value, fill):
        return ext.gather(op, a, indices, index_map, bounds, fill=fill, stream=stream)
    found = ext.gather(op, a, indices, index_map, bounds, stream=stream)
    check_broadcasts(op, "fill_value", fill.shape, found.shape)
    everywhere = spread(True, mx.bool_, a, stream)
    inside = ext.gather(op, everywhere, indices, index_map, bounds, stream=stream)
    return ext.select(op, inside, found, fill, stream=stream)


def take_slices(
    op: str, a: mx.array, indices: mx.array, axis: int | None, stream: Stream
) -> mx.array:
    """`take` at indices that an op computed itself. Those out of bounds give 0."""
    return ext.gather(op, a, [indices], slices_map(op, a, indices, axis), DROP, stream=stream)


def take(
    a: ArrayLike,
    indices: ArrayLike,
    axis: int | None = None,
    *,
    mode: Mode = "raise",
    wrap_negative: bool = True,
    fill_value: ArrayLike = 0,
    stream: Stream = None,
) -> mx.array:
    """The slices of `a` at `indices` along `axis`, or elements of the flattened `a`.

    Args:
        a: The array to read.
        indices: Integers of any shape.
        axis: The axis that they address. None addresses the flattened array.
        mode: What an index out of bounds does. "raise" is an `IndexError`, "fill" and "drop" give
            `fill_value`, "clip" takes the nearer end, and "wrap" takes it modulo the size.
        wrap_negative: Whether a negative index counts from the end.
        fill_value: A scalar, or an array that broadcasts to the result.

    Returns:
        An array of shape `a.shape[:axis] + indices.shape + a.shape[axis + 1:]`, with `axis`
        counted from the front, or of the shape of `indices` if `axis` is None.

    >>> mi.take(mx.array([10, 20, 30]), [2, -3]).tolist()
    [30, 10]
    >>> mi.take(mx.array([10, 20, 30]), [1, 7], mode="fill", fill_value=-1).tolist()
    [20, -1]
    >>> mi.take(mx.array([10, 20, 30]), [1, 7])
    Traceback (most recent call last):
    IndexError: [take] index 7 (at position 1) is out of bounds for axis 0 with size 3
    """
    op = "take"
    a, indices = as_array(op, a), as_indices(op, indices)
    bounds = bounds_of(op, mode, wrap_negative)
    return gather(op, a, [indices], slices_map(op, a, indices, axis), bounds, fill_value, stream)


def take_along_axis(
    a: ArrayLike,
    indices: ArrayLike,
    axis: int | None = -1,
    *,
    mode: Mode = "raise",
    wrap_negative: bool = True,
    fill_value: ArrayLike = 0,
    stream: Stream = None,
) -> mx.array:
    """One element for each index: `out[i, j] = a[i, indices[i, j]]` for `axis=1`.

    Args:
        a: The array to read.
        indices: Integers with the rank of `a`, or 1-D if `axis` is None. The two broadcast on the
            other axes.
        axis: The axis that the indices address. None addresses the flattened array.
        mode, wrap_negative, fill_value: What an index out of bounds does, as in `take`.

    Returns:
        An array of that broadcast shape, as long as `indices` along `axis`.

    >>> mi.take_along_axis(mx.array([[1, 2], [3, 4]]), [[1], [0]]).tolist()
    [[2], [3]]
    """
    op = "take_along_axis"
    a, indices = as_array(op, a), as_indices(op, indices, any_empty=True)
    bounds = bounds_of(op, mode, wrap_negative)
    return gather(op, a, [indices], elements_map(op, a, indices, axis), bounds, fill_value, stream)


def index_select(
    a: ArrayLike,
    indices: ArrayLike,
    axis: int = 0,
    *,
    mode: Mode = "raise",
    wrap_negative: bool = True,
    fill_value: ArrayLike = 0,
    stream: Stream = None,
) -> mx.array:
    """`take` that insists on 1-D indices, so the result keeps the rank of `a`.

    Args:
        a: The array to read.
        indices: `n` integers.
        axis: The axis that they address.
        mode, wrap_negative, fill_value: What an index out of bounds does, as in `take`.

    Returns:
        An array of the shape of `a`, but with size `n` along `axis`.

    >>> mi.index_select(mx.array([[1, 2], [3, 4]]), [1], axis=1).tolist()
    [[2], [4]]
    """
    op = "index_select"
    a, indices = as_array(op, a), as_vector(op, "indices", indices)
    bounds = bounds_of(op, mode, wrap_negative)
    return gather(op, a, [indices], slices_map(op, a, indices, axis), bounds, fill_value, stream)


def embedding(
    table: ArrayLike,
    ids: ArrayLike,
    padding_idx: int | None = None,
    *,
    mode: Mode = "raise",
    wrap_negative: bool = False,
    fill_value: ArrayLike = 0,
    stream: Stream = None,
) -> mx.array:
    """The rows of `table` at `ids`. Negative ids are out of bounds.

    Args:
        table: An array of shape `[rows, ...]`.
        ids: Integers of any shape.
        padding_idx: A row that is read like any other, but gets no gradient.
        mode, wrap_negative, fill_value: What an index out of bounds does, as in `take`.

    Returns:
        An array of shape `ids.shape + table.shape[1:]`.

    >>> mi.embedding(mx.array([[1, 2], [3, 4]]), [1, -1], mode="fill").tolist()
    [[3, 4], [0, 0]]
    """
    op = "embedding"
    table, ids = as_array(op, table), as_indices(op, ids, "ids")
    bounds, index_map = bounds_of(op, mode, wrap_negative), slices_map(op, table, ids, 0)
    rows = gather(op, table, [ids], index_map, bounds, fill_value, stream)
    if padding_idx is None:
        return rows
    padding, size = as_int(op, "padding_idx", padding_idx), table.shape[0]
    if not -size <= padding < size:
        raise IndexError(
            f"[{op}] padding_idx {padding} is out of bounds for a table of {size} rows"
        )
    if not ext.is_tracer(table):
        return rows
    if padding < 0:
        table = ext.fix_shape(op, table, stream=stream)
    is_padding = mx.equal(ext.iota(op, table, dims=1, stream=stream), padding % size, stream=stream)
    frozen = ext.gather(op, is_padding, [ids], index_map, bounds, stream=stream)
    return ext.select(op, frozen, mx.stop_gradient(rows, stream=stream), rows, stream=stream)


def gather_nd(
    a: ArrayLike,
    indices: ArrayLike | tuple[ArrayLike, ...],
    batch_dims: int = 0,
    *,
    mode: Mode = "raise",
    wrap_negative: bool = True,
    fill_value: ArrayLike = 0,
    stream: Stream = None,
) -> mx.array:
    """The elements or slices of `a` at N-d coordinates.

    Args:
        a: The array to read.
        indices: Integers of shape `[..., k]`, with `k` coordinates on the last axis, or a tuple of
            `k` arrays that broadcast to `[...]`.
        batch_dims: How many leading axes of `a` and `indices` are matched, and not indexed.
        mode, wrap_negative, fill_value: What an index out of bounds does, as in `take`.

    Returns:
        An array of shape `[...] + a.shape[batch_dims + k:]`.

    >>> a = mx.array([[1, 2], [3, 4]])
    >>> mi.gather_nd(a, [[1, 0], [0, 1]]).tolist()
    [3, 2]
    >>> mi.gather_nd(a, ([1, 0], 1)).tolist()
    [4, 2]
    """
    op = "gather_nd"
    a = as_array(op, a)
    arrays, index_map = coordinates_map(op, a, indices, batch_dims)
    return gather(op, a, arrays, index_map, bounds_of(op, mode, wrap_negative), fill_value, stream)


def gather_2d(
    a: ArrayLike,
    rows: ArrayLike,
    cols: ArrayLike,
    *,
    mode: Mode = "raise",
    wrap_negative: bool = True,
    fill_value: ArrayLike = 0,
    stream: Stream = None,
) -> mx.array:
    """`a[rows[i], cols[i]]` for each `i`.

    Args:
        a: An array with at least two axes.
        rows, cols: Integers that broadcast together.
        mode, wrap_negative, fill_value: What an index out of bounds does, as in `take`.

    Returns:
        An array of their broadcast shape, followed by `a.shape[2:]`.

    >>> mi.gather_2d(mx.array([[1, 2], [3, 4]]), [0, 1], [1, 1]).tolist()
    [2, 4]
    """
    op = "gather_2d"
    a = as_array(op, a)
    arrays, index_map = coordinates_map(op, a, (rows, cols), 0)
    return gather(op, a, arrays, index_map, bounds_of(op, mode, wrap_negative), fill_value, stream)


def gather_blocks(
    a: ArrayLike,
    shape: Sequence[int],
    segments: Sequence[Sequence[tuple[int, int, int]]],
    fill_value: ArrayLike = 0,
    *,
    stream: Stream = None,
) -> mx.array:
    """An array made of blocks of `a`: shifts, halos and periodic wraps in one pass.

    Args:
        a: The array to read.
        shape: The result's shape, with the rank of `a`.
        segments: For each axis, a list of `(out_start, length, source_start)`. Each choice of one
            per axis is a block. Where two blocks overlap, the later wins.
        fill_value: The value of what no block covers.

    Returns:
        An array of `shape`, with the dtype of `a`.

    >>> mi.gather_blocks(mx.array([1, 2, 3]), (5,), [[(0, 1, 2), (1, 3, 0)]]).tolist()
    [3, 1, 2, 3, 0]
    """
    op = "gather_blocks"
    a = ext.fix_shape(op, as_array(op, a), stream=stream)
    if not len(shape) == len(segments) == a.ndim:
        raise ValueError(
            f"[{op}] an array of shape {a.shape} needs {a.ndim} sizes and lists of segments, "
            f"but got shape {tuple(shape)} and {len(segments)} lists"
        )
    ext.check_size(op, [as_size(op, "shape", size) for size in shape], a.dtype)
    sources = {}
    for axis, (size, listed) in enumerate(zip(a.shape, segments, strict=True)):
        source = np.full(shape[axis], -1, np.int32)
        for segment in listed:
            if len(segment) != 3:
                raise ValueError(f"[{op}] {segment} is not (out_start, length, source_start)")
            to, length, start = (as_int(op, "a segment's entry", entry) for entry in segment)
            if length < 0:
                raise ValueError(f"[{op}] segment {segment} of axis {axis} has a negative length")
            if min(to, start) < 0 or to + length > len(source) or start + length > size:
                raise IndexError(
                    f"[{op}] segment {segment} is out of bounds for axis {axis} "
                    f"with size {size} in the source and {len(source)} in the result"
                )
            source[to : to + length] = np.arange(start, start + length)
        if len(source) != size or (source != np.arange(size)).any():
            sources[axis] = source
    check_indexed_axes(op, len(sources))
    indexed = sum(1 << axis for axis in sources)
    indices = [
        mx.array(source.reshape(source.shape + (1,) * (len(sources) - 1 - k)))
        for k, source in enumerate(sources.values())
    ]
    index_map = outer_map(a.ndim, indexed_axes=indexed, index_dims=indexed)
    return gather(op, a, indices, index_map, DROP, fill_value, stream)
