"""Finding entries by their order. NaN is larger than every number."""

import mlx.core as mx

from mlx_indexing._arguments import (
    ASSIGN,
    DROP,
    SUM,
    ArrayLike,
    Stream,
    as_int,
    as_size,
    axis_of,
    spread,
)
from mlx_indexing._conversion import as_array
from mlx_indexing._index_maps import elements_map, slices_map
from mlx_indexing._native import ext
from mlx_indexing.gather import take_slices
from mlx_indexing.masks import compacted, pad_after, result_size


def _with_axis(op: str, a: ArrayLike, axis: int | None, stream: Stream) -> tuple[mx.array, int]:
    a = as_array(op, a)
    return (mx.flatten(a, stream=stream), 0) if axis is None else (a, axis_of(op, axis, a))


def _positions(
    op: str, a: mx.array, axis: int, k: int, largest: bool, partition: bool, stream: Stream
) -> mx.array:
    if axis == a.ndim - 1:
        return ext.top_k(op, a, k, largest, partition, stream)
    found = ext.top_k(op, mx.swapaxes(a, axis, -1, stream=stream), k, largest, partition, stream)
    return mx.swapaxes(found, axis, -1, stream=stream)


def _best(
    op: str, a: ArrayLike, k: int, axis: int | None, largest: bool, stream: Stream
) -> tuple[mx.array, mx.array]:
    a, axis = _with_axis(op, a, axis, stream)
    indices = _positions(op, a, axis, as_size(op, "k", k), bool(largest), False, stream)
    return ext.gather(
        op, a, [indices], elements_map(op, a, indices, axis), DROP, None, stream
    ), indices


def top_k(
    a: ArrayLike, k: int, axis: int | None = -1, largest: bool = True, *, stream: Stream = None
) -> tuple[mx.array, mx.array]:
    """The best `k` values along `axis` and their int32 indices, best first.

    Ties go to the lower index.

    >>> [part.tolist() for part in mi.top_k(mx.array([3, 9, 1, 9]), 3)]
    [[9, 9, 3], [1, 3, 0]]
    """
    return _best("top_k", a, k, axis, largest, stream)


def topk(a: ArrayLike, k: int, axis: int | None = -1, *, stream: Stream = None) -> mx.array:
    """The largest `k` values along `axis`, largest first.

    >>> mi.topk(mx.array([3, 9, 1]), 2).tolist()
    [9, 3]
    """
    return _best("topk", a, k, axis, True, stream)[0]


def argpartition(
    a: ArrayLike, kth: int, axis: int | None = -1, *, stream: Stream = None
) -> mx.array:
    """uint32 indices that put entry `kth` in its sorted place, after the smaller entries.

    Equal entries fall on the sides where a stable sort puts them, as in MLX.

    >>> mi.argpartition(mx.array([30, 10, 20]), 1).tolist()
    [1, 2, 0]
    """
    op = "argpartition"
    (a, axis), kth = _with_axis(op, a, axis, stream), as_int(op, "kth", kth)
    if not -a.shape[axis] <= kth < a.shape[axis]:
        raise ValueError(f"[{op}] kth={kth} does not fit axis {axis} of shape {a.shape}")
    return _positions(op, a, axis, kth + (kth >= 0), False, True, stream)


def _ranks(op: str, firsts: mx.array, stream: Stream) -> mx.array:
    """For sorted entries, the number of distinct smaller ones."""
    before = mx.array(-1).reshape((1,) * firsts.ndim, stream=stream)
    return ext.scan(op, firsts, None, before, None, SUM, firsts.ndim - 1, False, True, stream)


def _unsorted(
    op: str, like: mx.array, order: mx.array, ranks: mx.array, axis: int | None, stream: Stream
) -> mx.array:
    index_map = elements_map(op, like, order, axis)
    return ext.scatter(op, like, [order], ranks, index_map, DROP, ASSIGN, True, True, 0, stream)


def _slice_keys(op: str, a: mx.array, axis: int, stream: Stream) -> mx.array:
    """One number for each slice along `axis`, ordered as the slices are lexicographically."""
    count = a.shape[axis]
    if a.size == 0:
        return mx.zeros(count, stream=stream)
    with mx.stream(stream or mx.default_device()):
        keys = mx.moveaxis(ext.fix_shape(op, a, None), axis, -1).reshape(-1, count)
        # Each round joins the ranks of neighbouring columns, which halves their number.
        while (columns := keys.shape[0]) > 1:
            order, firsts = ext.sort(op, keys, -1, DROP, None)
            ranks = _unsorted(
                op, spread(0, mx.uint64, keys, None), order, _ranks(op, firsts, None), 1, None
            )
            high, low = (
                take_slices(op, ranks, mx.array(list(range(i, columns + i, 2))), 0, None)
                for i in (0, 1)
            )
            keys = high * 2**32 + low
        return mx.squeeze(keys, 0)


def unique(
    a: ArrayLike,
    size: int | None = None,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    fill_value: ArrayLike | None = None,
    *,
    axis: int | None = None,
    stream: Stream = None,
) -> mx.array | tuple[mx.array, ...]:
    """The distinct values of `a` in ascending order, or its distinct slices along `axis`.

    On request, also where each first occurs, the indices that rebuild `a`, and how often each
    occurs. `size` fixes the length, by truncating or by padding with `fill_value` (by default the
    smallest value), and keeps the op lazy. As in MLX, every NaN is distinct.

    >>> [part.tolist() for part in mi.unique(mx.array([7, 3, 7]), return_counts=True)]
    [[3, 7], [1, 2]]
    """
    op = "unique"
    a = as_array(op, a)
    axis = None if axis is None else axis_of(op, axis, a)
    keys = mx.flatten(a, stream=stream) if axis is None else _slice_keys(op, a, axis, stream)
    order, firsts = ext.sort(op, keys, -1, DROP, stream)
    fill = None if size is None else fill_value
    size = result_size(op, firsts, size, stream)
    if keys.size == 0 and size > 0 and fill is None:
        raise ValueError(f"[{op}] an empty array needs a fill_value to give size={size}")

    starts = mx.squeeze(compacted(op, firsts, None, size, 0, stream), 0, stream=stream)
    index = take_slices(op, order, starts, 0, stream)
    results = [take_slices(op, a, index, axis, stream)]
    if fill is not None:
        results[0] = pad_after(op, results[0], firsts, fill, stream, axis or 0)
    if return_index:
        results.append(index)
    if return_inverse or return_counts:
        ranks = _ranks(op, firsts, stream)
    if return_inverse:
        like = spread(0, mx.uint32, a if axis is None else keys, stream)
        kept = mx.minimum(ranks, max(size - 1, 0), stream=stream)
        results.append(_unsorted(op, like, order, kept, None, stream))
    if return_counts:
        zeros = spread(0, mx.int32, index, stream)
        index_map = slices_map(op, zeros, ranks, 0)
        results.append(
            ext.scatter(
                op, zeros, [ranks], mx.array(1), index_map, DROP, SUM, True, False, 0, stream
            )
        )
    return tuple(results) if len(results) > 1 else results[0]
