"""Reductions over runs of consecutive entries. Segment `i` is `offsets[i]:offsets[i + 1]`.

Offsets that fall or leave the array are out of bounds. In any `mode` but "raise" they are clamped
into the array and kept from falling.
"""

from typing import Literal, overload

import mlx.core as mx

from mlx_indexing._arguments import DROP, axis_of, bounds_of, check_broadcasts, fold_of
from mlx_indexing._composition import along, mean_of, spread, widened, with_rank
from mlx_indexing._conversion import as_array, as_vector, cast, kind_of
from mlx_indexing._ext import Bounds, BoundsMode, Fold
from mlx_indexing._native import ext
from mlx_indexing._types import INEXACT, ArrayLike, GroupReduce, Mode, Reduce, Stream
from mlx_indexing.ops._folds import as_real_floats, as_seed, peak_output, value_first
from mlx_indexing.ops._index_maps import slices_map
from mlx_indexing.ops.gather import gather


def _offsets(
    op: str, offsets: ArrayLike, entries: mx.array, axis: int, mode: Mode, stream: Stream
) -> mx.array:
    offsets = as_vector(op, "offsets", offsets)
    if offsets.size == 0:
        raise ValueError(f"[{op}] needs one more offset than there are segments, but got none")
    if bounds_of(op, mode, wrap_negative=False).mode is BoundsMode.RAISE:
        return offsets
    wide = offsets.astype(widened(offsets.dtype), stream=stream)
    # The limit is computed from the entries, so that it follows their shape under compilation.
    ones = spread(1, wide.dtype, ext.iota(op, entries, dims=1 << axis, stream=stream), stream)
    inside = mx.clip(wide, 0, mx.sum(ones, stream=stream), stream=stream)
    return ext.scan(op, inside, Fold.MAX, axis=0, stream=stream)


def _reduce(
    op: str,
    data: mx.array,
    offsets: mx.array,
    reduce: str,
    axis: int,
    stream: Stream,
    *,
    rows: mx.array | None = None,
    bounds: Bounds = DROP,
    weights: mx.array | None = None,
    mask: mx.array | None = None,
    seed: mx.array | None = None,
) -> mx.array:
    fold, mean, dtype = fold_of(op, reduce), reduce == "mean", data.dtype
    if not mean or dtype in INEXACT:
        return ext.segment_reduce(
            op,
            data,
            offsets,
            fold,
            axis=axis,
            bounds=bounds,
            rows=rows,
            weights=weights,
            mask=mask,
            initial=seed,
            mean=mean,
            stream=stream,
        )

    def total(values: mx.array, factors: mx.array | None) -> mx.array:
        return ext.segment_reduce(
            op,
            values,
            offsets,
            Fold.SUM,
            axis=axis,
            bounds=bounds,
            rows=rows,
            weights=factors,
            mask=mask,
            stream=stream,
        )

    wide = widened(dtype)
    count = total(spread(1, mx.int32, data, stream), None)
    sums = total(
        cast(op, data, wide, stream), None if weights is None else cast(op, weights, wide, stream)
    )
    means = mean_of(sums, count, dtype, stream)
    return means if seed is None else ext.select(op, count, means, seed, stream=stream)


@overload
def segment_reduce(
    data: ArrayLike,
    offsets: ArrayLike,
    reduce: GroupReduce = ...,
    *,
    axis: int = ...,
    mask: ArrayLike | None = ...,
    initial: ArrayLike | None = ...,
    return_indices: Literal[False] = ...,
    mode: Mode = ...,
    stream: Stream = ...,
) -> mx.array: ...
@overload
def segment_reduce(
    data: ArrayLike,
    offsets: ArrayLike,
    reduce: GroupReduce = ...,
    *,
    axis: int = ...,
    mask: ArrayLike | None = ...,
    initial: ArrayLike | None = ...,
    return_indices: Literal[True],
    mode: Mode = ...,
    stream: Stream = ...,
) -> tuple[mx.array, mx.array]: ...
def segment_reduce(
    data: ArrayLike,
    offsets: ArrayLike,
    reduce: GroupReduce = "sum",
    *,
    axis: int = 0,
    mask: ArrayLike | None = None,
    initial: ArrayLike | None = None,
    return_indices: bool = False,
    mode: Mode = "raise",
    stream: Stream = None,
) -> mx.array | tuple[mx.array, mx.array]:
    """Folds each segment `data[offsets[i]:offsets[i + 1]]` into one entry.

    Args:
        data: The entries, along `axis`.
        offsets: `n + 1` integers that never fall, for `n` segments.
        reduce: "sum", "prod", "min", "max", "mean", which is floored for integers, or "logsumexp",
            which makes them float32.
        axis: The axis that the segments divide.
        mask: False where an entry is skipped. It is 1-D along `axis`, or broadcasts to `data`.
        initial: Seeds every fold but a mean's, and is what an empty segment gives. It broadcasts to
            the result. Without it, an empty segment gives the identity, or 0 for a mean.
        return_indices: For "min" and "max", whether to also give each winner's position along
            `axis`. It is the first among ties, and -1 if there is no entry or `initial` beats all.
        mode: "raise" refuses offsets that fall or leave the array. The other modes clamp them.

    Returns:
        An array of the shape of `data`, but with size `n` along `axis`. With `return_indices`,
        that and the winners' int32 positions.

    >>> mi.segment_reduce([1, 2, 3, 4], [0, 3, 3, 4]).tolist()
    [6, 0, 4]
    """
    op = "segment_reduce"
    data, output = as_array(op, data), peak_output(op, reduce, return_indices)
    axis = axis_of(op, axis, data)
    flags = None if mask is None else as_array(op, mask)
    if flags is not None:
        check_broadcasts(
            op, "mask", flags.shape, data.shape[axis : axis + 1] if flags.ndim == 1 else data.shape
        )
        flags = flags if flags.ndim == 1 else with_rank(flags, data.ndim, stream)
    offsets = _offsets(op, offsets, data, axis, mode, stream)
    data = as_real_floats(op, data, stream) if reduce == "logsumexp" else data
    seed = as_seed(op, initial, data, reduce, axis, offsets.size - 1, stream)
    if output is None:
        return _reduce(op, data, offsets, reduce, axis, stream, mask=flags, seed=seed)
    return value_first(
        ext.from_peaks(
            op,
            data,
            output,
            axis=axis,
            bounds=DROP,
            offsets=offsets,
            mask=flags,
            initial=seed,
            stream=stream,
        )
    )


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

    Args:
        table: An array of shape `[rows, ...]`.
        ids: 1-D integers. Negative ones are out of bounds.
        offsets: `n + 1` integers that never fall, and divide `ids` into `n` bags.
        reduce: "sum", "prod", "min", "max" or "mean", which is floored for integers.
        weights: A factor for each id or, for a table of `[rows, heads, dims]`, `[ids, heads]` of
            them. Float weights on an integer table give floats.
        mode, wrap_negative: What an id out of bounds does, as in `take`. Without a `fill_value`,
            "fill" and "drop" both skip it, so that it does not count in a mean.
        fill_value: With "fill" or "drop", such an id stands for a row of this value instead. The
            rows are then stored.

    Returns:
        An array of shape `[n, ...]`. An empty bag gives 0, or 1 for "prod".

    >>> mi.embedding_bag(mx.array([[1, 2], [3, 4]]), [0, 1, 1], [0, 2, 3]).tolist()
    [[4, 6], [3, 4]]
    """
    op = "embedding_bag"
    table, ids = as_array(op, table), as_vector(op, "ids", ids)
    axis, bounds = axis_of(op, 0, table), bounds_of(op, mode, wrap_negative)
    factors = None
    if weights is not None:
        factors = as_array(op, weights)
        if factors.shape != (ids.size, *table.shape[1 : factors.ndim]):
            raise ValueError(
                f"[{op}] weights of shape {factors.shape} do not match ids of shape {ids.shape} "
                f"and the leading axes of rows of shape {table.shape[1:]}"
            )
        if kind_of(factors.dtype) > kind_of(table.dtype):
            table = cast(op, table, mx.result_type(table, factors), stream)
        factors = cast(op, weights, table.dtype, stream)
        if 1 < factors.ndim < table.ndim:
            factors = mx.expand_dims(factors, list(range(factors.ndim, table.ndim)), stream=stream)
    offsets = _offsets(op, offsets, ids, 0, mode, stream)
    rows: mx.array | None = ids
    if bounds.mode is BoundsMode.FILL and fill_value is not None:
        table = gather(op, table, [ids], slices_map(op, table, ids, 0), bounds, fill_value, stream)
        rows = None
    bags = _reduce(
        op, table, offsets, reduce, axis, stream, rows=rows, bounds=bounds, weights=factors
    )
    if reduce not in ("min", "max"):
        return bags
    # The fold's identity is infinite, and would spoil every layer after this one.
    with mx.stream(stream or mx.default_device()):
        if (rows is not None and bounds.mode is BoundsMode.FILL) or ext.is_tracing_shapeless():
            ones = spread(1, mx.int32, ext.iota(op, table, dims=1, stream=None), None)
            sizes = _reduce(op, ones, offsets, "sum", axis, None, rows=rows, bounds=bounds)
        else:
            # No id is skipped, so the offsets say which bags are empty.
            sizes = along(mx.diff(mx.stop_gradient(offsets)), axis, bags.ndim, None)
    return ext.select(op, sizes, bags, mx.array(0, bags.dtype), stream=stream)


def segment_softmax(
    data: ArrayLike,
    offsets: ArrayLike,
    *,
    axis: int = 0,
    mode: Mode = "raise",
    stream: Stream = None,
) -> mx.array:
    """The softmax within each segment along `axis`. An entry that is -inf or in no segment gives 0.

    Args:
        data: Real entries, along `axis`.
        offsets: `n + 1` integers that never fall, for `n` segments.
        axis: The axis that the segments divide.
        mode: "raise" refuses offsets that fall or leave the array. The other modes clamp them.

    Returns:
        An array of the shape of `data`. Integers give float32.

    >>> [round(p, 3) for p in mi.segment_softmax([-60.0, -61.0, 5.0], [0, 2, 3]).tolist()]
    [0.731, 0.269, 1.0]
    """
    op = "segment_softmax"
    data = as_real_floats(op, as_array(op, data), stream)
    axis = axis_of(op, axis, data)
    offsets = _offsets(op, offsets, data, axis, mode, stream)
    return ext.segment_softmax(op, data, offsets, axis=axis, stream=stream)
