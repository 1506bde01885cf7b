"""Reductions over runs of consecutive entries. Segment `i` is `offsets[i]:offsets[i + 1]`.

Offsets that fall or leave the array are out of bounds. In any `mode` but "raise" they are clamped
into the array and kept from falling.
"""

import mlx.core as mx

from mlx_indexing._arguments import (
    DROP,
    FILL,
    INEXACT,
    MAX,
    RAISE,
    SUM,
    ArrayLike,
    Bounds,
    Mode,
    Reduce,
    Stream,
    along,
    as_size,
    axis_of,
    bounds_of,
    check_broadcasts,
    fold_of,
    mean_of,
    spread,
    widened,
    with_rank,
)
from mlx_indexing._conversion import as_array, as_indices, as_vector, cast, check_whole, kind_of
from mlx_indexing._index_maps import slices_map
from mlx_indexing._native import ext
from mlx_indexing.gather import gather


def _offsets(
    op: str, offsets: ArrayLike, entries: mx.array, axis: int, mode: Mode, stream: Stream
) -> mx.array:
    offsets = as_vector(op, "offsets", offsets)
    if offsets.size == 0:
        raise ValueError(f"[{op}] needs one more offset than there are segments, but got none")
    if bounds_of(op, mode, False)[0] == RAISE:
        return offsets
    wide = offsets.astype(widened(offsets.dtype), stream=stream)
    # The limit is computed from the entries, so that it follows their shape under compilation.
    ones = spread(1, wide.dtype, ext.iota(op, entries, 1 << axis, stream), stream)
    inside = mx.clip(wide, 0, mx.sum(ones, stream=stream), stream=stream)
    return ext.scan(op, inside, None, None, None, MAX, 0, False, True, stream)


def _reduce(
    op: str,
    data: mx.array,
    offsets: mx.array,
    reduce: Reduce,
    axis: int,
    stream: Stream,
    *,
    rows: mx.array | None = None,
    bounds: Bounds = DROP,
    weights: mx.array | None = None,
    mask: mx.array | None = None,
    initial: ArrayLike | None = None,
) -> mx.array:
    fold, mean = fold_of(op, reduce), reduce == "mean"
    dtype = mx.int32 if (data.dtype, reduce) == (mx.bool_, "sum") else data.dtype
    seed = None if initial is None else cast(op, initial, dtype, stream)
    if seed is not None:
        check_whole(op, "initial", initial, dtype)
        shape = (*data.shape[:axis], offsets.size - 1, *data.shape[axis + 1 :])
        check_broadcasts(op, "initial", seed.shape, shape)
    if not mean or dtype in INEXACT:
        return ext.segment_reduce(
            op, data, offsets, rows, weights, mask, seed, fold, axis, mean, bounds, stream
        )

    def total(values: mx.array, factors: mx.array | None) -> mx.array:
        return ext.segment_reduce(
            op, values, offsets, rows, factors, mask, None, SUM, axis, False, bounds, stream
        )

    wide = widened(dtype)
    count = total(spread(1, mx.int32, data, stream), None)
    sums = total(
        cast(op, data, wide, stream), None if weights is None else cast(op, weights, wide, stream)
    )
    means = mean_of(sums, count, dtype, stream)
    return means if seed is None else ext.select(op, count, means, seed, stream)


def segment_reduce(
    data: ArrayLike,
    offsets: ArrayLike,
    reduce: Reduce = "sum",
    *,
    axis: int = 0,
    mask: ArrayLike | None = None,
    initial: ArrayLike | None = None,
    mode: Mode = "raise",
    stream: Stream = None,
) -> mx.array:
    """Each segment's "sum", "prod", "min", "max" or "mean" (floored for integers) along `axis`.

    Entries whose `mask` is false are skipped; it is 1-D along the axis, or broadcasts to `data`.
    `initial` seeds every fold but a mean's, and is what an empty segment gives. Without it, an
    empty segment gives the identity, or 0 for a mean.

    >>> mi.segment_reduce([1, 2, 3, 4], [0, 3, 3, 4]).tolist()
    [6, 0, 4]
    """
    op = "segment_reduce"
    data = as_array(op, data)
    axis = axis_of(op, axis, data)
    flags = None if mask is None else as_array(op, mask)
    if flags is not None:
        check_broadcasts(
            op, "mask", flags.shape, data.shape[axis : axis + 1] if flags.ndim == 1 else data.shape
        )
        flags = flags if flags.ndim == 1 else with_rank(flags, data.ndim, stream)
    offsets = _offsets(op, offsets, data, axis, mode, stream)
    return _reduce(op, data, offsets, reduce, axis, stream, mask=flags, initial=initial)


def embedding_bag(
    table: ArrayLike,
    ids: ArrayLike,
    offsets: ArrayLike,
    reduce: Reduce = "sum",
    weights: ArrayLike | None = None,
    *,
    mode: Mode = "raise",
    wrap_negative: bool = False,
    fill_value: ArrayLike | None = None,
    stream: Stream = None,
) -> mx.array:
    """`segment_reduce` of the rows `weights[i] * table[ids[i]]`, without ever storing those rows.

    Negative ids are out of bounds. `mode="drop"` skips such an id, which then does not count in a
    mean. Given a `fill_value`, it stands for a row of that value instead, and the rows are stored.
    An empty bag gives 0, or 1 for "prod". Float weights on an integer table give floats.

    >>> mi.embedding_bag(mx.array([[1, 2], [3, 4]]), [0, 1, 1], [0, 2, 3]).tolist()
    [[4, 6], [3, 4]]
    """
    op = "embedding_bag"
    table, ids = as_array(op, table), as_vector(op, "ids", ids)
    axis, bounds = axis_of(op, 0, table), bounds_of(op, mode, wrap_negative)
    factors = None
    if weights is not None:
        factors = as_array(op, weights)
        if factors.shape != ids.shape:
            raise ValueError(
                f"[{op}] weights of shape {factors.shape} do not match ids of shape {ids.shape}"
            )
        if kind_of(factors.dtype) > kind_of(table.dtype):
            table = cast(op, table, mx.result_type(table, factors), stream)
        factors = cast(op, weights, table.dtype, stream)
    offsets = _offsets(op, offsets, ids, 0, mode, stream)
    rows: mx.array | None = ids
    if bounds[0] == FILL and fill_value is not None:
        table = gather(op, table, [ids], slices_map(op, table, ids, 0), bounds, fill_value, stream)
        rows = None
    bags = _reduce(
        op, table, offsets, reduce, axis, stream, rows=rows, bounds=bounds, weights=factors
    )
    if reduce not in ("min", "max"):
        return bags
    # The fold's identity is infinite, and would spoil every layer after this one.
    with mx.stream(stream or mx.default_device()):
        if (rows is not None and bounds[0] == FILL) or ext.is_tracing_shapeless():
            ones = spread(1, mx.int32, ext.iota(op, table, 1, None), None)
            sizes = _reduce(op, ones, offsets, "sum", axis, None, rows=rows, bounds=bounds)
        else:
            # No id is skipped, so the offsets say which bags are empty.
            sizes = along(mx.diff(mx.stop_gradient(offsets)), axis, bags.ndim, None)
    return ext.select(op, sizes, bags, mx.array(0, bags.dtype), stream)


def segment_softmax(
    data: ArrayLike,
    offsets: ArrayLike,
    *,
    axis: int = 0,
    mode: Mode = "raise",
    stream: Stream = None,
) -> mx.array:
    """The softmax within each segment along `axis`. An entry that is -inf or in no segment gives 0.

    >>> [round(p, 3) for p in mi.segment_softmax([-60.0, -61.0, 5.0], [0, 2, 3]).tolist()]
    [0.731, 0.269, 1.0]
    """
    op = "segment_softmax"
    data = as_array(op, data)
    if data.dtype == mx.complex64:
        raise TypeError(f"[{op}] needs real numbers, but got dtype {data.dtype}")
    axis = axis_of(op, axis, data)
    offsets = _offsets(op, offsets, data, axis, mode, stream)
    data = data if data.dtype in INEXACT else cast(op, data, mx.float32, stream)
    return ext.segment_softmax(op, data, offsets, axis, stream)


def group_by(
    ids: ArrayLike,
    num_groups: int,
    *,
    mode: Mode = "raise",
    wrap_negative: bool = True,
    stream: Stream = None,
) -> tuple[mx.array, mx.array]:
    """`(order, offsets)`, where `order[offsets[g]:offsets[g + 1]]` are the places of the id `g`.

    The places count through the flattened `ids`, and ascend within each group. Ids that
    `mode="drop"` skips come last, after `offsets[-1]`.

    >>> [part.tolist() for part in mi.group_by([2, 0, 2], 3)]
    [[1, 0, 2], [0, 1, 1, 3]]
    """
    op = "group_by"
    ids, bounds = as_indices(op, ids, "ids"), bounds_of(op, mode, wrap_negative)
    groups = as_size(op, "num_groups", num_groups)
    if ids.ndim != 1 and bounds[0] == RAISE:
        # Flattening makes computed ids lazy, so they are checked here, by a gather of no width.
        nothing = mx.zeros((groups, 0), stream=stream)
        ext.gather(op, nothing, [ids], slices_map(op, nothing, ids, 0), bounds, None, stream)
    order, offsets = ext.sort(op, mx.flatten(ids, stream=stream), groups, bounds, stream)
    return order, offsets
