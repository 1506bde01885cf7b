"""Dtypes, and moving arrays between NumPy and MLX in a chosen memory layout."""

import ml_dtypes
import mlx.core as mx
import numpy as np


def _dtypes(*names):
    return tuple(np.dtype(name) for name in names)


BOOL, INT32, FLOAT16, FLOAT32, FLOAT64, COMPLEX64, BFLOAT16 = _dtypes(
    "bool", "int32", "float16", "float32", "float64", "complex64", ml_dtypes.bfloat16
)
INTEGERS = _dtypes("int32", "int64", "uint32", "uint64", "int8", "uint8", "int16", "uint16")
HALVES = (BFLOAT16, FLOAT16)
FLOATS = (FLOAT32, *HALVES, FLOAT64)
INEXACT = (*FLOATS, COMPLEX64)
NUMBERS = (*INEXACT, *INTEGERS)
ALL_DTYPES = (*NUMBERS, BOOL)


def is_inexact(dtype):
    return dtype.kind not in "biu"


def mx_dtype(dtype):
    return mx.bool_ if dtype == BOOL else getattr(mx, dtype.name)


def widen(x):
    """`x` in the widest dtype of its kind, which is what the references compute in."""
    wide = {"b": bool, "i": np.int64, "u": np.uint64, "c": np.complex128}
    return x.astype(wide.get(x.dtype.kind, np.float64))


def to_mx(x):
    """A computed MLX array with the same bits. A NumPy broadcast stays a broadcast."""
    x = np.asarray(x)
    if x.size > 1 and 0 in x.strides:
        stored = x[tuple(slice(None) if stride else slice(1) for stride in x.strides)]
        return computed(mx.broadcast_to(to_mx(stored.copy()), x.shape))
    if x.dtype == BFLOAT16:
        return computed(mx.array(x.view(np.uint16)).view(mx.bfloat16))
    return mx.array(x, dtype=mx_dtype(x.dtype))


def to_np(x):
    if x.dtype == mx.bfloat16:
        return np.array(x.view(mx.uint16)).view(BFLOAT16)
    return np.array(x)


def computed(x):
    mx.eval(x)
    return x


def lazy(x):
    """An MLX array whose values an op cannot look at during the call."""
    return mx.contiguous(to_mx(x))


def _poison(shape, dtype):
    """Filler for the gaps of a view: reading it spoils the result or raises."""
    value = np.nan if is_inexact(dtype) else True if dtype == BOOL else np.iinfo(dtype).max
    return np.full(shape, value, dtype)


def _view_into(x, storage_shape, window):
    storage = _poison(storage_shape, x.dtype)
    storage[window] = x
    return to_mx(storage)[window] if x.ndim else to_mx(x)


def transposed(x):
    return to_mx(x.T.copy()).T


def offset(x, by=1):
    return _view_into(x.ravel(), x.size + by + 3, slice(by, by + x.size)).reshape(x.shape)


def padded(x):
    return _view_into(x, [n + 2 for n in x.shape], tuple(slice(1, n + 1) for n in x.shape))


def stepped(x):
    return _view_into(x, [2 * n + 1 for n in x.shape], (slice(1, None, 2),) * x.ndim)


def reversed_(x):
    return _view_into(x, x.shape, (slice(None, None, -1),) * x.ndim)


LAYOUTS = (to_mx, transposed, offset, padded, stepped, reversed_)


def repeated_along(x, axis):
    """`x`'s first slice along `axis`, broadcast back to its shape with a stride of zero."""
    if x.size == 0 or x.ndim == 0:
        return x
    return np.broadcast_to(x.take([0], axis % x.ndim), x.shape)
