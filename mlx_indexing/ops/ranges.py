"""Counting up and repeating."""

import functools
import math
import numbers
import struct
from typing import Any, cast

import mlx.core as mx
import numpy as np

from mlx_indexing._arguments import DROP, as_size, axis_of
from mlx_indexing._conversion import as_array, as_indices
from mlx_indexing._ext import Fold
from mlx_indexing._native import ext
from mlx_indexing._tracing import concrete, may_change_shape
from mlx_indexing._types import INEXACT, MAX_SIZE, ArrayLike, Stream
from mlx_indexing.ops._index_maps import slices_map
from mlx_indexing.ops.gather import gather, take_slices

_stock_repeat = mx.repeat

_WORD = 2**64
# The sources of short repetitions, as of a model's heads, are kept: one gather then does it all.
_MOST_KEPT_SOURCES, _KEPT_REPETITIONS = 256, 16
_NUMPY_FLOATS: dict[mx.Dtype, Any] = {
    mx.float16: np.float16,
    mx.float32: np.float32,
    mx.complex64: np.float32,
}


def _number(value: Any) -> int | float:
    if type(value) is int or type(value) is float:
        return value
    if isinstance(value, mx.array) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(f"[arange] start, stop and step must be real numbers, but got {value!r}")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _rounded(value: float, dtype: mx.Dtype) -> float:
    if dtype == mx.float64:
        return float(value)
    if dtype == mx.bfloat16:
        return float(mx.array(float(value), dtype))
    return float(_NUMPY_FLOATS[dtype](value))


def _length(start: float, stop: float, step: float) -> int:
    if step and type(start) is type(stop) is type(step) is int:
        length: float = -((start - stop) // step)
    elif step == 0 or not (math.isfinite(start) and math.isfinite(stop)) or math.isnan(step):
        raise ValueError(f"[arange] cannot count from {start} to {stop} in steps of {step}")
    elif math.isinf(step):
        return int(start < stop if step > 0 else start > stop)
    else:
        length = (stop - start) / step
    if length > MAX_SIZE:
        raise ValueError(f"[arange] {length} elements are more than MLX's limit of {MAX_SIZE}")
    return math.ceil(length) if length > 0 else 0


def arange(
    start: float | None = None,
    stop: float | None = None,
    step: float | mx.Dtype | None = None,
    dtype: mx.Dtype | None = None,
    *,
    stream: Stream = None,
) -> mx.array:
    """The numbers from `start` up to `stop`, in steps of `step`. One argument alone is `stop`.

    Element `i` is `start + i * (dtype(start + step) - dtype(start))`, so errors do not add up.
    As in MLX, that rounds the step at the size of `start`, where it may become 0.

    Args:
        start: The first number, by default 0.
        stop: The end, which is left out.
        step: The distance between numbers, by default 1.
        dtype: By default float32 if an argument is a float, and otherwise int32, or int64 where
            needed.

    Returns:
        A 1-D array of `ceil((stop - start) / step)` numbers.

    >>> mi.arange(1, 2, 0.25).tolist()
    [1.0, 1.25, 1.5, 1.75]
    """
    if type(start) is int and stop is step is dtype is None and 0 <= start <= MAX_SIZE:
        # The commonest call has nothing to work out.
        return ext.arange("arange", 0, 1, start, mx.int32, stream=stream)
    if isinstance(step, mx.Dtype):
        # MLX's other signature: arange(stop, step, dtype).
        stop, step, dtype = None, stop, step
    if start is None or stop is None:
        start, stop = 0, stop if start is None else start
    first, last, stride = _number(start), _number(stop), 1 if step is None else _number(step)
    length = _length(first, last, stride)
    if dtype is None:
        if float in (type(first), type(last), type(stride)):
            dtype = mx.float32
        else:
            fits = min(first, last, stride) >= ~MAX_SIZE and max(first, last, stride) <= MAX_SIZE
            dtype = mx.int32 if fits else mx.int64
    if dtype == mx.bool_:
        raise ValueError("[arange] cannot count in dtype bool")
    second = first + stride if length > 1 else first
    if dtype in INEXACT:
        origin = _rounded(first, dtype)
        words = struct.unpack("2Q", struct.pack("2d", origin, _rounded(second, dtype) - origin))
    else:
        words = int(first) % _WORD, (int(second) - int(first)) % _WORD
    return ext.arange("arange", words[0], words[1], length, dtype, stream=stream)


def _stretched(a: mx.array, axis: int, times: int, stream: Stream) -> mx.array:
    """A repetition that needs no copy, because `times` or the axis is 1."""
    shape = (*a.shape[:axis], times * a.shape[axis], *a.shape[axis + 1 :])

    def stretch(x: mx.array) -> mx.array:
        if times > 1 and ext.is_tracer(x):
            # mx.compile would fuse a bare broadcast into a slow strided loop.
            return _stock_repeat(x, times, axis, stream=stream)
        return mx.broadcast_to(x, shape, stream=stream)

    def vjp_in_float32(_: mx.array, cotangent: mx.array, __: mx.array) -> mx.array:
        wide = cotangent.astype(mx.float32, stream=stream)
        return mx.sum(wide, axis, keepdims=True, stream=stream).astype(a.dtype, stream=stream)

    if times == 1 or a.dtype not in (mx.float16, mx.bfloat16) or not ext.is_tracer(a):
        return stretch(a)
    # On a GPU, the derivative of MLX's broadcast would sum in half precision.
    function = mx.custom_function(stretch)
    function.vjp(vjp_in_float32)
    return cast(mx.array, function(a))


@functools.lru_cache(_KEPT_REPETITIONS)
def _sources(length: int, times: int) -> mx.array:
    return mx.array([i // times for i in range(length * times)], mx.int32)


def repeat(
    a: ArrayLike,
    repeats: ArrayLike,
    axis: int | None = None,
    *,
    size: int | None = None,
    fill_value: ArrayLike = 0,
    stream: Stream = None,
) -> mx.array:
    """Each slice along `axis`, or each element, `repeats` times.

    One count along an axis of size 1 gives a view.

    Args:
        a: The input.
        repeats: One count, or one for each entry along `axis`.
        axis: The axis to repeat along. None repeats the elements of the flattened array.
        size: The result's length, by truncating or padding. Without it an array of counts is
            evaluated at once, which `compile` and `vmap` cannot do.
        fill_value: What pads the result.

    Returns:
        An array of the shape of `a` but longer along `axis`, or 1-D if `axis` is None.

    >>> mi.repeat(mx.array([1, 2, 3]), [2, 0, 1]).tolist()
    [1, 1, 3]
    """
    op = "repeat"
    a = as_array(op, a)
    a, axis = (mx.flatten(a, stream=stream), 0) if axis is None else (a, axis_of(op, axis, a))
    if isinstance(repeats, (int, np.integer)) and size is None:
        times = as_size(op, "repeats", repeats)
        length = a.shape[axis]
        total = as_size(op, "the result's size", times * length)
        if not may_change_shape(a):
            if times == 1 or length == 1:
                return _stretched(a, axis, times, stream)
            if total <= _MOST_KEPT_SOURCES:
                return take_slices(op, a, _sources(length, times), axis, stream)
        zeros = mx.broadcast_to(mx.array(0), (times,), stream=stream)
        copies = take_slices(
            op, mx.expand_dims(a, axis + 1, stream=stream), zeros, axis + 1, stream
        )
        return mx.flatten(copies, axis, axis + 1, stream=stream)

    counts = as_indices(op, repeats, "repeats")
    if counts.shape not in ((), (1,), (a.shape[axis],)):
        raise ValueError(
            f"[{op}] repeats of shape {counts.shape} do not fit axis {axis} of shape {a.shape}"
        )
    with mx.stream(stream or mx.default_device()):
        if counts.size and (size is None or ext.is_ready(counts)):
            least = concrete(op, "size", mx.min(counts)) if size is None else np.array(counts).min()
            if least < 0:
                raise ValueError(f"[{op}] repeats cannot be negative, but hold {least}")
        if counts.itemsize == 8:
            # No result is longer, and the sum cannot overflow.
            counts = mx.minimum(counts, MAX_SIZE + 1)
        entries = mx.flatten(ext.iota(op, a, dims=1 << axis, stream=None))
        counts = mx.broadcast_arrays(mx.stop_gradient(counts).astype(mx.int64), entries)[0]
        padded = mx.concatenate([mx.array([0], mx.int64), counts])
        offsets = ext.scan(op, padded, Fold.SUM, axis=0, stream=None)
        if size is None:
            size = as_size(op, "the result's size", concrete(op, "size", offsets[-1]))
        ids = ext.segment_ids(op, offsets, entries=as_size(op, "size", size), stream=None)
        return gather(op, a, [ids], slices_map(op, a, ids, axis), DROP, fill_value, None)
