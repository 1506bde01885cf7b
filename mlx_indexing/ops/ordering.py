"""Finding entries by their order. NaN is larger than every number."""

import mlx.core as mx

from mlx_indexing._arguments import DROP, as_int, as_size, axis_of
from mlx_indexing._composition import spread
from mlx_indexing._conversion import as_array
from mlx_indexing._ext import Fold
from mlx_indexing._native import ext
from mlx_indexing._tracing import may_change_shape
from mlx_indexing._types import INEXACT, ArrayLike, Stream
from mlx_indexing.ops._index_maps import elements_map
from mlx_indexing.ops.gather import take_slices
from mlx_indexing.ops.masks import compacted, count_true, pad_after, result_size

# `partition` sorts a shorter axis. Of a longer one it finds the positions if `kth` is within this
# share of one end, and otherwise sorts only as far as the backend finds worth it.
_SHORTEST_SELECTED_AXIS = 8192
_LARGEST_SELECTED_SHARE = 1 / 128
# A GPU sorts an axis of this length in one dispatch, where finding and gathering the best take two.
_LONGEST_AXIS_SORTED_AT_ONCE = 2048


def with_axis(op: str, a: ArrayLike, axis: int | None, stream: Stream) -> tuple[mx.array, int]:
    a = as_array(op, a)
    return (mx.flatten(a, stream=stream), 0) if axis is None else (a, axis_of(op, axis, a))


def _swapped(a: mx.array, axis: int, stream: Stream) -> mx.array:
    """The primitives work along the last axis."""
    return a if axis == a.ndim - 1 else mx.swapaxes(a, axis, -1, stream=stream)


def _positions(
    op: str, a: mx.array, axis: int, k: int, stream: Stream, *, largest: bool, partition: bool
) -> mx.array:
    lines = _swapped(a, axis, stream)
    found = ext.top_k(op, lines, k, largest=largest, partition=partition, stream=stream)
    return found if lines is a else _swapped(found, axis, stream)


def _sorted(
    op: str,
    a: ArrayLike,
    axis: int | None,
    stream: Stream,
    *,
    gives_order: bool,
    descending: bool,
    kth: int | None = None,
) -> mx.array:
    a, axis = with_axis(op, a, axis, stream)
    lines = _swapped(a, axis, stream)
    found = ext.sorted(
        op, lines, gives_order=gives_order, descending=descending, kth=kth, stream=stream
    )
    return found if lines is a else _swapped(found, axis, stream)


def sort(
    a: ArrayLike, axis: int | None = -1, *, descending: bool = False, stream: Stream = None
) -> mx.array:
    """The values in order along `axis`. Equal ones, such as 0.0 and -0.0, keep their order.

    Args:
        a: The input.
        axis: The axis to sort. None sorts the flattened array.
        descending: Whether the largest come first, after any NaNs.

    Returns:
        An array with the dtype and shape of `a`, or 1-D if `axis` is None.

    >>> mi.sort(mx.array([3, 9, 1]), descending=True).tolist()
    [9, 3, 1]
    """
    return _sorted("sort", a, axis, stream, gives_order=False, descending=bool(descending))


def argsort(
    a: ArrayLike, axis: int | None = -1, *, descending: bool = False, stream: Stream = None
) -> mx.array:
    """uint32 indices that sort `a` along `axis`. In either direction, ties go to the lower index.

    Args:
        a: The input.
        axis: The axis to sort. None sorts the flattened array.
        descending: Whether the largest come first, after any NaNs.

    Returns:
        A uint32 array of the shape of `a`, or 1-D if `axis` is None.

    >>> mi.argsort(mx.array([3, 9, 1, 9]), descending=True).tolist()
    [1, 3, 0, 2]
    """
    return _sorted("argsort", a, axis, stream, gives_order=True, descending=bool(descending))


def _best(
    op: str, a: ArrayLike, k: int, axis: int | None, stream: Stream, *, largest: bool
) -> tuple[mx.array, mx.array]:
    (a, axis), k = with_axis(op, a, axis, stream), as_size(op, "k", k)
    indices = _positions(op, a, axis, k, stream, largest=largest, partition=False)
    values = ext.gather(op, a, [indices], elements_map(op, a, indices, axis), DROP, stream=stream)
    return values, indices


def top_k(
    a: ArrayLike, k: int, axis: int | None = -1, largest: bool = True, *, stream: Stream = None
) -> tuple[mx.array, mx.array]:
    """The best `k` values along `axis` and their indices, best first. Ties go to the lower index.

    Args:
        a: The input.
        k: How many entries to take, from 0 to the axis's size.
        axis: The axis to search. None searches the flattened array.
        largest: Whether the best are the largest or the smallest.

    Returns:
        `(values, indices)`, each of the shape of `a` but with size `k` along `axis`. The indices
        are int32.

    >>> [part.tolist() for part in mi.top_k(mx.array([3, 9, 1, 9]), 3)]
    [[9, 9, 3], [1, 3, 0]]
    """
    return _best("top_k", a, k, axis, stream, largest=bool(largest))


def topk(a: ArrayLike, k: int, axis: int | None = -1, *, stream: Stream = None) -> mx.array:
    """The largest `k` values along `axis`, largest first.

    Args:
        a: The input.
        k: How many entries to take, from 0 to the axis's size.
        axis: The axis to search. None searches the flattened array.

    Returns:
        An array of the shape of `a`, but with size `k` along `axis`.

    >>> mi.topk(mx.array([3, 9, 1]), 2).tolist()
    [9, 3]
    """
    op = "topk"
    (a, axis), k = with_axis(op, a, axis, stream), as_size(op, "k", k)
    is_short = 0 < k < a.shape[axis] <= _LONGEST_AXIS_SORTED_AT_ONCE
    if is_short and ext.is_on_gpu(stream) and not may_change_shape(a):
        ordered = _sorted(op, a, axis, stream, gives_order=False, descending=True)
        with mx.stream(stream or mx.default_device()):
            return ordered[(slice(None),) * axis + (slice(k),)]
    return _best(op, a, k, axis, stream, largest=True)[0]


def _as_kth(op: str, kth: int, a: mx.array, axis: int) -> int:
    kth, length = as_int(op, "kth", kth), a.shape[axis]
    if not -length <= kth < length:
        raise ValueError(f"[{op}] kth={kth} does not fit axis {axis} of shape {a.shape}")
    return kth


def _partitioned(op: str, a: mx.array, axis: int, kth: int, stream: Stream) -> mx.array:
    return _positions(op, a, axis, kth + (kth >= 0), stream, largest=False, partition=True)


def argpartition(
    a: ArrayLike, kth: int, axis: int | None = -1, *, stream: Stream = None
) -> mx.array:
    """uint32 indices that put entry `kth` in its sorted place, after the smaller entries.

    Equal entries fall on the sides where a stable sort puts them, as in MLX.

    Args:
        a: The input.
        kth: The place that gets its sorted entry. A negative one counts from the end.
        axis: The axis to partition. None partitions the flattened array.

    Returns:
        A uint32 array of the shape of `a`, or 1-D if `axis` is None.

    >>> mi.argpartition(mx.array([30, 10, 20]), 1).tolist()
    [1, 2, 0]
    """
    op = "argpartition"
    a, axis = with_axis(op, a, axis, stream)
    return _partitioned(op, a, axis, _as_kth(op, kth, a, axis), stream)


def partition(a: ArrayLike, kth: int, axis: int | None = -1, *, stream: Stream = None) -> mx.array:
    """The values with entry `kth` in its sorted place, after the smaller ones.

    The order on either side is unspecified.

    Args:
        a: The input.
        kth: The place that gets its sorted entry. A negative one counts from the end.
        axis: The axis to partition. None partitions the flattened array.

    Returns:
        An array with the dtype and shape of `a`, or 1-D if `axis` is None.

    >>> mi.partition(mx.array([30, 10, 20]), 1).tolist()
    [10, 20, 30]
    """
    op = "partition"
    a, axis = with_axis(op, a, axis, stream)
    kth, length = _as_kth(op, kth, a, axis), a.shape[axis]
    from_end = min(abs(kth), length - abs(kth))
    if length < _SHORTEST_SELECTED_AXIS:
        return _sorted(op, a, axis, stream, gives_order=False, descending=False)
    if from_end > length * _LARGEST_SELECTED_SHARE:
        return _sorted(op, a, axis, stream, gives_order=False, descending=False, kth=kth)
    order = _partitioned(op, a, axis, kth, stream)
    return ext.gather(op, a, [order], elements_map(op, a, order, axis), DROP, stream=stream)


def _ranks(op: str, firsts: mx.array, stream: Stream) -> mx.array:
    """For sorted entries, the number of distinct smaller ones."""
    before = mx.array(-1).reshape((1,) * firsts.ndim, stream=stream)
    return ext.scan(op, firsts, Fold.SUM, axis=firsts.ndim - 1, initial=before, stream=stream)


def _unsorted(
    op: str, like: mx.array, order: mx.array, ranks: mx.array, axis: int | None, stream: Stream
) -> mx.array:
    index_map = elements_map(op, like, order, axis)
    return ext.scatter(
        op, like, [order], ranks, index_map, DROP, Fold.ASSIGN, unique=True, stream=stream
    )


def _slice_keys(op: str, a: mx.array, axis: int, stream: Stream) -> mx.array:
    """One number for each slice along `axis`, ordered as the slices are lexicographically."""
    count = a.shape[axis]
    if a.size == 0:
        return mx.zeros(count, stream=stream)
    with mx.stream(stream or mx.default_device()):
        keys = mx.moveaxis(ext.fix_shape(op, a, stream=None), axis, -1).reshape(-1, count)
        # Each round joins the ranks of neighbouring columns, which halves their number.
        while (columns := keys.shape[0]) > 1:
            order, firsts = ext.sort(op, keys, stream=None)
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

    As in MLX, every NaN is distinct.

    Args:
        a: The input.
        size: The number of values to give, by truncating or padding. Without it the count is
            evaluated at once, which `compile` and `vmap` cannot do.
        return_index: Whether to add where each value first occurs, as uint32.
        return_inverse: Whether to add the uint32 indices that rebuild `a`. They have its shape, or
            are 1-D with an `axis`.
        return_counts: Whether to add how often each value occurs, as int32.
        fill_value: The scalar that pads the values. By default it is the smallest of them.
        axis: The axis whose slices are compared. None compares single elements.

    Returns:
        The values: 1-D, or `a` with fewer slices along `axis`. If more is asked for, a tuple in the
        order above.

    >>> [part.tolist() for part in mi.unique(mx.array([7, 3, 7]), return_counts=True)]
    [[3, 7], [1, 2]]
    """
    op = "unique"
    a = as_array(op, a)
    axis = None if axis is None else axis_of(op, axis, a)
    keys = mx.flatten(a, stream=stream) if axis is None else _slice_keys(op, a, axis, stream)
    may_be_differentiated = a.dtype in INEXACT and ext.is_tracer(a)
    needs_order = axis is not None or return_index or return_inverse or may_be_differentiated
    if needs_order:
        order, firsts = ext.sort(op, keys, stream=stream)
    else:
        # Values sort several times faster without their positions.
        a = ext.sorted(op, keys, gives_order=False, descending=False, stream=stream)
        firsts = ext.run_starts(op, mx.stop_gradient(a, stream=stream), stream=stream)
    fill = None if size is None else fill_value
    size = result_size(op, firsts, size, stream)
    if keys.size == 0 and size > 0 and fill is None:
        raise ValueError(f"[{op}] an empty array needs a fill_value to give size={size}")

    starts = mx.squeeze(compacted(op, firsts, None, size, 0, stream), 0, stream=stream)
    index = take_slices(op, order, starts, 0, stream) if needs_order else starts
    results = [take_slices(op, a, index, axis, stream)]
    if fill is not None:
        results[0] = pad_after(op, results[0], firsts, fill, stream, axis or 0)
    if return_index:
        results.append(index)
    if return_inverse:
        like = spread(0, mx.uint32, a if axis is None else keys, stream)
        kept = mx.minimum(_ranks(op, firsts, stream), max(size - 1, 0), stream=stream)
        results.append(_unsorted(op, like, order, kept, None, stream))
    if return_counts:
        with mx.stream(stream or mx.default_device()):
            starts, ends = _run_edges(op, firsts, size)
            results.append(ends - starts)
    return tuple(results) if len(results) > 1 else results[0]


def _neighbours(op: str, a: mx.array) -> tuple[mx.array, mx.array]:
    """`a[:-1]` and `a[1:]`, of an array whose shape is fixed."""
    if not may_change_shape(a):
        return a[:-1], a[1:]
    # MLX's slices cannot be compiled without shapes.
    earlier = mx.array(list(range(len(a) - 1)), mx.int32)
    return take_slices(op, a, earlier, 0, None), take_slices(op, a, earlier + 1, 0, None)


def _run_edges(op: str, firsts: mx.array, size: int) -> tuple[mx.array, mx.array]:
    """Where each of `size` runs starts and ends. Those after the last are empty."""
    length: ArrayLike = len(firsts)
    if may_change_shape(firsts):
        length = count_true(op, spread(True, mx.bool_, firsts, None), None)
    # One start more is where the last run ends.
    return _neighbours(op, mx.squeeze(compacted(op, firsts, None, size + 1, length, None), 0))


def _run_starts(op: str, a: mx.array, axis: int) -> mx.array:
    """Flags each slice along `axis` that differs from the one before."""
    slices = mx.moveaxis(ext.fix_shape(op, a, stream=None), axis, 0)
    if a.ndim == 1:
        return ext.run_starts(op, slices, stream=None)
    differs = mx.any(mx.not_equal(*_neighbours(op, slices)), list(range(1, a.ndim)))
    return mx.concatenate([mx.ones(min(len(slices), 1), mx.bool_), differs])


def unique_consecutive(
    a: ArrayLike,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    size: int | None = None,
    fill_value: ArrayLike = 0,
    stream: Stream = None,
) -> mx.array | tuple[mx.array, ...]:
    """The first value of each run of equal values, or of equal slices along `axis`.

    Every NaN is a run of its own.

    Args:
        a: The input.
        return_inverse: Whether to add the run that each entry is in, as uint32, even if `size` cuts
            that run off. This has the shape of `a`, or is 1-D with an `axis`.
        return_counts: Whether to add the length of each run, as int32. Padding has 0.
        axis: The axis whose slices are compared. None compares the flattened array's elements.
        size: The number of runs to give, by truncating or padding. Without it the count is
            evaluated at once, which `compile` and `vmap` cannot do.
        fill_value: The scalar that pads the values.

    Returns:
        The values: 1-D, or `a` with fewer slices along `axis`. If more is asked for, a tuple in the
        order above.

    >>> [part.tolist() for part in mi.unique_consecutive([7, 7, 3, 7], return_counts=True)]
    [[7, 3, 7], [2, 1, 1]]
    """
    op = "unique_consecutive"
    a = as_array(op, a)
    items, along = with_axis(op, a, axis, stream)
    with mx.stream(stream or mx.default_device()):
        firsts = _run_starts(op, mx.stop_gradient(items), along)
        size = result_size(op, firsts, size, None)
        if items.ndim > 1 or return_counts:
            starts, ends = _run_edges(op, firsts, size)
        if items.ndim > 1:
            values = take_slices(op, items, starts, along, None)
            results = [pad_after(op, values, firsts, fill_value, None, along)]
        else:
            results = [compacted(op, firsts, items, size, fill_value, None)]
        if return_inverse:
            runs = _ranks(op, firsts, None).astype(mx.uint32)
            results.append(runs.reshape(a.shape) if axis is None else runs)
        if return_counts:
            results.append(ends - starts)
    return tuple(results) if len(results) > 1 else results[0]
