"""Reductions over the entries that share an id. The ids may come in any order."""

import functools
import math
from typing import Literal, overload

import mlx.core as mx

from mlx_indexing._arguments import as_size, axis_of, bounds_of, fold_of
from mlx_indexing._composition import mean_of, widened
from mlx_indexing._conversion import as_array, as_indices, as_vector
from mlx_indexing._ext import Bounds, BoundsMode, PeakOutput
from mlx_indexing._native import ext
from mlx_indexing._tracing import concrete
from mlx_indexing._types import INEXACT, ArrayLike, GroupReduce, Mode, Scalar, Stream
from mlx_indexing.ops._folds import as_real_floats, as_seed, folded_dtype, peak_output, value_first
from mlx_indexing.ops._index_maps import dims, slices_map


def _grouping(
    op: str, data: mx.array, ids: ArrayLike, num_groups: int | None, axis: int, stream: Stream
) -> tuple[mx.array, int]:
    """The ids, and the number of groups."""
    ids = as_vector(op, "ids", ids)
    if ids.size != data.shape[axis]:
        raise ValueError(
            f"[{op}] needs one id for each entry along axis {axis} of shape {data.shape}, "
            f"but got {ids.size}"
        )
    if num_groups is not None:
        return ids, as_size(op, "num_groups", num_groups)
    largest = concrete(op, "num_groups", mx.max(ids, stream=stream)) if ids.size else -1
    return ids, as_size(op, "the largest id plus one", max(largest + 1, 0))


@functools.cache
def _identity(reduce: str, dtype: mx.Dtype) -> Scalar:
    if reduce not in ("min", "max"):
        return int(reduce == "prod")
    if dtype in INEXACT:
        infinite = math.inf if reduce == "min" else -math.inf
        return complex(infinite, infinite) if dtype == mx.complex64 else infinite
    if dtype == mx.bool_:
        return reduce == "min"
    return mx.iinfo(dtype).max if reduce == "min" else mx.iinfo(dtype).min


def _fold(
    op: str,
    data: mx.array,
    ids: mx.array,
    groups: int,
    reduce: str,
    axis: int,
    bounds: Bounds,
    seed: mx.array | None,
    stream: Stream,
) -> mx.array:
    # The scatter broadcasts its base along the other axes, so those follow the shapes of the data.
    shape = [groups if d == axis else 1 for d in range(data.ndim)]

    def filled(value: Scalar, dtype: mx.Dtype) -> mx.array:
        return mx.broadcast_to(as_array(op, value, dtype), shape, stream=stream)

    def fold_into(dtype: mx.Dtype, values: mx.array, start: mx.array | None) -> mx.array:
        if start is None:
            base = filled(_identity(reduce, dtype), dtype)
        else:
            # The derivatives of MLX's own broadcast fail under shapeless compilation.
            base = ext.select(op, filled(True, mx.bool_), start, start, stream=stream)
        return ext.scatter(
            op,
            base,
            [ids],
            values,
            slices_map(op, data, ids, axis),
            bounds,
            fold_of(op, reduce),
            # Even an entry that equals the identity must not share its gradient with the base.
            include_self=start is not None or reduce not in ("min", "max"),
            from_identity=start is None,
            growing=dims(0, data.ndim) ^ (1 << axis),
            stream=stream,
        )

    if reduce != "mean":
        return fold_into(folded_dtype(data.dtype, reduce), data, seed)
    count = fold_into(mx.int32, mx.array(1), None)
    means = mean_of(fold_into(widened(data.dtype), data, None), count, data.dtype, stream)
    return means if seed is None else ext.select(op, count, means, seed, stream=stream)


@overload
def group_reduce(
    data: ArrayLike,
    ids: ArrayLike,
    num_groups: int | None = ...,
    reduce: GroupReduce = ...,
    *,
    axis: int = ...,
    initial: ArrayLike | None = ...,
    return_indices: Literal[False] = ...,
    mode: Mode = ...,
    wrap_negative: bool = ...,
    stream: Stream = ...,
) -> mx.array: ...
@overload
def group_reduce(
    data: ArrayLike,
    ids: ArrayLike,
    num_groups: int | None = ...,
    reduce: GroupReduce = ...,
    *,
    axis: int = ...,
    initial: ArrayLike | None = ...,
    return_indices: Literal[True],
    mode: Mode = ...,
    wrap_negative: bool = ...,
    stream: Stream = ...,
) -> tuple[mx.array, mx.array]: ...
def group_reduce(
    data: ArrayLike,
    ids: ArrayLike,
    num_groups: int | None = None,
    reduce: GroupReduce = "sum",
    *,
    axis: int = 0,
    initial: ArrayLike | None = None,
    return_indices: bool = False,
    mode: Mode = "raise",
    wrap_negative: bool = False,
    stream: Stream = None,
) -> mx.array | tuple[mx.array, mx.array]:
    """Folds the entries that share an id into one: `segment_reduce` by unsorted ids.

    Args:
        data: The entries, along `axis`.
        ids: 1-D integers that give each entry's group. Negative ones are out of bounds.
        num_groups: The number of groups. Without it the largest id is evaluated at once, which
            `compile` and `vmap` cannot do.
        reduce, initial, return_indices: As in `segment_reduce`.
        axis: The axis that the ids divide.
        mode, wrap_negative: What an id out of bounds does, as in `index_put`. With "drop", -1 marks
            an entry in no group.

    Returns:
        An array of the shape of `data`, but with size `num_groups` along `axis`. With
        `return_indices`, that and the winners' int32 positions.

    >>> mi.group_reduce([1, 2, 3, 4], [2, 0, 2, 0]).tolist()
    [6, 0, 4]
    >>> best, where = mi.group_reduce([5.0, 2, 5], [2, 0, 2], 3, "max", return_indices=True)
    >>> best.tolist(), where.tolist()
    ([2.0, -inf, 5.0], [1, -1, 0])
    """
    op = "group_reduce"
    data, output = as_array(op, data), peak_output(op, reduce, return_indices)
    axis, bounds = axis_of(op, axis, data), bounds_of(op, mode, wrap_negative)
    ids, groups = _grouping(op, data, ids, num_groups, axis, stream)
    data = as_real_floats(op, data, stream) if reduce == "logsumexp" else data
    seed = as_seed(op, initial, data, reduce, axis, groups, stream)
    if output is None:
        return _fold(op, data, ids, groups, reduce, axis, bounds, seed, stream)
    return value_first(
        ext.from_peaks(
            op,
            data,
            output,
            axis=axis,
            ids=ids,
            groups=groups,
            bounds=bounds,
            initial=seed,
            stream=stream,
        )
    )


def group_softmax(
    data: ArrayLike,
    ids: ArrayLike,
    num_groups: int | None = None,
    *,
    axis: int = 0,
    mode: Mode = "raise",
    wrap_negative: bool = False,
    stream: Stream = None,
) -> mx.array:
    """The softmax among the entries that share an id. An entry that is -inf or dropped gives 0.

    Args:
        data: Real entries, along `axis`.
        ids, num_groups, axis, mode, wrap_negative: As in `group_reduce`.

    Returns:
        An array of the shape of `data`, in the same order. Integers give float32.

    >>> [round(p, 3) for p in mi.group_softmax([-60.0, 5.0, -61.0], [1, 0, 1]).tolist()]
    [0.731, 1.0, 0.269]
    """
    op = "group_softmax"
    data = as_real_floats(op, as_array(op, data), stream)
    axis, bounds = axis_of(op, axis, data), bounds_of(op, mode, wrap_negative)
    ids, groups = _grouping(op, data, ids, num_groups, axis, stream)
    return ext.from_peaks(
        op,
        data,
        PeakOutput.SOFTMAX,
        axis=axis,
        ids=ids,
        groups=groups,
        bounds=bounds,
        stream=stream,
    )[0]


def group_by(
    ids: ArrayLike,
    num_groups: int,
    *,
    mode: Mode = "raise",
    wrap_negative: bool = True,
    stream: Stream = None,
) -> tuple[mx.array, mx.array]:
    """`(order, offsets)`, where `order[offsets[g]:offsets[g + 1]]` are the places of the id `g`.

    The places count through the flattened `ids`, and ascend within each group.

    Args:
        ids: Integers of any shape.
        num_groups: The number of groups.
        mode, wrap_negative: What an id out of bounds does, as in `take`. Those that "drop" skips
            come last, after `offsets[-1]`.

    Returns:
        Two int32 arrays: `order` with `ids.size` entries, and `offsets` with `num_groups + 1`.

    >>> [part.tolist() for part in mi.group_by([2, 0, 2], 3)]
    [[1, 0, 2], [0, 1, 1, 3]]
    """
    op = "group_by"
    ids, bounds = as_indices(op, ids, "ids"), bounds_of(op, mode, wrap_negative)
    groups = as_size(op, "num_groups", num_groups)
    if ids.ndim != 1 and bounds.mode is BoundsMode.RAISE:
        # Flattening makes computed ids lazy, so they are checked here, by a gather of no width.
        nothing = mx.zeros((groups, 0), stream=stream)
        ext.gather(op, nothing, [ids], slices_map(op, nothing, ids, 0), bounds, stream=stream)
    order, offsets = ext.sort_ids(op, mx.flatten(ids, stream=stream), groups, bounds, stream=stream)
    return order, offsets
