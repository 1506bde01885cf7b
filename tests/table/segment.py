"""Records of the ops that work on segments and groups."""

import numpy as np

from tests.support.arrays import BOOL, FLOAT32, FLOATS, INT32, NUMBERS, is_inexact, widen
from tests.table import gather
from tests.table.record import Call, Op, as_matrix, bools, each, floats, ints, needs, with_axis
from tests.table.rules import (
    REDUCTIONS,
    SKIPPED,
    along,
    identity,
    resolve,
    resolve_offsets,
    slots_of,
    update,
)

_SKIPPING = {"mode": "fill", "fill_value": SKIPPED, "wrap_negative": False}


def _segment_slots(shape, offsets, axis, mode):
    """The shape of one result per segment, and each entry's flat position in it."""
    offsets = resolve_offsets(offsets, shape[axis], mode)
    segments = np.searchsorted(offsets, np.arange(shape[axis]), "right") - 1
    out_shape = with_axis(shape, axis % len(shape), len(offsets) - 1)
    return out_shape, gather.take(slots_of(out_shape), segments, axis, **_SKIPPING)


def _group_slots(shape, ids, num_groups, axis, mode="raise", wrap_negative=False):
    """The same for groups."""
    num_groups = int(ids.max(initial=0)) + (ids.size > 0) if num_groups is None else num_groups
    out_shape = with_axis(shape, axis % len(shape), num_groups)
    groups = resolve(ids, num_groups, mode, wrap_negative)
    return out_shape, gather.take(slots_of(out_shape), groups, axis, **_SKIPPING)


def _at_entries(per_slot, slots):
    return np.append(per_slot, np.zeros(1, per_slot.dtype))[slots]


def _logsumexp(start, slots, data):
    peak = widen(update(start, slots, data, "max"))
    shift = np.where(np.isfinite(peak), peak, 0)
    powers = np.exp(widen(data) - _at_entries(shift, slots))
    sums = update(np.exp(widen(start) - shift), slots, powers, "sum")
    return (shift + np.log(sums)).astype(data.dtype)


def _first_winners(best, slots, data, axis):
    winners = _at_entries(best, slots)
    wins = (data == winners) | ((data != data) & (winners != winners))
    length = data.shape[axis]
    positions = along(np.arange(length), axis, data.ndim)
    first = update(np.full(best.shape, length), np.where(wins, slots, SKIPPED), positions, "min")
    return np.where(first == length, -1, first).astype(INT32)


def _reduce(data, shape, slots, reduce, axis, initial, return_indices):
    data = data.astype(INT32) if data.dtype == BOOL and reduce == "sum" else data
    if reduce == "logsumexp":
        data = data if is_inexact(data.dtype) else data.astype(FLOAT32)
        start = np.full(shape, -np.inf if initial is None else initial, data.dtype)
        return _logsumexp(start, slots, data)
    start = np.full(shape, identity(reduce, data.dtype) if initial is None else initial, data.dtype)
    out = update(start, slots, data, reduce, include_self=reduce != "mean")
    return (out, _first_winners(out, slots, data, axis)) if return_indices else out


def _reduction(g, shape, axis, reduce, depth, **options):
    """The data and options of a reduction, which gives way to a sum where the dtype has none."""
    if (reduce, g.dtype.kind) in (("mean", "b"), ("logsumexp", "c")):
        reduce = "sum"
    options |= g.sometimes(initial=g.scalar()) | {"reduce": reduce, "axis": g.spell(axis, shape)}
    return g.operands(shape, reduce, depth), options


def _softmax(data, shape, slots):
    def over_slot(x, reduce):
        return _at_entries(update(np.zeros(shape), slots, x, reduce, include_self=False), slots)

    powers = np.exp(widen(data) - over_slot(data, "max"))
    powers = np.where(widen(data) == -np.inf, 0, powers)
    sums = over_slot(powers, "sum")
    return np.where((slots == SKIPPED) | (sums == 0), 0, powers / sums).astype(data.dtype)


def segment_reduce(
    data,
    offsets,
    reduce="sum",
    *,
    axis=0,
    mask=None,
    initial=None,
    return_indices=False,
    mode="raise",
):
    shape, slots = _segment_slots(data.shape, offsets, axis, mode)
    if mask is not None:
        slots = np.where(along(mask, axis, data.ndim) if mask.ndim == 1 else mask, slots, SKIPPED)
    return _reduce(data, shape, slots, reduce, axis, initial, return_indices)


def build_segment_reduce(g, shape, axis, **variant):
    data, options = _reduction(g, shape, axis, depth=shape[axis], **variant)
    options |= {"mode": g.mode} if g.mode else {}
    if g.one_in(2):
        options["mask"] = g.mask(g.choose((shape[axis],), shape, g.thinned(shape)))
    return Call(data, g.offsets(shape[axis]), **options)


def segment_softmax(data, offsets, *, axis=0, mode="raise"):
    return _softmax(data, *_segment_slots(data.shape, offsets, axis, mode))


def build_segment_softmax(g, shape, axis):
    options = {"mode": g.mode} if g.mode else {}
    return Call(g.finite(shape), g.offsets(shape[axis]), axis=g.spell(axis, shape), **options)


def _grouping(g, length):
    """Ids for `length` entries, and the options that go with them."""
    groups = g.choose(3, 1, 5, 9) if g.density is None else length // g.choose(3, 40, 700) + 2
    ids = g.indices((length,), groups, negative=bool(g.wrap_negative))
    is_sized = g.mode or g.wrap_negative or not g.one_in(5)
    return ids, g.bounds() | ({"num_groups": groups} if is_sized else {})


def group_reduce(
    data,
    ids,
    num_groups=None,
    reduce="sum",
    *,
    axis=0,
    initial=None,
    return_indices=False,
    **bounds,
):
    shape, slots = _group_slots(data.shape, ids, num_groups, axis, **bounds)
    return _reduce(data, shape, slots, reduce, axis, initial, return_indices)


def build_group_reduce(g, shape, axis, **variant):
    data, options = _reduction(g, shape, axis, depth=shape[axis], **variant)
    ids, grouping = _grouping(g, shape[axis])
    return Call(data, ids, **options, **grouping)


def group_softmax(data, ids, num_groups=None, *, axis=0, **bounds):
    return _softmax(data, *_group_slots(data.shape, ids, num_groups, axis, **bounds))


def build_group_softmax(g, shape, axis):
    ids, grouping = _grouping(g, shape[axis])
    return Call(g.data(shape), ids, axis=g.spell(axis, shape), **grouping)


def embedding_bag(
    table, ids, offsets, reduce="sum", weights=None, *, mode="raise", wrap_negative=False
):
    positions = resolve(ids, len(table), mode, wrap_negative)
    rows = gather.take(table, positions, 0, mode="fill", wrap_negative=False)
    if weights is not None:
        rows = widen(rows) * np.expand_dims(widen(weights), tuple(range(weights.ndim, table.ndim)))
    out = segment_reduce(rows, offsets, reduce, mask=positions != SKIPPED, mode=mode)
    if reduce in ("min", "max"):
        out[segment_reduce(positions != SKIPPED, offsets, mode=mode) == 0] = 0
    return out.astype(table.dtype)


def build_embedding_bag(g, shape, axis, reduce, heads=None):
    rows, width = as_matrix(shape, axis)
    count = min(g.count(rows), np.iinfo(g.index_dtype).max)
    bad_offsets = g.one_in(3) and rows > 0
    ids = g.indices((count,), rows, negative=False, stray=not bad_offsets)
    offsets = g.offsets(count, cover=g.mode is not None, stray=bad_offsets)
    options = g.bounds()
    row = (heads, -(-width // heads)) if heads else (width,)
    if is_inexact(g.dtype) and (heads or (reduce in ("sum", "mean") and g.one_in(2))):
        options["weights"] = g.finite((count, *row[:-1]))
    return Call(g.operands((rows, *row), reduce, count**2), ids, offsets, reduce=reduce, **options)


def group_by(ids, num_groups, **bounds):
    groups = resolve(ids.ravel(), num_groups, **bounds)
    groups = np.where(groups == SKIPPED, num_groups, groups)
    order = np.argsort(groups, kind="stable")
    offsets = np.searchsorted(groups[order], np.arange(num_groups + 1))
    return order.astype(np.int32), offsets.astype(np.int32)


def build_group_by(g, shape, axis):
    groups, width = as_matrix(shape, axis)
    return Call(g.indices(g.index_shape(groups * max(width, 1)), groups), groups, **g.bounds())


_BAD_OFFSETS = (
    (ValueError, Call(floats(4), ints(2, 2))),
    (ValueError, Call(floats(4), ints(0))),
    (IndexError, Call(floats(4), np.array([0, 3, 2]))),
    (IndexError, Call(floats(4), np.array([0, 5]))),
    (IndexError, Call(floats(4), np.array([-1, 4]))),
)
_BAD_IDS = (
    (ValueError, Call(floats(4), ints(3), 2)),
    (ValueError, Call(floats(4), ints(4, 1), 2)),
    (ValueError, Call(floats(4), ints(4), -1)),
    (TypeError, Call(floats(4), floats(4), 2)),
    (IndexError, Call(floats(4), ints(4) + 2, 2)),
    (IndexError, Call(floats(4), ints(4) - 1, 2)),
    (IndexError, Call(floats(4), ints(4) - 1)),
)
_BAD_REDUCTIONS = (
    (ValueError, Call(floats(2), ints(2), return_indices=True)),
    (ValueError, Call(floats(2), ints(2), reduce="max", initial=floats(3), return_indices=True)),
    (TypeError, Call(floats(2).astype(np.complex64), ints(2), reduce="logsumexp")),
)
_REDUCTIONS = (
    *each("reduce", *REDUCTIONS, "logsumexp"),
    *({"reduce": reduce, "return_indices": True} for reduce in ("min", "max")),
)

OPS = (
    Op(
        segment_reduce,
        build_segment_reduce,
        variants=_REDUCTIONS,
        errors=(
            *_BAD_OFFSETS,
            *_BAD_REDUCTIONS,
            (ValueError, Call(floats(4), ints(2), mask=bools(3))),
            (IndexError, Call(floats(4), np.array([0, 5]), "logsumexp")),
        ),
        indexed="segments",
        streams=True,
    ),
    Op(
        segment_softmax,
        build_segment_softmax,
        _BAD_OFFSETS,
        dtypes=FLOATS,
        indexed="segments",
        streams=True,
        error_floor=lambda expected: 0.0,
    ),
    Op(
        group_reduce,
        build_group_reduce,
        (*_BAD_IDS, *_BAD_REDUCTIONS),
        variants=_REDUCTIONS,
        indexed="segments",
        streams=True,
        missing_size=needs("num_groups"),
    ),
    Op(
        group_softmax,
        build_group_softmax,
        _BAD_IDS,
        dtypes=FLOATS,
        indexed="segments",
        streams=True,
        missing_size=needs("num_groups"),
        error_floor=lambda expected: 0.0,
    ),
    Op(
        embedding_bag,
        build_embedding_bag,
        variants=(*each("reduce", *REDUCTIONS), {"reduce": "sum", "heads": 3}),
        errors=(
            (IndexError, Call(floats(4, 2), ints(3) - 1, np.array([0, 3]))),
            (IndexError, Call(floats(4, 2), ints(3), np.array([0, 4]))),
            (ValueError, Call(floats(4, 2), ints(3), ints(2), weights=floats(4))),
            (ValueError, Call(floats(4, 2, 5), ints(3), ints(2), weights=floats(3, 5))),
            (ValueError, Call(floats(4, 2), ints(3), ints(2, 2))),
        ),
        dtypes=NUMBERS,
        indexed="segments",
    ),
    Op(
        group_by,
        build_group_by,
        errors=((ValueError, Call(ints(3), -1)), (IndexError, Call(ints(3) + 2, 2))),
        dtypes=(INT32,),
        indexed="segments",
        differentiable=False,
    ),
)
