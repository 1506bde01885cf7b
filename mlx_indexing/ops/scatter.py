"""Writing and combining at indices."""

import math
from collections.abc import Sequence

import mlx.core as mx

from mlx_indexing._arguments import as_size, bounds_of, fold_of
from mlx_indexing._composition import mean_of, spread, widened
from mlx_indexing._conversion import as_array, as_indices, as_vector, cast, check_whole
from mlx_indexing._ext import Bounds, BoundsMode, Fold, IndexMap
from mlx_indexing._native import ext
from mlx_indexing._tracing import concrete
from mlx_indexing._types import ArrayLike, Mode, Reduce, Stream
from mlx_indexing.ops._index_maps import coordinates_map, elements_map, slices_map

_ASSIGN = Fold.ASSIGN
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
    *,
    reduce: Reduce | None = None,
    include_self: bool = True,
    broadcasts: bool = False,
    unique: bool = False,
    shares_ties: bool = True,
) -> mx.array:
    """The Scatter primitive, with values of any kind, and with means.

    With `broadcasts`, the values may enlarge the indices, and either of them the array. `unique`
    promises that no two updates meet. Without `shares_ties`, each tie for a minimum or maximum gets
    the whole gradient, as in MLX.
    """
    if isinstance(values, mx.array):
        updates = values
    else:
        updates = as_array(op, values, a.dtype)
        if reduce is not None:
            check_whole(op, "values", values, a.dtype)
    rank = index_map.rank
    if updates.ndim > rank and math.prod(updates.shape[: updates.ndim - rank]) == 1:
        updates = mx.squeeze(updates, list(range(updates.ndim - rank)), stream=stream)
    if reduce == "mean":
        return _scatter_mean(
            op, a, indices, updates, index_map, bounds, stream, include_self, broadcasts
        )
    fold = _ASSIGN if reduce is None else fold_of(op, reduce)
    return ext.scatter(
        op,
        a,
        indices,
        updates,
        index_map,
        bounds,
        fold,
        include_self=bool(include_self),
        unique=unique,
        growing=(1 << rank) - 1 if broadcasts else 0,
        shares_ties=shares_ties,
        stream=stream,
    )


def _scatter_mean(
    op: str,
    a: mx.array,
    indices: Sequence[mx.array],
    updates: mx.array,
    index_map: IndexMap,
    bounds: Bounds,
    stream: Stream,
    include_self: bool,
    broadcasts: bool,
) -> mx.array:
    def sum_into(base: mx.array, terms: mx.array) -> mx.array:
        return scatter(
            op,
            base,
            indices,
            terms,
            index_map,
            bounds,
            stream,
            reduce="sum",
            include_self=include_self,
            broadcasts=broadcasts,
        )

    updates = cast(op, updates, a.dtype, stream)
    total = sum_into(cast(op, a, widened(a.dtype), stream), updates)
    # All elements of a slice share one count.
    slots = a if broadcasts else ext.iota(op, a, dims=index_map.indexed_axes, stream=stream)
    ones = spread(1, mx.int32, updates, stream) if broadcasts else mx.array(1)
    return mean_of(total, sum_into(spread(1, mx.int32, slots, stream), ones), a.dtype, stream)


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

    Args:
        a: The array to update.
        indices: Integers with the rank of `a`, or 1-D if `axis` is None.
        values: They broadcast with `indices`.
        axis: The axis that the indices address. None addresses the flattened array.
        mode, wrap_negative: What an index out of bounds does, as in `index_put`.

    Returns:
        An array with the dtype and shape of `a`, broadcast with the indices and values on the other
        axes.

    >>> mi.put_along_axis(mx.array([[1, 2], [3, 4]]), [[1], [0]], 0, axis=1).tolist()
    [[1, 0], [0, 4]]
    """
    op = "put_along_axis"
    a, indices = as_array(op, a), as_indices(op, indices, any_empty=True)
    index_map, bounds = elements_map(op, a, indices, axis), bounds_of(op, mode, wrap_negative)
    return scatter(op, a, [indices], values, index_map, bounds, stream, broadcasts=True)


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
    """`put_along_axis` that combines the values which meet in a slot.

    Args:
        a: The array to update.
        indices: Integers with the rank of `a`, or 1-D if `axis` is None.
        values: They broadcast with `indices`.
        axis: The axis that the indices address. None addresses the flattened array.
        reduce: "sum", "prod", "min", "max" or "mean", which is floored for integers.
        include_self: Whether a slot that receives values also counts its old one.
        mode, wrap_negative: What an index out of bounds does, as in `index_put`.

    Returns:
        An array with the dtype and shape of `a`, broadcast with the indices and values on the other
        axes.

    >>> mi.scatter_reduce(mx.zeros(2), [0, 0], [3, 4], reduce="min", include_self=False).tolist()
    [3.0, 0.0]
    """
    op = "scatter_reduce"
    a, indices = as_array(op, a), as_indices(op, indices)
    index_map, bounds = elements_map(op, a, indices, axis), bounds_of(op, mode, wrap_negative)
    return scatter(
        op,
        a,
        [indices],
        values,
        index_map,
        bounds,
        stream,
        reduce=reduce,
        include_self=include_self,
        broadcasts=True,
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
    reduce: Reduce | None = None,
    include_self: bool = True,
) -> mx.array:
    a, indices = as_array(op, a), as_indices(op, indices)
    index_map, bounds = slices_map(op, a, indices, axis), bounds_of(op, mode, wrap_negative)
    return scatter(
        op,
        a,
        [indices],
        values,
        index_map,
        bounds,
        stream,
        reduce=reduce,
        include_self=include_self,
    )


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
    """`a` with whole slices assigned: the inverse of `take`. Among duplicates the last wins.

    Args:
        a: The array to update.
        indices: Integers of any shape.
        values: They broadcast to the shape of `take(a, indices, axis)`.
        axis: The axis that the indices address. None addresses the flattened array.
        mode: What an index out of bounds does. "raise" is an `IndexError`, "drop" and "fill" skip
            its values, "clip" takes the nearer end, and "wrap" takes it modulo the size.
        wrap_negative: Whether a negative index counts from the end.

    Returns:
        An array with the shape and dtype of `a`.

    >>> mi.index_put(mx.array([[1, 2], [3, 4]]), [1], [[7, 8]]).tolist()
    [[1, 2], [7, 8]]
    """
    return _into_slices("index_put", a, indices, values, axis, mode, wrap_negative, stream)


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

    Args:
        a: The array to update.
        indices: Integers of any shape.
        values: They broadcast to the shape of `take(a, indices, axis)`.
        axis: The axis that the indices address. None addresses the flattened array.
        mode, wrap_negative: What an index out of bounds does, as in `index_put`.

    Returns:
        An array with the shape and dtype of `a`.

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
    """`index_put` that combines the slices which meet.

    Args:
        a: The array to update.
        indices: Integers of any shape.
        values: They broadcast to the shape of `take(a, indices, axis)`.
        axis: The axis that the indices address. None addresses the flattened array.
        reduce: "sum", "prod", "min", "max" or "mean", which is floored for integers.
        include_self: Whether a slot that receives values also counts its old one.
        mode, wrap_negative: What an index out of bounds does, as in `index_put`.

    Returns:
        An array with the shape and dtype of `a`.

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
    """`a` with elements or slices assigned or combined: the inverse of `gather_nd`.

    Args:
        a: The array to update.
        indices: Coordinates, as in `gather_nd`.
        values: They broadcast to the shape of `gather_nd(a, indices)`.
        reduce: None to assign, or "sum", "prod", "min", "max" or "mean".
        include_self: Whether a slot that receives values also counts its old one.
        mode, wrap_negative: What an index out of bounds does, as in `index_put`.

    Returns:
        An array with the shape and dtype of `a`.

    >>> mi.scatter_nd(mx.array([[1, 2], [3, 4]]), [[1, 0], [1, 0]], [5, 6], "sum").tolist()
    [[1, 2], [14, 4]]
    """
    op = "scatter_nd"
    a, bounds = as_array(op, a), bounds_of(op, mode, wrap_negative)
    arrays, index_map = coordinates_map(op, a, indices, 0)
    return scatter(
        op, a, arrays, values, index_map, bounds, stream, reduce=reduce, include_self=include_self
    )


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
    """How often each value occurs in `a`, or the sum of its `weights`.

    Args:
        a: `n` integers. Negative ones are out of bounds.
        weights: `n` numbers to add up in place of ones.
        minlength: The least number of bins, if `length` is not given.
        length: The number of bins. Without it the largest value is evaluated at once, which
            `compile` and `vmap` cannot do.
        mode, wrap_negative: What a value outside the bins does, as in `index_put`. But "raise"
            refuses only negative ones, and leaves out those of `length` or more.

    Returns:
        A 1-D array: int32 counts, or sums in the dtype that `mx.sum(weights)` has.

    >>> mi.bincount([0, 2, 2]).tolist()
    [1, 0, 2]
    """
    op = "bincount"
    a, bounds = as_vector(op, "values", a), bounds_of(op, mode, wrap_negative)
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
    if bounds.mode is BoundsMode.RAISE:
        bounds = Bounds(BoundsMode.TRUNCATE, wrap_negative=bounds.wrap_negative)
    index_map = slices_map(op, bins, a, 0)
    return ext.scatter(op, bins, [a], updates, index_map, bounds, Fold.SUM, stream=stream)
