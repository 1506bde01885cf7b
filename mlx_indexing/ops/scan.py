"""Running folds along an axis."""

import mlx.core as mx

from mlx_indexing._arguments import axis_of, check_broadcasts
from mlx_indexing._composition import along, broadcast_with, with_rank
from mlx_indexing._conversion import as_array, as_pair, cast, check_whole
from mlx_indexing._ext import Fold
from mlx_indexing._native import ext
from mlx_indexing._types import INEXACT, ArrayLike, Stream

# Looking up a member of an enum takes as long as a call.
_SUM = Fold.SUM


def _scan(
    op: str,
    fold: Fold,
    a: ArrayLike,
    axis: int | None,
    reverse: bool,
    inclusive: bool,
    initial: ArrayLike | None,
    resets: ArrayLike | None,
    stream: Stream,
    dtype: mx.Dtype | None = None,
    coefficients: mx.array | None = None,
) -> mx.array:
    x = as_array(op, a) if dtype is None else cast(op, a, dtype, stream)
    flags = None if resets is None else as_array(op, resets)
    if axis is None:
        if flags is not None and flags.ndim > 1:
            check_broadcasts(op, "resets", flags.shape, x.shape)
            flags = mx.flatten(mx.broadcast_arrays(flags, x, stream=stream)[0], stream=stream)
        x, axis = mx.flatten(x, stream=stream), 0
    axis = axis_of(op, axis, x)
    if flags is not None:
        flags = (
            along(flags, axis, x.ndim, stream)
            if flags.ndim == 1
            else with_rank(flags, x.ndim, stream)
        )
        check_broadcasts(op, "resets", flags.shape, x.shape)
    seed = None
    if initial is not None:
        check_whole(op, "initial", initial, x.dtype)
        seed = cast(
            op, initial, mx.int32 if (x.dtype, fold) == (mx.bool_, Fold.SUM) else x.dtype, stream
        )
        if seed.ndim < x.ndim:
            seed = mx.expand_dims(with_rank(seed, x.ndim - 1, stream), axis, stream=stream)
        check_broadcasts(op, "initial", seed.shape, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    return ext.scan(
        op,
        x,
        fold,
        axis=axis,
        coefficients=coefficients,
        initial=seed,
        resets=flags,
        reverse=bool(reverse),
        inclusive=bool(inclusive),
        stream=stream,
    )


def cumsum(
    a: ArrayLike,
    axis: int | None = None,
    *,
    reverse: bool = False,
    inclusive: bool = True,
    initial: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    dtype: mx.Dtype | None = None,
    stream: Stream = None,
) -> mx.array:
    """The running sum along `axis`, or of the flattened array.

    Args:
        a: The input.
        axis: The axis to scan. None scans the flattened array.
        reverse: Whether to run from the last element to the first.
        inclusive: Whether each result includes its own element.
        initial: A value to start from: a scalar, or one for each line, in the shape of `a` without
            `axis`.
        resets: True where the scan starts afresh, without `initial`. It broadcasts to `a`, or is
            1-D along `axis`.
        dtype: The dtype to which `a` is cast first.

    Returns:
        An array of the shape of `a`, or 1-D if `axis` is None. It has the dtype of `a`, or `dtype`,
        but booleans sum to int32.

    >>> mi.cumsum([1, 2, 3, 4], initial=10, resets=[0, 0, 1, 0]).tolist()
    [11, 13, 3, 7]
    """
    return _scan("cumsum", _SUM, a, axis, reverse, inclusive, initial, resets, stream, dtype)


def cumprod(
    a: ArrayLike,
    axis: int | None = None,
    *,
    reverse: bool = False,
    inclusive: bool = True,
    initial: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    dtype: mx.Dtype | None = None,
    stream: Stream = None,
) -> mx.array:
    """The running product.

    Args:
        a: The input.
        axis: The axis to scan. None scans the flattened array.
        reverse: Whether to run from the last element to the first.
        inclusive: Whether each result includes its own element.
        initial: A value to start from: a scalar, or one for each line, in the shape of `a` without
            `axis`.
        resets: True where the scan starts afresh, without `initial`. It broadcasts to `a`, or is
            1-D along `axis`.
        dtype: The dtype to which `a` is cast first.

    Returns:
        An array of the shape of `a`, or 1-D if `axis` is None. It has the dtype of `a`, or `dtype`.

    >>> mi.cumprod([2, 3, 4], inclusive=False).tolist()
    [1, 2, 6]
    """
    return _scan("cumprod", Fold.PROD, a, axis, reverse, inclusive, initial, resets, stream, dtype)


def cummax(
    a: ArrayLike,
    axis: int | None = None,
    *,
    reverse: bool = False,
    inclusive: bool = True,
    initial: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    stream: Stream = None,
) -> mx.array:
    """The running maximum. A NaN stays to the end.

    Args:
        a: The input.
        axis: The axis to scan. None scans the flattened array.
        reverse: Whether to run from the last element to the first.
        inclusive: Whether each result includes its own element.
        initial: A value to start from: a scalar, or one for each line, in the shape of `a` without
            `axis`.
        resets: True where the scan starts afresh, without `initial`. It broadcasts to `a`, or is
            1-D along `axis`.

    Returns:
        An array with the shape and dtype of `a`, or 1-D if `axis` is None.

    >>> mi.cummax([1, 3, 2]).tolist()
    [1, 3, 3]
    """
    return _scan("cummax", Fold.MAX, a, axis, reverse, inclusive, initial, resets, stream)


def cummin(
    a: ArrayLike,
    axis: int | None = None,
    *,
    reverse: bool = False,
    inclusive: bool = True,
    initial: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    stream: Stream = None,
) -> mx.array:
    """The running minimum. A NaN stays to the end.

    Args:
        a: The input.
        axis: The axis to scan. None scans the flattened array.
        reverse: Whether to run from the last element to the first.
        inclusive: Whether each result includes its own element.
        initial: A value to start from: a scalar, or one for each line, in the shape of `a` without
            `axis`.
        resets: True where the scan starts afresh, without `initial`. It broadcasts to `a`, or is
            1-D along `axis`.

    Returns:
        An array with the shape and dtype of `a`, or 1-D if `axis` is None.

    >>> mi.cummin([1, 3, 2], reverse=True).tolist()
    [1, 2, 2]
    """
    return _scan("cummin", Fold.MIN, a, axis, reverse, inclusive, initial, resets, stream)


def logcumsumexp(
    a: ArrayLike,
    axis: int | None = None,
    *,
    reverse: bool = False,
    inclusive: bool = True,
    initial: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    stream: Stream = None,
) -> mx.array:
    """`log(cumsum(exp(a)))`, without overflow.

    Args:
        a: The input.
        axis: The axis to scan. None scans the flattened array.
        reverse: Whether to run from the last element to the first.
        inclusive: Whether each result includes its own element.
        initial: A value to start from: a scalar, or one for each line, in the shape of `a` without
            `axis`.
        resets: True where the scan starts afresh, without `initial`. It broadcasts to `a`, or is
            1-D along `axis`.

    Returns:
        An array of the shape of `a`, or 1-D if `axis` is None. Integers give float32.

    >>> [round(y, 2) for y in mi.logcumsumexp([1000.0, 1000.0]).tolist()]
    [1000.0, 1000.69]
    """
    op = "logcumsumexp"
    a = as_array(op, a)
    dtype = None if a.dtype in INEXACT else mx.float32
    return _scan(op, Fold.LOGADDEXP, a, axis, reverse, inclusive, initial, resets, stream, dtype)


def linear_scan(
    a: ArrayLike,
    b: ArrayLike,
    axis: int = -1,
    *,
    initial: ArrayLike | None = None,
    reverse: bool = False,
    resets: ArrayLike | None = None,
    stream: Stream = None,
) -> mx.array:
    """The recurrence `h[t] = a[t] * h[t-1] + b[t]`.

    Args:
        a: The coefficients.
        b: The terms. The two broadcast together, and may be complex.
        axis: The axis of `t`.
        initial: The state before the first step: a scalar, or one for each line. By default it is
            0.
        reverse: Whether to run from the last step to the first.
        resets: True where `h[t] = b[t]`. It broadcasts to the result, or is 1-D along `axis`.

    Returns:
        Every state `h`, in the broadcast shape. Integers give float32.

    >>> mi.linear_scan(0.5, [4.0, 0.0, 1.0]).tolist()
    [4.0, 2.0, 2.0]
    """
    op = "linear_scan"
    a, b = as_pair(op, a, b)
    dtype = mx.result_type(a, b)
    dtype = dtype if dtype in INEXACT else mx.float32
    terms = cast(op, b, dtype, stream)
    if a.ndim and a.shape != b.shape:
        terms = broadcast_with(op, terms, a, stream)
    gates = with_rank(cast(op, a, dtype, stream), terms.ndim, stream)
    axis = axis_of(op, axis, terms)
    return _scan(
        op,
        Fold.AFFINE,
        terms,
        axis,
        reverse,
        inclusive=True,
        initial=initial,
        resets=resets,
        stream=stream,
        coefficients=gates,
    )
