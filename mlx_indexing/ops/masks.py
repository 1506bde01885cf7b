"""Choosing, counting and compacting by a mask. Any non-zero entry of a mask is true."""

from collections.abc import Sequence
from typing import overload

import mlx.core as mx

from mlx_indexing._arguments import DROP, as_size, axis_of, bounds_of, check_broadcasts
from mlx_indexing._composition import broadcast_with
from mlx_indexing._conversion import as_array, as_pair, cast, is_constant
from mlx_indexing._ext import BoundsMode, CompactOutput, Fold
from mlx_indexing._native import ext
from mlx_indexing._tracing import concrete
from mlx_indexing._types import ArrayLike, Mode, Stream
from mlx_indexing.ops._index_maps import slices_map
from mlx_indexing.ops.gather import take_slices


def count_true(op: str, mask: mx.array, stream: Stream, batch_dims: int = 0) -> mx.array:
    return ext.compact(op, mask, CompactOutput.COUNT, batch_dims=batch_dims, stream=stream)


def result_size(op: str, mask: mx.array, size: int | None, stream: Stream) -> int:
    if size is not None:
        return as_size(op, "size", size)
    return as_size(op, "the result's size", concrete(op, "size", count_true(op, mask, stream)))


def _fill_constant(
    op: str, fill_value: ArrayLike, dtype: mx.Dtype, stream: Stream
) -> mx.array | None:
    """The fill as a constant of the kernel, or None if it is an array that may be lazy."""
    fill = cast(op, fill_value, dtype, stream)
    check_broadcasts(op, "fill_value", fill.shape, ())
    return fill if is_constant(fill_value, fill) else None


def pad_after(
    op: str, values: mx.array, mask: mx.array, fill_value: ArrayLike, stream: Stream, axis: int = 0
) -> mx.array:
    """`values` with `fill_value` after as many entries along `axis` as `mask` has true ones."""
    found = mx.less(
        ext.iota(op, values, dims=1 << axis, stream=stream),
        count_true(op, mask, stream),
        stream=stream,
    )
    return ext.select(op, found, values, cast(op, fill_value, values.dtype, stream), stream=stream)


def compacted(
    op: str,
    mask: mx.array,
    values: mx.array | None,
    size: int | None,
    fill_value: ArrayLike,
    stream: Stream,
) -> mx.array:
    """`values` at the true entries of `mask` or, without values, their coordinates as columns."""
    output = CompactOutput.COORDINATES if values is None else CompactOutput.COMPACTED
    dtype = mx.int32 if values is None else values.dtype
    fill = _fill_constant(op, fill_value, dtype, stream)
    size = result_size(op, mask, size, stream)
    result = ext.compact(op, mask, output, values=values, size=size, fill=fill, stream=stream)
    return (
        pad_after(op, result, mask, fill_value, stream, result.ndim - 1) if fill is None else result
    )


@overload
def where(
    condition: ArrayLike,
    *,
    size: int | None = None,
    fill_value: ArrayLike = 0,
    stream: Stream = None,
) -> tuple[mx.array, ...]: ...
@overload
def where(
    condition: ArrayLike, x: ArrayLike, y: ArrayLike, *, stream: Stream = None
) -> mx.array: ...
def where(
    condition: ArrayLike,
    x: ArrayLike | None = None,
    y: ArrayLike | None = None,
    *,
    size: int | None = None,
    fill_value: ArrayLike = 0,
    stream: Stream = None,
) -> mx.array | tuple[mx.array, ...]:
    """`x` where `condition` is true and `y` elsewhere. With a condition alone, `nonzero`.

    Args:
        condition: The mask.
        x, y: The two choices. They broadcast with `condition`, and promote as in MLX.
        size, fill_value: For a condition alone, as in `nonzero`.

    Returns:
        An array of the broadcast shape, or what `nonzero` gives.

    >>> mi.where([True, False], [1, 2], -1).tolist()
    [1, -1]
    """
    op = "where"
    if x is None and y is None:
        return _nonzero(op, condition, size, fill_value, stream)
    if x is None or y is None or size is not None:
        raise ValueError(f"[{op}] takes either both x and y, or neither and perhaps a size")
    return ext.select(op, as_array(op, condition), *as_pair(op, x, y), stream=stream)


def masked_fill(
    a: ArrayLike, mask: ArrayLike, value: ArrayLike, *, stream: Stream = None
) -> mx.array:
    """`a` with `value` where `mask` is true.

    Args:
        a: The input.
        mask: It broadcasts with `a`.
        value: A scalar, or an array that broadcasts to the result.

    Returns:
        An array of the broadcast shape, with the dtype of `a`.

    >>> mi.masked_fill(mx.array([1.0, 2.0]), [False, True], float("-inf")).tolist()
    [1.0, -inf]
    """
    op = "masked_fill"
    a, mask = as_array(op, a), as_array(op, mask)
    value = cast(op, value, a.dtype, stream)
    result = ext.select(op, mask, value, a, stream=stream)
    if result.shape != a.shape:
        check_broadcasts(op, "value", value.shape, mx.broadcast_shapes(a.shape, mask.shape))
    return result


def masked_count(
    mask: ArrayLike, axis: int | Sequence[int] | None = None, *, stream: Stream = None
) -> mx.array:
    """The number of true entries, in all or along `axis`.

    Args:
        mask: An array of any shape.
        axis: The axis or axes to count along. None counts along all.

    Returns:
        An int32 array of the shape of `mask` without those axes. It is int64 if a count could reach
        2^31.

    >>> mi.masked_count([[True, False], [True, True]], axis=1).tolist()
    [1, 2]
    """
    op = "masked_count"
    mask = as_array(op, mask)
    if axis is None:
        return count_true(op, mask, stream)
    axes = sorted(axis_of(op, d, mask) for d in (axis if isinstance(axis, Sequence) else [axis]))
    if len(set(axes)) < len(axes):
        raise ValueError(f"[{op}] axis={axis} names an axis twice")
    if len(axes) == 1 and axes[0] < mask.ndim - 1 and not ext.is_tracing_shapeless():
        # Adding whole rows reads the mask in memory order.
        flags, whole = cast(op, mask, mx.bool_, stream), mx.array([0, mask.shape[axes[0]]])
        counts = ext.segment_reduce(
            op, flags, whole, Fold.SUM, axis=axes[0], bounds=DROP, stream=stream
        )
        return mx.squeeze(counts, axes[0], stream=stream)
    kept = [d for d in range(mask.ndim) if d not in axes]
    return count_true(op, mx.transpose(mask, kept + axes, stream=stream), stream, len(kept))


def masked_select(
    a: ArrayLike,
    mask: ArrayLike,
    *,
    size: int | None = None,
    fill_value: ArrayLike = 0,
    stream: Stream = None,
) -> mx.array:
    """The entries of `a` where `mask` is true, in row-major order.

    Args:
        a: The input.
        mask: It broadcasts with `a`.
        size: The number of entries to give, by truncating or padding. Without it the count is
            evaluated at once, which `compile` and `vmap` cannot do.
        fill_value: The scalar that pads the result.

    Returns:
        A 1-D array with the dtype of `a`.

    >>> mi.masked_select(mx.array([1, 2, 3]), [True, False, True], size=3).tolist()
    [1, 3, 0]
    """
    op = "masked_select"
    a, mask = as_array(op, a), as_array(op, mask)
    return compacted(op, broadcast_with(op, mask, a, stream), a, size, fill_value, stream)


def masked_scatter(
    a: ArrayLike, mask: ArrayLike, source: ArrayLike, *, mode: Mode = "raise", stream: Stream = None
) -> mx.array:
    """`a` with its true places filled, in row-major order, from the flattened `source`.

    Args:
        a: The array to update.
        mask: It broadcasts with `a`.
        source: An array of any shape, with an entry for each true one of `mask`. The rest are
            ignored.
        mode: What running out of `source` does, as in `index_put`.

    Returns:
        An array of the broadcast shape, with the dtype of `a`.

    >>> mi.masked_scatter(mx.array([1, 2, 3]), [True, False, True], [8, 9]).tolist()
    [8, 2, 9]
    """
    op = "masked_scatter"
    a, mask, bounds = as_array(op, a), as_array(op, mask), bounds_of(op, mode, wrap_negative=False)
    source = mx.flatten(cast(op, source, a.dtype, stream), stream=stream)
    if bounds.mode in (BoundsMode.CLIP, BoundsMode.WRAP):
        # The source is stretched to as many entries as the mask could ask for.
        every_entry = mx.flatten(broadcast_with(op, mask, a, stream), stream=stream)
        places = ext.iota(op, every_entry, dims=1, stream=stream)
        index_map = slices_map(op, source, places, 0)
        source = ext.gather(op, source, [places], index_map, bounds, stream=stream)
    raises = bounds.mode is BoundsMode.RAISE
    return ext.compact(
        op, mask, CompactOutput.EXPANDED, values=a, source=source, raises=raises, stream=stream
    )


def _nonzero(
    op: str, a: ArrayLike, size: int | None, fill_value: ArrayLike, stream: Stream
) -> tuple[mx.array, ...]:
    a = as_array(op, a)
    if a.ndim == 0:
        raise ValueError(f"[{op}] needs at least one dimension, but got shape ()")
    columns = compacted(op, a, None, size, fill_value, stream)
    if a.ndim == 1:
        return (mx.squeeze(columns, 0, stream=stream),)
    if ext.is_tracing_shapeless():
        # MLX's slices cannot be compiled without shapes.
        return tuple(take_slices(op, columns, mx.array(d), 0, stream) for d in range(a.ndim))
    return tuple(mx.unstack(columns, stream=stream))


def nonzero(
    a: ArrayLike, *, size: int | None = None, fill_value: ArrayLike = 0, stream: Stream = None
) -> tuple[mx.array, ...]:
    """The positions of the non-zero entries: one array for each axis.

    Args:
        a: An array with at least one axis.
        size: The number of entries to give, by truncating or padding. Without it the count is
            evaluated at once, which `compile` and `vmap` cannot do.
        fill_value: The scalar that pads the result.

    Returns:
        A tuple of `a.ndim` 1-D int32 arrays, in row-major order of the entries.

    >>> [axis.tolist() for axis in mi.nonzero([[0, 5], [7, 0]])]
    [[0, 1], [1, 0]]
    """
    return _nonzero("nonzero", a, size, fill_value, stream)


def argwhere(
    a: ArrayLike, *, size: int | None = None, fill_value: ArrayLike = 0, stream: Stream = None
) -> mx.array:
    """The positions of the non-zero entries: one row for each entry.

    Args:
        a: An array of any shape.
        size: The number of entries to give, by truncating or padding. Without it the count is
            evaluated at once, which `compile` and `vmap` cannot do.
        fill_value: The scalar that pads the result.

    Returns:
        An int32 array of shape `[count, a.ndim]`.

    >>> mi.argwhere([[0, 5], [7, 0]], size=3, fill_value=-1).tolist()
    [[0, 1], [1, 0], [-1, -1]]
    """
    op = "argwhere"
    return mx.transpose(
        compacted(op, as_array(op, a), None, size, fill_value, stream), stream=stream
    )
