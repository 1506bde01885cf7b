"""Records of the ops that compare elements."""

import math

import numpy as np

import mlx_indexing as mi
from mlx_indexing.ops.ordering import _SHORTEST_SELECTED_AXIS
from tests.support.arrays import widen
from tests.table.masks import fit, size_options
from tests.table.record import Call, Op, each, floats, needs, with_axis


def _ranks(a):
    """Integers in the order of `a`, with every NaN equal and largest."""
    return np.unique(widen(a), return_inverse=True)[1].reshape(a.shape)


def _sorted(a, axis):
    return np.take_along_axis(a, np.argsort(widen(a), axis), axis)


def unique(
    a,
    size=None,
    return_index=False,
    return_inverse=False,
    return_counts=False,
    fill_value=None,
    *,
    axis=None,
):
    items = a.ravel() if axis is None else np.moveaxis(a, axis, 0)
    keys = widen(items).reshape(len(items), math.prod(items.shape[1:]))
    order = np.lexsort(keys.T[::-1])
    is_first = np.ones(len(items), bool)
    is_first[1:] = (keys[order[1:]] != keys[order[:-1]]).any(1)
    index = order[is_first]
    inverse = np.empty(len(items), np.int64)
    inverse[order] = np.cumsum(is_first) - 1
    counts = np.bincount(inverse)
    if size is not None:
        inverse = np.minimum(inverse, max(size - 1, 0))
    values = fit(items[index], size, items[index[:1]] if fill_value is None else fill_value)
    extras = (
        (return_index, fit(index, size, index[0] if len(index) else 0).astype(np.uint32)),
        (return_inverse, inverse.reshape(a.shape if axis is None else -1).astype(np.uint32)),
        (return_counts, fit(counts, size, 0).astype(np.int32)),
    )
    values = values if axis is None else np.moveaxis(values, 0, axis)
    wanted = [extra for asked, extra in extras if asked]
    return (values, *wanted) if wanted else values


def build_unique(g, shape, axis, slices):
    options = g.sometimes(return_index=True, return_inverse=True, return_counts=True)
    size = math.prod(shape)
    if not slices or axis is None or size == 0:
        options |= size_options(g, size, g.scalar())
        return Call(g.keys(shape), **(options | ({} if size else {"fill_value": g.scalar()})))
    a, length = g.finite(shape), shape[axis]
    if g.values != "distinct":
        a = a.take(g.rng.integers(length // 2 + 1, size=length), axis)
    return Call(a, axis=g.spell(axis, shape), **options, **size_options(g, length, g.scalar()))


def top_k(a, k, axis=-1, largest=True):
    order = np.argsort(-_ranks(a) if largest else _ranks(a), axis, kind="stable")
    indices = order.take(range(k), axis)
    return np.take_along_axis(a, indices, axis), indices.astype(np.int32)


def _some_k(g, length, many):
    return (
        g.choose(length, length // 2, length // 9) if many else min(g.choose(2, 1, 8, 50), length)
    )


def build_top_k(g, shape, axis, many):
    a, k = g.trending(g.keys(shape), axis), _some_k(g, shape[axis], many)
    return Call(a, k, axis=g.spell(axis, shape), **g.sometimes(largest=False))


def topk(a, k, axis=-1):
    return top_k(a.ravel(), k)[0] if axis is None else top_k(a, k, axis)[0]


def build_topk(g, shape, axis, many):
    if axis is None or g.one_in(5):
        return Call(g.keys(shape), _some_k(g, math.prod(shape), many), axis=None)
    return Call(g.keys(shape), _some_k(g, shape[axis], many), axis=g.spell(axis, shape))


def argpartition(a, kth, axis=-1):
    return np.argsort(_ranks(a), axis, kind="stable").astype(np.uint32)


def build_argpartition(g, shape, axis):
    shape = with_axis(shape, axis, max(shape[axis], 1))
    flatten = g.one_in(5) and 0 not in shape
    length = math.prod(shape) if flatten else shape[axis]
    kth = g.choose(g.integer(0, length - 1), min(7, length - 1), -min(8, length), 0, -1)
    return Call(g.keys(shape), kth, axis=None if flatten else g.spell(axis, shape))


def sorted_partitions(call, indices):
    """The indices before, at and after `kth`, each in order."""
    axis = call.kwargs.get("axis", -1) or 0
    kth = call.args[1] % indices.shape[axis]
    parts = np.split(indices, [kth, kth + 1], axis)
    return np.concatenate([np.sort(part, axis) for part in parts], axis)


def partition(a, kth, axis=-1):
    return sort(a, axis)


def sorted_if_long(call, values):
    """`partition` sorts a short axis itself."""
    axis = call.kwargs["axis"] or 0
    return mi.sort(values, axis) if values.shape[axis] >= _SHORTEST_SELECTED_AXIS else values


def argsort(a, axis=-1, *, descending=False):
    ranks = -_ranks(a) if descending else _ranks(a)
    return np.argsort(ranks.ravel() if axis is None else ranks, axis or 0, kind="stable").astype(
        np.uint32
    )


def sort(a, axis=-1, *, descending=False):
    return np.take_along_axis(
        a.ravel() if axis is None else a, argsort(a, axis, descending=descending), axis or 0
    )


def build_sort(g, shape, axis):
    axis = None if axis is None or g.one_in(5) else g.spell(axis, shape)
    return Call(g.keys(shape), axis=axis, **g.sometimes(descending=True))


def sorted_sides(call, values):
    """The values before, at and after `kth`, each in order."""
    axis = call.kwargs.get("axis", -1) or 0
    kth = call.args[1] % values.shape[axis]
    parts = np.split(values, [kth, kth + 1], axis)
    return np.concatenate([_sorted(part, axis) for part in parts], axis)


def isin(a, candidates, *, invert=False):
    return np.isin(widen(a), widen(candidates), invert=invert)


def build_isin(g, shape, axis):
    a = g.keys(shape)
    count = g.count(math.prod(shape) or 1)
    candidates = g.keys((count,))
    if a.size:
        candidates[::2] = g.rng.choice(a.ravel(), len(candidates[::2]))
    return Call(a, candidates, **g.sometimes(invert=True))


def unique_consecutive(
    a, return_inverse=False, return_counts=False, axis=None, *, size=None, fill_value=0
):
    items = a.ravel() if axis is None else np.moveaxis(a, axis, 0)
    keys = widen(items).reshape(len(items), math.prod(items.shape[1:]))
    is_first = np.ones(len(items), bool)
    is_first[1:] = (keys[1:] != keys[:-1]).any(1)
    inverse = np.cumsum(is_first) - 1
    values = fit(items[is_first], size, fill_value)
    extras = (
        (return_inverse, inverse.reshape(a.shape if axis is None else -1).astype(np.uint32)),
        (return_counts, fit(np.bincount(inverse), size, 0).astype(np.int32)),
    )
    values = values if axis is None else np.moveaxis(values, 0, axis)
    wanted = [extra for asked, extra in extras if asked]
    return (values, *wanted) if wanted else values


def build_unique_consecutive(g, shape, axis, slices):
    options = g.sometimes(return_inverse=True, return_counts=True)
    a, is_flat = g.keys(shape), not slices or axis is None
    length = a.size if is_flat else shape[axis]
    if g.values != "distinct":
        runs = np.sort(g.rng.integers(length // 2 + 1, size=length))
        a = a.take(runs).reshape(shape) if is_flat else a.take(runs, axis)
    options |= size_options(g, length, g.scalar())
    return Call(a, **options) if is_flat else Call(a, axis=g.spell(axis, shape), **options)


def searchsorted(sorted_sequence, values, side="left"):
    sequences, values = widen(sorted_sequence), widen(values)
    if sequences.ndim == 1:
        return np.asarray(np.searchsorted(sequences, values, side), np.uint32)
    batch = np.broadcast_shapes(sequences.shape[:-1], values.shape[:-1])
    sequences, values = (np.broadcast_to(x, (*batch, x.shape[-1])) for x in (sequences, values))
    out = np.empty(values.shape, np.uint32)
    for row in np.ndindex(batch):
        out[row] = sequences[row].searchsorted(values[row], side)
    return out


def build_searchsorted(g, shape, axis, side):
    batch, length = with_axis(shape, axis), shape[axis]
    sequences = _sorted(g.keys((*g.thinned(batch), length)), -1)
    value_shape = (*g.thinned(batch), g.count(length or 1)) if batch else g.index_shape(length or 1)
    return Call(sequences, g.keys(value_shape), side=side)


_BAD_K = ((ValueError, Call(floats(3), 4)), (ValueError, Call(floats(3), -1)))
_BAD_KTH = ((ValueError, Call(floats(3), 3)), (ValueError, Call(floats(3), -4)))
_BAD_AXIS = ((ValueError, Call(floats(3), 1)), (ValueError, Call(floats())))
_AS_IN_MLX = {"shapeless": True, "in_mlx": True}

OPS = (
    Op(
        unique,
        build_unique,
        variants=each("slices", False, True),
        errors=((ValueError, Call(floats(3), -1)), (ValueError, Call(floats(0), 2))),
        min_rank=0,
        moves_bits=True,
        missing_size=needs("size"),
        **_AS_IN_MLX,
    ),
    Op(top_k, build_top_k, _BAD_K, each("many", False, True), moves_bits=True, streams=True),
    Op(
        topk,
        build_topk,
        _BAD_K,
        each("many", False, True),
        min_rank=0,
        # Its order is open, so finite differences have nothing to compare with.
        differentiable=False,
        canonical=lambda call, values: _sorted(values, call.kwargs["axis"] or 0),
        error_floor=lambda expected: 0.0,
        **_AS_IN_MLX,
    ),
    Op(
        argpartition,
        build_argpartition,
        errors=_BAD_KTH,
        differentiable=False,
        streams=True,
        canonical=sorted_partitions,
        **_AS_IN_MLX,
    ),
    Op(
        partition,
        build_argpartition,
        errors=_BAD_KTH,
        canonical=sorted_sides,
        settled=sorted_if_long,
        error_floor=lambda expected: 0.0,
        **_AS_IN_MLX,
    ),
    Op(sort, build_sort, _BAD_AXIS, min_rank=0, moves_bits=True, streams=True, **_AS_IN_MLX),
    Op(
        argsort, build_sort, _BAD_AXIS, min_rank=0, differentiable=False, streams=True, **_AS_IN_MLX
    ),
    Op(
        isin,
        build_isin,
        errors=((TypeError, Call(floats(3), "a")),),
        min_rank=0,
        differentiable=False,
        streams=True,
        shapeless=True,
    ),
    Op(
        unique_consecutive,
        build_unique_consecutive,
        variants=each("slices", False, True),
        errors=((ValueError, Call(floats(3), size=-1)), (ValueError, Call(floats(3), axis=1))),
        min_rank=0,
        moves_bits=True,
        missing_size=needs("size"),
    ),
    Op(
        searchsorted,
        build_searchsorted,
        variants=each("side", "left", "right"),
        errors=(
            (ValueError, Call(floats(3), floats(2), side="middle")),
            (ValueError, Call(floats(), floats(2))),
            (ValueError, Call(floats(2, 3), floats(4, 3))),
        ),
        differentiable=False,
        streams=True,
        **_AS_IN_MLX,
    ),
)
