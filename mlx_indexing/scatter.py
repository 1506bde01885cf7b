"""Writing and combining at indices."""

import math
from collections.abc import Sequence

import mlx.core as mx

from mlx_indexing._arguments import (
    ASSIGN,
    RAISE,
    SUM,
    TRUNCATE,
    ArrayLike,
    Bounds,
    IndexMap,
    Mode,
    Reduce,
    Stream,
    as_size,
    bounds_of,
    concrete,
    fold_of,
    mean_of,
    spread,
    widened,
)
from mlx_indexing._conversion import as_array, as_indices, as_vector, cast, check_whole
from mlx_indexing._index_maps import coordinates_map, elements_map, slices_map
from mlx_indexing._native import ext

# What mx.sum gives, where it widens.
_SUM_DTYPES = {
    **dict.fromkeys((mx.bool_, mx.int8, mx.int16), mx.int32),
    **dict.fromkeys((mx.uint8, mx.uint16), mx.uint32),
}


def scatter(
    op: str,
    a: mx.array,
    indices: Sequence[mx.array],
    values: ArrayLike,
    index_map: IndexMap,
    bounds: Bounds,
    stream: Stream,
    reduce: Reduce | None = None,
    include_self: bool = True,
    broadcasts: bool = False,
    unique: bool = False,
) -> mx.array:
    """With `broadcasts`, the values may enlarge the indices, and either of them the array."""
    if isinstance(values, mx.array):
        updates = values
    else:
        updates = as_array(op, values, a.dtype)
        if reduce is not None:
            check_whole(op, "values", values, a.dtype)
    rank = index_map[0]
    if updates.ndim > rank and math.prod(updates.shape[: updates.ndim - rank]) == 1:
        updates = mx.squeeze(updates, list(range(updates.ndim - rank)), stream=stream)
    fold = ASSIGN if reduce is None else fold_of(op, reduce)
    growing, include_self = (1 << rank) - 1 if broadcasts else 0, bool(include_self)
    if reduce != "mean":
        return ext.scatter(
            op, a, indices, updates, index_map, bounds, fold, include_self, unique, growing, stream
        )

    options = index_map, bounds, SUM, include_self, unique, growing, stream
    updates = cast(op, updates, a.dtype, stream)
    total = ext.scatter(op, cast(op, a, widened(a.dtype), stream), indices, updates, *options)
    # All elements of a slice share one count.
    slots = a if broadcasts else ext.iota(op, a, index_map[1], stream)
    ones = spread(1, mx.int32, updates, stream) if broadcasts else mx.array(1)
    count = ext.scatter(op, spread(1, mx.int32, slots, stream), indices, ones, *options)
    return mean_of(total, count, a.dtype, stream)


def put_along_axis(
    a: ArrayLike,
    indices: ArrayLike,
    values: ArrayLike,
    axis: int | None = None,
    *,
    mode: Mode = "raise",
    wrap_negative: bool = True,
    stream: Stream = None,
) -> mx.array:
    """`a` with one element assigned for each index: the inverse of `take_along_axis`.

    Among duplicate indices the last wins.

    >>> mi.put_along_axis(mx.array([[1, 2], [3, 4]]), [[1], [0]], 0, axis=1).tolist()
    [[1, 0], [0, 4]]
    """
    op = "put_along_axis"
    a, indices = as_array(op, a), as_indices(op, indices, any_empty=True)
    index_map, bounds = elements_map(op, a, indices, axis), bounds_of(op, mode, wrap_negative)
    return scatter(op, a, [indices], values, index_map, bounds, stream, None, True, True)


def scatter_reduce(
    a: ArrayLike,
    indices: ArrayLike,
    values: ArrayLike,
    axis: int | None = 0,
    reduce: Reduce = "sum",
    include_self: bool = True,
    *,
    mode: Mode = "raise",
    wrap_negative: bool = True,
    stream: Stream = None,
) -> mx.array:
    """`put_along_axis` that combines by "sum", "prod", "min", "max" or "mean".

    With `include_self=False`, a slot that receives updates ignores its old value.

    >>> mi.scatter_reduce(mx.zeros(2), [0, 0], [3, 4], reduce="min", include_self=False).tolist()
    [3.0, 0.0]
    """
    op = "scatter_reduce"
    a, indices = as_array(op, a), as_indices(op, indices)
    index_map, bounds = elements_map(op, a, indices, axis), bounds_of(op, mode, wrap_negative)
    return scatter(
        op, a, [indices], values, index_map, bounds, stream, reduce, include_self, broadcasts=True
    )


def _into_slices(
    op: str,
    a: ArrayLike,
    indices: ArrayLike,
    values: ArrayLike,
    axis: int | None,
    mode: Mode,
    wrap_negative: bool,
    stream: Stream,
    reduce: Reduce | None,
    include_self: bool = True,
) -> mx.array:
    a, indices = as_array(op, a), as_indices(op, indices)
    index_map, bounds = slices_map(op, a, indices, axis), bounds_of(op, mode, wrap_negative)
    return scatter(op, a, [indices], values, index_map, bounds, stream, reduce, include_self)


def index_put(
    a: ArrayLike,
    indices: ArrayLike,
    values: ArrayLike,
    axis: int | None = 0,
    *,
    mode: Mode = "raise",
    wrap_negative: bool = True,
    stream: Stream = None,
) -> mx.array:
    """`a` with whole slices assigned: the inverse of `take`.

    >>> mi.index_put(mx.array([[1, 2], [3, 4]]), [1], [[7, 8]]).tolist()
    [[1, 2], [7, 8]]
    """
    return _into_slices("index_put", a, indices, values, axis, mode, wrap_negative, stream, None)


def index_add(
    a: ArrayLike,
    indices: ArrayLike,
    values: ArrayLike,
    axis: int | None = 0,
    *,
    mode: Mode = "raise",
    wrap_negative: bool = True,
    stream: Stream = None,
) -> mx.array:
    """`a` with whole slices added. Duplicate indices accumulate.

    >>> mi.index_add(mx.array([0, 0, 0]), [2, 0, 2], [1, 2, 3]).tolist()
    [2, 0, 4]
    """
    return _into_slices("index_add", a, indices, values, axis, mode, wrap_negative, stream, "sum")


def index_reduce(
    a: ArrayLike,
    indices: ArrayLike,
    values: ArrayLike,
    axis: int | None = 0,
    reduce: Reduce = "sum",
    include_self: bool = True,
    *,
    mode: Mode = "raise",
    wrap_negative: bool = True,
    stream: Stream = None,
) -> mx.array:
    """`index_put` that combines, with the `reduce` and `include_self` of `scatter_reduce`.

    >>> mi.index_reduce(mx.zeros(2), [1, 1], [2, 4], reduce="mean", include_self=False).tolist()
    [0.0, 3.0]
    """
    return _into_slices(
        "index_reduce", a, indices, values, axis, mode, wrap_negative, stream, reduce, include_self
    )


def scatter_nd(
    a: ArrayLike,
    indices: ArrayLike | tuple[ArrayLike, ...],
    values: ArrayLike,
    reduce: Reduce | None = None,
    include_self: bool = True,
    *,
    mode: Mode = "raise",
    wrap_negative: bool = True,
    stream: Stream = None,
) -> mx.array:
    """The inverse of `gather_nd`. `reduce=None` assigns.

    >>> mi.scatter_nd(mx.array([[1, 2], [3, 4]]), [[1, 0], [1, 0]], [5, 6], "sum").tolist()
    [[1, 2], [14, 4]]
    """
    op = "scatter_nd"
    a, bounds = as_array(op, a), bounds_of(op, mode, wrap_negative)
    arrays, index_map = coordinates_map(op, a, indices, 0)
    return scatter(op, a, arrays, values, index_map, bounds, stream, reduce, include_self)


def bincount(
    a: ArrayLike,
    weights: ArrayLike | None = None,
    minlength: int = 0,
    *,
    length: int | None = None,
    mode: Mode = "raise",
    wrap_negative: bool = False,
    stream: Stream = None,
) -> mx.array:
    """How often each value occurs in the 1-D `a` (int32), or the sum of its `weights`.

    Negative values are out of bounds. `length` fixes the number of bins, which keeps the op lazy;
    larger values are then left out. Integer weights are summed in at least 32 bits, as by `mx.sum`.

    >>> mi.bincount([0, 2, 2]).tolist()
    [1, 0, 2]
    """
    op = "bincount"
    a, (how, wraps) = as_vector(op, "values", a), bounds_of(op, mode, wrap_negative)
    minlength = as_size(op, "minlength", minlength)
    updates = mx.array(1) if weights is None else as_array(op, weights)
    if weights is not None and updates.shape != a.shape:
        raise ValueError(
            f"[{op}] weights of shape {updates.shape} do not match values of shape {a.shape}"
        )
    if length is None:
        largest = concrete(op, "length", mx.max(a, stream=stream)) if a.size else -1
        length = as_size(op, "the largest value plus one", max(largest + 1, minlength))
    dtype = _SUM_DTYPES.get(updates.dtype, updates.dtype)
    bins = mx.broadcast_to(mx.array(0, dtype), (as_size(op, "length", length),), stream=stream)
    bounds = TRUNCATE if how == RAISE else how, wraps
    return ext.scatter(
        op, bins, [a], updates, slices_map(op, bins, a, 0), bounds, SUM, True, False, 0, stream
    )
