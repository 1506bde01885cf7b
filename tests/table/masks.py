"""Records of the ops that mask, compact or generate."""

import math

import numpy as np

from tests.support.arrays import BOOL, FLOAT32, NUMBERS, is_inexact, widen
from tests.table.record import Call, Op, bools, each, floats, ints, needs
from tests.table.rules import OutOfBounds


def fit(x, size, fill_value):
    """`x` truncated or padded to `size` rows."""
    if size is None:
        return x
    out = np.empty((size, *x.shape[1:]), x.dtype)
    out[len(x) :] = fill_value
    out[: len(x)] = x[:size]
    return out


def size_options(g, most, fill_value):
    """No `size`, or one that truncates or pads a result of up to `most` rows."""
    if g.one_in(3):
        return {}
    size = g.choose(most, most // 2, most + 3, most // 5)
    return {"size": size, **g.sometimes(fill_value=fill_value)}


def where(condition, x, y):
    dtype = (x if isinstance(x, np.ndarray) else y).dtype
    return np.where(widen(condition) != 0, np.asarray(x, dtype), np.asarray(y, dtype))


def build_where(g, shape, axis, scalar):
    make_condition = g.truths if g.one_in(3) and g.values != "distinct" else g.mask
    shapes = [g.broadcastable(shape) for _ in range(3)]
    x = g.scalar() if scalar == "x" else g.payload(shapes[1])
    y = g.scalar() if scalar == "y" else g.payload(shapes[2])
    return Call(make_condition(shapes[0]), x, y)


def masked_fill(a, mask, value):
    return where(mask, value, a)


def build_masked_fill(g, shape, axis):
    value = g.payload(()) if g.one_in(2) else g.scalar()
    return Call(g.payload(g.broadcastable(shape)), g.mask(g.broadcastable(shape)), value)


def masked_count(mask, axis=None):
    return np.asarray(np.count_nonzero(mask, axis), np.int32)


def build_masked_count(g, shape, axis):
    return Call(g.mask(shape), **({} if axis is None else g.sometimes(axis=g.spell(axis, shape))))


def masked_select(a, mask, *, size=None, fill_value=0):
    a, mask = np.broadcast_arrays(a, mask)
    return fit(a[mask], size, fill_value)


def build_masked_select(g, shape, axis):
    a, mask = g.payload(g.broadcastable(shape)), g.mask(g.broadcastable(shape))
    return Call(a, mask, **size_options(g, math.prod(shape), g.scalar()))


def masked_scatter(a, mask, source):
    a, mask = np.broadcast_arrays(a, mask)
    if mask.sum() > source.size:
        raise OutOfBounds
    out = a.copy()
    out[mask] = source.ravel()[: mask.sum()]
    return out


def build_masked_scatter(g, shape, axis):
    size = math.prod(shape)
    source_shape = (size // 2,) if g.mode else g.choose(shape, (size + 2,))
    a, mask = g.payload(g.broadcastable(shape)), g.mask(g.broadcastable(shape))
    return Call(a, mask, g.payload(source_shape))


def argwhere(a, *, size=None, fill_value=0):
    return fit(np.argwhere(widen(a) != 0).astype(np.int32), size, fill_value)


def nonzero(a, *, size=None, fill_value=0):
    return tuple(argwhere(a, size=size, fill_value=fill_value).T)


def build_nonzero(g, shape, axis):
    return Call(g.truths(shape), **size_options(g, math.prod(shape), -1))


def repeat(a, repeats, axis=None, *, size=None):
    if axis is None:
        a, axis = a.ravel(), 0
    out = np.repeat(a, np.asarray(repeats, np.int64), axis)
    return np.moveaxis(fit(np.moveaxis(out, axis, 0), size, 0), 0, axis)


def build_repeat(g, shape, axis, counted):
    if axis is None or not counted:
        options = {} if axis is None else g.sometimes(axis=g.spell(axis, shape))
        return Call(g.payload(shape), g.choose(2, 3, 1, 0), **options)
    counts = g.rng.permutation(np.arange(1, shape[axis] + 1) % 4)
    total = int(counts.sum())
    padded = total + 3 * (total > 0 and g.values != "distinct")
    options = {} if g.one_in(3) else {"size": g.choose(total, total // 2, padded)}
    counts = counts.astype(g.index_dtype)
    return Call(g.payload(shape), counts, axis=g.spell(axis, shape), **options)


def arange(start, stop=None, step=None, dtype=None):
    start, stop = (0, start) if stop is None else (start, stop)
    step = 1 if step is None else step
    first, second = widen(np.array([start, start + step]).astype(dtype)).reshape(2, 1)
    steps = np.arange(max(math.ceil((stop - start) / step), 0)).astype(first.dtype)
    return (first + steps * (second - first)).astype(dtype)


def build_arange(g, shape, axis):
    count = math.prod(shape)
    if g.one_in(4):
        return Call(count, dtype=g.dtype)
    start, step = g.choose(5, 20), g.choose(1, 3, -2)
    if is_inexact(g.dtype):
        start, step = start - 7.5, step / 4
    return Call(start, start + count * step, step, dtype=g.dtype)


_MASKING = {"min_rank": 0, "moves_bits": True, "streams": True}
_POSITIONS = {"differentiable": False, "streams": True, "missing_size": needs("size")}
_NEGATIVE_SIZE = ((ValueError, Call(bools(3), size=-1)),)

OPS = (
    Op(
        where,
        build_where,
        variants=each("scalar", None, "x", "y"),
        errors=(
            (ValueError, Call(bools(2), floats(3), floats(3))),
            (ValueError, Call(bools(3), floats(3), floats(2))),
            ((ValueError, TypeError), Call(bools(3), floats(3))),
        ),
        shapeless=True,
        in_mlx=True,
        **_MASKING,
    ),
    Op(
        masked_fill,
        build_masked_fill,
        errors=(
            (ValueError, Call(floats(3), bools(2), 0.0)),
            (ValueError, Call(floats(3), bools(3), floats(2, 3))),
        ),
        shapeless=True,
        **_MASKING,
    ),
    Op(
        masked_count,
        build_masked_count,
        errors=((ValueError, Call(bools(3), axis=1)),),
        dtypes=(BOOL,),
        differentiable=False,
        **_MASKING,
    ),
    Op(
        masked_select,
        build_masked_select,
        errors=(
            (ValueError, Call(floats(3), bools(2))),
            (ValueError, Call(floats(3), bools(3), size=-1)),
        ),
        missing_size=needs("size"),
        **_MASKING,
    ),
    Op(
        masked_scatter,
        build_masked_scatter,
        errors=((ValueError, Call(floats(3), bools(2), floats(3))),),
        **_MASKING,
    ),
    Op(nonzero, build_nonzero, _NEGATIVE_SIZE, **_POSITIONS),
    Op(argwhere, build_nonzero, _NEGATIVE_SIZE, min_rank=0, **_POSITIONS),
    Op(
        repeat,
        build_repeat,
        variants=each("counted", False, True),
        errors=(
            (ValueError, Call(floats(3), -1)),
            (ValueError, Call(floats(3), ints(2))),
            (ValueError, Call(floats(3), ints(3) - 1)),
            (ValueError, Call(floats(3), ints(3), size=-1)),
            (TypeError, Call(floats(3), floats(3))),
        ),
        min_rank=0,
        moves_bits=True,
        shapeless=True,
        in_mlx=True,
        missing_size=lambda call: needs("size")(call) if len(call.arrays) == 2 else None,
    ),
    Op(
        arange,
        build_arange,
        errors=(
            (ValueError, Call(0, 3, 0)),
            (ValueError, Call(3, dtype=BOOL)),
            (ValueError, Call(0, math.inf)),
            (ValueError, Call(0, math.nan, dtype=FLOAT32)),
        ),
        dtypes=NUMBERS,
        differentiable=False,
        streams=True,
        in_mlx=True,
    ),
)
