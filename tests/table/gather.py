"""Records of the gather ops."""

import itertools

import numpy as np

from tests.table.record import Call, Op, as_matrix, each, floats, ints, with_axis
from tests.table.rules import SKIPPED, OutOfBounds, resolve, slots_of


def _pick(a, coordinates, fill_value):
    """`a[coordinates]`, where a SKIPPED coordinate lands on a border of `fill_value`."""
    bordered = np.full([n + 1 for n in a.shape], fill_value, a.dtype)
    bordered[tuple(map(slice, a.shape))] = a
    rest = tuple(map(slice, a.shape[len(coordinates) :]))
    return np.asarray(bordered[(*coordinates, *rest)])


def take(a, indices, axis=None, *, fill_value=0, **bounds):
    if axis is None:
        a, axis = a.ravel(), 0
    axis %= a.ndim
    positions = resolve(indices, a.shape[axis], **bounds)
    return _pick(a, (*map(slice, a.shape[:axis]), positions), fill_value)


def build_take(g, shape, axis):
    if axis is None or g.one_in(5):
        size = int(np.prod(shape))
        return Call(g.payload(shape), g.indices(g.index_shape(size), size), **g.bounds(True))
    indices = g.indices(g.index_shape(shape[axis]), shape[axis])
    return Call(g.payload(shape), indices, axis=g.spell(axis, shape), **g.bounds(True))


def take_along_axis(a, indices, axis=-1, *, fill_value=0, **bounds):
    if axis is None:
        a, axis = a.ravel(), 0
    axis %= a.ndim
    shape = np.broadcast_shapes(with_axis(a.shape, axis, 1), indices.shape)
    a = np.broadcast_to(a, with_axis(shape, axis, a.shape[axis]))
    coordinates = list(np.indices(shape, sparse=True))
    coordinates[axis] = resolve(indices, a.shape[axis], **bounds)
    return _pick(a, coordinates, fill_value)


def indices_along(g, shape, axis):
    """Indices for the ops that work along an axis, and that axis as the op is told it."""
    if g.one_in(8):
        size = int(np.prod(shape))
        return g.indices((g.count(size),), size), None
    index_shape = g.thinned(with_axis(shape, axis, g.count(shape[axis])), keep=axis)
    return g.indices(index_shape, shape[axis]), g.spell(axis, shape)


def build_take_along_axis(g, shape, axis):
    indices, spelled = indices_along(g, shape, axis)
    a = g.payload(shape if spelled is None else g.thinned(shape, keep=axis))
    return Call(a, indices, axis=spelled, **g.bounds(True))


def index_select(a, indices, axis=0, **bounds):
    return take(a, indices, axis, **bounds)


def build_index_select(g, shape, axis):
    indices = g.indices((g.count(shape[axis]),), shape[axis])
    return Call(g.payload(shape), indices, axis=g.spell(axis, shape), **g.bounds(True))


def embedding(table, ids, padding_idx=None, *, wrap_negative=False, **bounds):
    return take(table, ids, 0, wrap_negative=wrap_negative, **bounds)


def build_embedding(g, shape, axis):
    rows, width = as_matrix(shape, axis)
    ids = g.indices(g.index_shape(rows), rows, negative=False)
    return Call(g.payload((rows, width)), ids, **g.bounds(True))


def _resolve_points(columns, sizes, **bounds):
    """Resolves each coordinate on its own axis; the fault is the first point's that has one."""
    try:
        return [resolve(x, size, **bounds) for x, size in zip(columns, sizes, strict=True)]
    except OutOfBounds as fault:
        if not fault.args:
            raise
    skipping = _resolve_points(columns, sizes, **(bounds | {"mode": "fill"}))
    point, axis = np.argwhere(np.stack([x.ravel() for x in skipping], -1) == SKIPPED)[0]
    raise OutOfBounds(f"index {columns[axis].flat[point]} ", f"with size {sizes[axis]}")


def gather_nd(a, indices, batch_dims=0, *, fill_value=0, **bounds):
    is_tuple = isinstance(indices, tuple)
    columns = np.broadcast_arrays(*(indices if is_tuple else np.moveaxis(indices, -1, 0)))
    sizes = a.shape[batch_dims : batch_dims + len(columns)]
    batch = np.indices(columns[0].shape, sparse=True)[:batch_dims]
    return _pick(a, (*batch, *_resolve_points(columns, sizes, **bounds)), fill_value)


def points_into(g, sizes, as_tuple, batch=()):
    """Coordinates on axes of `sizes`, and the shape of the points."""
    shape = (*batch, *g.index_shape(int(np.prod(sizes))))
    if not as_tuple:
        return np.stack([g.indices(shape, size) for size in sizes], -1), shape
    shapes = [shape] + [shape if batch or 0 in shape else g.broadcastable(shape) for _ in sizes[1:]]
    return tuple(map(g.indices, shapes, sizes)), shape


def build_gather_nd(g, shape, axis, form):
    batch_dims = axis if form == "batched" else 0
    depth = g.integer(1, len(shape) - batch_dims)
    sizes = shape[batch_dims : batch_dims + depth]
    as_tuple = form == "tuple" or (form == "batched" and g.one_in(3))
    indices, _ = points_into(g, sizes, as_tuple, shape[:batch_dims])
    return Call(g.payload(shape), indices, batch_dims=batch_dims, **g.bounds(True))


def gather_2d(a, rows, cols, **bounds):
    return gather_nd(a, (rows, cols), **bounds)


def build_gather_2d(g, shape, axis):
    shape = as_matrix(shape, axis)
    (rows, cols), _ = points_into(g, shape, as_tuple=True)
    return Call(g.payload(shape), rows, cols, **g.bounds(True))


def gather_blocks(a, shape, segments, fill_value=0):
    out = np.full(shape, fill_value, a.dtype)
    for block in itertools.product(*segments):
        source = tuple(slice(start, start + length) for _, length, start in block)
        out[tuple(slice(start, start + length) for start, length, _ in block)] = a[source]
    return out


def build_gather_blocks(g, shape, axis):
    out_shape, segments = [], []
    for size in shape:
        end, blocks = 0, []
        for _ in range(g.choose(2, 1, 3, 2, 1, 2, 3, 0)):
            length = g.integer(size // 3, size)
            start = end + g.choose(0, 0, 2)
            blocks.append((start, length, g.integer(0, size - length)))
            end = start + length
        out_shape.append(end + g.choose(0, 1))
        segments.append(blocks[:: g.choose(1, -1)])
    return Call(g.payload(shape), out_shape, segments, **g.sometimes(fill_value=g.scalar()))


def gathered_slots(gather, a, indices, *args, **bounds):
    """The flat positions in `a` that `gather` would read."""
    return gather(slots_of(a.shape), indices, *args, fill_value=SKIPPED, **bounds)


_GATHER = {"indexed": "gather", "moves_bits": True, "shapeless": True}
_OUTSIDE = (IndexError, ValueError)

OPS = (
    Op(
        take,
        build_take,
        errors=((IndexError, Call(floats(0), ints(1))), (IndexError, Call(floats(5), 2**64 + 1))),
        min_rank=0,
        streams=True,
        in_mlx=True,
        **_GATHER,
    ),
    Op(
        take_along_axis,
        build_take_along_axis,
        errors=(
            (ValueError, Call(floats(2, 3), ints(2))),
            (ValueError, Call(floats(2, 3), ints(4, 1), axis=1)),
            (ValueError, Call(floats(2, 3), ints(2, 1), axis=None)),
        ),
        in_mlx=True,
        **_GATHER,
    ),
    Op(
        index_select,
        build_index_select,
        errors=((ValueError, Call(floats(4), ints(2, 2))), (ValueError, Call(floats(4), ints()))),
        **_GATHER,
    ),
    Op(
        embedding,
        build_embedding,
        errors=(
            (IndexError, Call(floats(4, 2), ints(1) - 1)),
            (_OUTSIDE, Call(floats(4, 2), ints(1), padding_idx=4)),
        ),
        **_GATHER,
    ),
    Op(
        gather_nd,
        build_gather_nd,
        variants=each("form", "array", "tuple", "batched"),
        errors=(
            (ValueError, Call(floats(2, 3), ints(4, 3))),
            (ValueError, Call(floats(2, 3), (ints(2), ints(3)))),
            (ValueError, Call(floats(2, 3), (ints(2), ints(2), ints(2)))),
            (ValueError, Call(floats(2, 3), ints(4, 1), batch_dims=1)),
            (ValueError, Call(floats(2, 3), ints(2, 1), batch_dims=2)),
            (ValueError, Call(floats(2, 3), ints(2, 1), batch_dims=-1)),
        ),
        indexed="gather",
        moves_bits=True,
    ),
    Op(
        gather_2d,
        build_gather_2d,
        errors=(
            (ValueError, Call(floats(4), ints(2), ints(2))),
            (ValueError, Call(floats(4, 4), ints(2), ints(3))),
        ),
        **_GATHER,
    ),
    Op(
        gather_blocks,
        build_gather_blocks,
        errors=(
            (_OUTSIDE, Call(floats(4), [4], [[(0, 3, 2)]])),
            (_OUTSIDE, Call(floats(4), [4], [[(2, 3, 0)]])),
            (_OUTSIDE, Call(floats(4), [4], [[(0, -1, 0)]])),
            (ValueError, Call(floats(4, 4), [4, 4], [[(0, 4, 0)]])),
            (ValueError, Call(floats(4), [4, 4], [[(0, 4, 0)]])),
        ),
        moves_bits=True,
    ),
)
