"""Small steps, made of MLX's own ops, that several of our ops share."""

import mlx.core as mx

from mlx_indexing._types import INEXACT, Scalar, Stream


def broadcast_with(op: str, a: mx.array, other: mx.array, stream: Stream) -> mx.array:
    """`a` in the shape that it and `other` broadcast to."""
    try:
        return mx.broadcast_arrays(a, other, stream=stream)[0]
    except ValueError:
        raise ValueError(
            f"[{op}] the shapes {other.shape}, {a.shape} do not broadcast together"
        ) from None


def with_rank(a: mx.array, rank: int, stream: Stream) -> mx.array:
    """`a` with leading axes of size 1 added."""
    return a if a.ndim >= rank else mx.expand_dims(a, list(range(rank - a.ndim)), stream=stream)


def along(vector: mx.array, axis: int, rank: int, stream: Stream) -> mx.array:
    """A 1-D array with axes of size 1 around it, so that it lies along `axis`."""
    others = [d for d in range(rank) if d != axis]
    return mx.expand_dims(vector, others, stream=stream) if others else vector


def spread(value: Scalar, dtype: mx.Dtype, like: mx.array, stream: Stream) -> mx.array:
    """A constant of the shape of `like` that takes no memory."""
    return mx.broadcast_arrays(mx.array(value, dtype), like, stream=stream)[0]


def widened(dtype: mx.Dtype) -> mx.Dtype:
    """The dtype in which a mean's sum neither overflows nor stalls."""
    if dtype in INEXACT:
        return mx.float32 if dtype.size == 2 else dtype
    return dtype if dtype == mx.uint64 else mx.int64


def mean_of(total: mx.array, count: mx.array, dtype: mx.Dtype, stream: Stream) -> mx.array:
    """`total / count` as `dtype`, floored for integers, where a count of 0 stands for 1."""
    count = mx.maximum(count, 1, stream=stream).astype(total.dtype, stream=stream)
    if dtype in INEXACT:
        return mx.divide(total, count, stream=stream).astype(dtype, stream=stream)
    exact = mx.subtract(total, mx.remainder(total, count, stream=stream), stream=stream)
    return mx.floor_divide(exact, count, stream=stream).astype(dtype, stream=stream)
