"""Records of the scatter ops."""

import numpy as np

from tests.support.arrays import BOOL, NUMBERS
from tests.table import gather
from tests.table.gather import gathered_slots
from tests.table.record import Call, Op, each, floats, ints, needs, with_axis
from tests.table.rules import REDUCTIONS, SKIPPED, OutOfBounds, along, resolve, slots_of, update


def _operands(g, shape, update_shape, reduce):
    """The destination, and values that broadcast to `update_shape`."""
    depth = int(np.prod(update_shape))
    a = g.operands(shape, reduce, depth)
    if g.one_in(10) and reduce != "prod":
        return a, g.scalar()
    return a, g.operands(g.broadcastable(update_shape), reduce, depth)


def _reduction(g, reduce):
    if reduce is None:
        return {}
    reduce = "sum" if reduce == "mean" and g.dtype == BOOL else reduce
    return {"reduce": reduce, **g.sometimes(include_self=False)}


def scatter_reduce(a, indices, values, axis=0, reduce="sum", include_self=True, **bounds):
    if axis is not None:
        others = with_axis(a.shape, axis % a.ndim, 1)
        shape = np.broadcast_shapes(others, indices.shape, np.shape(values))
        a = np.broadcast_to(a, with_axis(shape, axis % a.ndim, a.shape[axis]))
    slots = gathered_slots(gather.take_along_axis, a, indices, axis, **bounds)
    return update(a, slots, values, reduce, include_self)


def put_along_axis(a, indices, values, axis=None, **bounds):
    return scatter_reduce(a, indices, values, axis, None, **bounds)


def build_along_axis(g, shape, axis, reduce=None):
    indices, spelled = gather.indices_along(g, shape, axis)
    updates = indices.shape if spelled is None else with_axis(shape, axis, indices.shape[axis])
    a, values = _operands(g, shape, updates, reduce)
    return Call(a, indices, values, axis=spelled, **_reduction(g, reduce), **g.bounds())


def index_reduce(a, indices, values, axis=0, reduce="sum", include_self=True, **bounds):
    slots = gathered_slots(gather.take, a, indices, axis, **bounds)
    return update(a, slots, values, reduce, include_self)


def index_put(a, indices, values, axis=0, **bounds):
    return index_reduce(a, indices, values, axis, None, **bounds)


def index_add(a, indices, values, axis=0, **bounds):
    return index_reduce(a, indices, values, axis, "sum", **bounds)


def build_slices(g, shape, axis, reduce=None):
    indices = g.indices(g.index_shape(shape[axis]), shape[axis])
    a, values = _operands(g, shape, with_axis(shape, axis, *indices.shape), reduce)
    options = _reduction(g, reduce) | g.bounds()
    return Call(a, indices, values, axis=g.spell(axis, shape), **options)


def build_index_add(g, shape, axis):
    call = build_slices(g, shape, axis, "sum")
    return Call(*call.args, axis=call.kwargs["axis"], **g.bounds())


def scatter_nd(a, indices, values, reduce=None, include_self=True, **bounds):
    slots = gathered_slots(gather.gather_nd, a, indices, **bounds)
    return update(a, slots, values, reduce, include_self)


def build_scatter_nd(g, shape, axis, reduce):
    depth = g.integer(1, len(shape))
    indices, points = gather.points_into(g, shape[:depth], as_tuple=g.one_in(2))
    a, values = _operands(g, shape, (*points, *shape[depth:]), reduce)
    return Call(a, indices, values, **_reduction(g, reduce), **g.bounds())


def slice_assign(a, values, start, axis=0, step=1, *, mode="raise", wrap_negative=True):
    axis %= a.ndim
    size = a.shape[axis]
    # Python integers, because start + i * step can leave every integer dtype.
    starts = [s + size * (s < 0 and wrap_negative) for s in np.ravel(start).tolist()]
    steps = np.arange(values.shape[axis]).astype(object) * step
    positions = along(np.array(starts, object), 0, a.ndim) + along(steps, axis, a.ndim)
    try:
        positions = resolve(positions, size, mode, wrap_negative=False)
    except OutOfBounds:
        raise OutOfBounds from None
    skipping = {"mode": "drop", "wrap_negative": False}
    slots = gathered_slots(gather.take_along_axis, a, positions, axis, **skipping)
    return update(a, slots, values)


def build_slice_assign(g, shape, axis, start_as):
    size, step = shape[axis], g.choose(1, 1, 2, -1, 3)
    length = g.integer(min(size, 1), -(-size // abs(step)))
    span = max(length - 1, 0) * abs(step)
    start_shape = shape[:1] if start_as == "rows" and axis > 0 else ()
    room = min(size, np.iinfo(g.index_dtype).max) - span
    if start_as == "int" or room < 1:
        start = g.integer(0, max(size - span - 1, 0)) + span * (step < 0)
        start += g.choose(0, -size) + (g.choose(0, 2, -2, size) if g.mode else 0)
    else:
        start = g.rng.integers(room, size=start_shape) + span * (step < 0)
        if g.one_in(3) and np.iinfo(g.index_dtype).min <= -size:
            start = start - size
        start = np.array(start).astype(g.index_dtype)
        start = g.stray(start, size) if g.mode else start
    values = g.payload(g.thinned(with_axis(shape, axis, length), keep=axis))
    return Call(g.payload(shape), values, start, axis=g.spell(axis, shape), step=step, **g.bounds())


def bincount(a, weights=None, minlength=0, *, length=None):
    if (a < 0).any():
        raise OutOfBounds(f"index {a[np.argmax(a < 0)]} ")
    if length is None:
        length = max(minlength, max(a.tolist(), default=-1) + 1)
    slots = resolve(a, length, "drop")
    if weights is None:
        return np.bincount(slots[slots != SKIPPED], minlength=length).astype(np.int32)
    is_narrow = weights.dtype.kind in "iu" and weights.itemsize < 4
    dtype = f"{weights.dtype.kind}4" if is_narrow else weights.dtype
    return update(np.zeros(length, dtype), slots, weights, "sum")


def build_bincount(g, shape, axis, weighted):
    bins = shape[axis]
    a = g.indices((g.count(slots_of(shape).size),), bins, negative=False)
    options = {"weights": g.data(a.shape)} if weighted else {}
    if g.mode or not g.one_in(3):
        return Call(a, length=g.choose(bins, bins + 2, bins // 2), **options)
    return Call(a, **options, **g.sometimes(minlength=bins + 1))


_SCATTER = {"indexed": "scatter", "shapeless": True}
_ALONG_AXIS_ERRORS = (
    (ValueError, Call(floats(2, 3), ints(2), floats(2), axis=1)),
    (ValueError, Call(floats(2, 3), ints(4, 1), floats(4, 1), axis=1)),
    (ValueError, Call(floats(2, 3), ints(2, 2), floats(2, 3), axis=1)),
)
_SLICE_ERRORS = (
    (ValueError, Call(floats(4, 3), ints(2), floats(3, 3))),
    (ValueError, Call(floats(4, 3), ints(2), floats(2, 4))),
    (IndexError, Call(floats(0, 3), ints(1), floats(1, 3))),
)

OPS = (
    Op(
        put_along_axis,
        build_along_axis,
        _ALONG_AXIS_ERRORS,
        moves_bits=True,
        in_mlx=True,
        **_SCATTER,
    ),
    Op(
        scatter_reduce,
        build_along_axis,
        _ALONG_AXIS_ERRORS,
        variants=each("reduce", *REDUCTIONS),
        **_SCATTER,
    ),
    Op(index_put, build_slices, _SLICE_ERRORS, moves_bits=True, **_SCATTER),
    Op(index_add, build_index_add, _SLICE_ERRORS, **_SCATTER),
    Op(index_reduce, build_slices, _SLICE_ERRORS, variants=each("reduce", *REDUCTIONS), **_SCATTER),
    Op(
        scatter_nd,
        build_scatter_nd,
        variants=each("reduce", None, *REDUCTIONS),
        errors=(
            (ValueError, Call(floats(2, 3), ints(4, 3), floats(4))),
            (ValueError, Call(floats(2, 3), ints(4, 2), floats(5))),
            (ValueError, Call(floats(2, 3), (ints(2), ints(3)), 1.0)),
        ),
        indexed="scatter",
        moves_bits=True,
    ),
    Op(
        slice_assign,
        build_slice_assign,
        variants=each("start_as", "int", "array", "rows"),
        errors=(
            (IndexError, Call(floats(4), floats(3), 2)),
            (IndexError, Call(floats(4), floats(3), -2)),
            (IndexError, Call(floats(4), floats(3), 0, step=2)),
            (IndexError, Call(floats(4), floats(3), 1, step=-1)),
            (ValueError, Call(floats(4), floats(2), 0, step=0)),
            (ValueError, Call(floats(4, 3), floats(2, 2), 0)),
            (ValueError, Call(floats(4, 3), floats(4, 2), ints(3), axis=1)),
        ),
        indexed="scatter",
        moves_bits=True,
    ),
    Op(
        bincount,
        build_bincount,
        variants=each("weighted", True, False),
        errors=(
            (IndexError, Call(ints(3) - 1)),
            (IndexError, Call(ints(3) - 1, length=4)),
            (TypeError, Call(floats(3))),
            (ValueError, Call(ints(3), floats(4))),
            (ValueError, Call(ints(3), minlength=-1)),
            (ValueError, Call(ints(3), length=-1)),
        ),
        dtypes=NUMBERS,
        missing_size=needs("length"),
    ),
)
