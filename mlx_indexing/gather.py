"""Reading at indices."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlx_indexing._arguments import (
    DROP,
    FILL,
    ArrayLike,
    Bounds,
    IndexMap,
    Mode,
    Stream,
    as_int,
    as_size,
    bounds_of,
    check_broadcasts,
    spread,
)
from mlx_indexing._conversion import as_array, as_indices, as_vector, cast, is_constant
from mlx_indexing._index_maps import (
    check_indexed_axes,
    coordinates_map,
    dims,
    elements_map,
    slices_map,
)
from mlx_indexing._native import ext


def gather(
    op: str,
    a: mx.array,
    indices: Sequence[mx.array],
    index_map: IndexMap,
    bounds: Bounds,
    fill_value: ArrayLike,
    stream: Stream,
) -> mx.array:
    if bounds[0] != FILL:
        return ext.gather(op, a, indices, index_map, bounds, None, stream)
    fill = cast(op, fill_value, a.dtype, stream)
    if is_constant(fill_value, fill):
        return ext.gather(op, a, indices, index_map, bounds, fill, stream)
    found = ext.gather(op, a, indices, index_map, bounds, None, stream)
    check_broadcasts(op, "fill_value", fill.shape, found.shape)
    inside = ext.gather(
        op, spread(True, mx.bool_, a, stream), indices, index_map, bounds, None, stream
    )
    return ext.select(op, inside, found, fill, stream)


def take_slices(
    op: str, a: mx.array, indices: mx.array, axis: int | None, stream: Stream
) -> mx.array:
    """`take` at indices that an op computed itself. Those out of bounds give 0."""
    return ext.gather(op, a, [indices], slices_map(op, a, indices, axis), DROP, None, stream)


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

    `indices` has the rank of `a`, and the two broadcast on the other axes.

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

    Row `padding_idx` is read like any other, but gets no gradient.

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
        table = ext.fix_shape(op, table, stream)
    is_padding = mx.equal(ext.iota(op, table, 1, stream), padding % size, stream=stream)
    frozen = ext.gather(op, is_padding, [ids], index_map, bounds, None, stream)
    return ext.select(op, frozen, mx.stop_gradient(rows, stream=stream), rows, stream)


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

    The coordinates lie on the last axis of `indices`, or come as a tuple of arrays that broadcast
    together. The first `batch_dims` axes of `a` and `indices` are matched, not indexed.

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
    """`a[rows[i], cols[i]]`, where `rows` and `cols` broadcast together.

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
    """An array of `shape` made of blocks of `a`: shifts, halos and periodic wraps in one pass.

    `segments[d]` lists `(out_start, length, source_start)` for axis `d`. Each choice of one segment
    per axis is a block. What no block covers is `fill_value`; where two overlap, the later wins.

    >>> mi.gather_blocks(mx.array([1, 2, 3]), (5,), [[(0, 1, 2), (1, 3, 0)]]).tolist()
    [3, 1, 2, 3, 0]
    """
    op = "gather_blocks"
    a = ext.fix_shape(op, as_array(op, a), stream)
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
    index_map = (a.ndim, indexed, dims(0, a.ndim) ^ indexed, indexed, False, False)
    return gather(op, a, indices, index_map, DROP, fill_value, stream)
