"""Records of the ops that work on segments."""

import numpy as np

from tests.support.arrays import BOOL, FLOATS, INT32, NUMBERS, is_inexact, widen
from tests.table import gather
from tests.table.record import Call, Op, as_matrix, bools, each, floats, ints, with_axis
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


def _segment_slots(shape, offsets, axis, mode):
    """The shape of one result per segment, and each entry's flat position in it."""
    offsets = resolve_offsets(offsets, shape[axis], mode)
    segments = np.searchsorted(offsets, np.arange(shape[axis]), "right") - 1
    out_shape = with_axis(shape, axis % len(shape), len(offsets) - 1)
    skipping = {"mode": "fill", "fill_value": SKIPPED, "wrap_negative": False}
    return out_shape, gather.take(slots_of(out_shape), segments, axis, **skipping)


def segment_reduce(data, offsets, reduce="sum", *, axis=0, mask=None, initial=None, mode="raise"):
    data = data.astype(INT32) if data.dtype == BOOL and reduce == "sum" else data
    shape, slots = _segment_slots(data.shape, offsets, axis, mode)
    if mask is not None:
        slots = np.where(along(mask, axis, data.ndim) if mask.ndim == 1 else mask, slots, SKIPPED)
    start = np.full(shape, identity(reduce, data.dtype) if initial is None else initial, data.dtype)
    return update(start, slots, data, reduce, include_self=reduce != "mean")


def build_segment_reduce(g, shape, axis, reduce):
    reduce = "sum" if reduce == "mean" and g.dtype == BOOL else reduce
    options = g.sometimes(initial=g.scalar()) | ({"mode": g.mode} if g.mode else {})
    if g.one_in(2):
        options["mask"] = g.mask(g.choose((shape[axis],), shape, g.thinned(shape)))
    data, offsets = g.operands(shape, reduce, shape[axis]), g.offsets(shape[axis])
    return Call(data, offsets, reduce=reduce, axis=g.spell(axis, shape), **options)


def segment_softmax(data, offsets, *, axis=0, mode="raise"):
    shape, slots = _segment_slots(data.shape, offsets, axis, mode)

    def over_segment(x, reduce):
        return np.append(update(np.zeros(shape), slots, x, reduce, include_self=False), 0)[slots]

    powers = np.exp(widen(data) - over_segment(data, "max"))
    powers = np.where(widen(data) == -np.inf, 0, powers)
    sums = over_segment(powers, "sum")
    return np.where((slots == SKIPPED) | (sums == 0), 0, powers / sums).astype(data.dtype)


def build_segment_softmax(g, shape, axis):
    options = {"mode": g.mode} if g.mode else {}
    return Call(g.finite(shape), g.offsets(shape[axis]), axis=g.spell(axis, shape), **options)


def embedding_bag(
    table, ids, offsets, reduce="sum", weights=None, *, mode="raise", wrap_negative=False
):
    positions = resolve(ids, len(table), mode, wrap_negative)
    rows = gather.take(table, positions, 0, mode="fill", wrap_negative=False)
    if weights is not None:
        rows = widen(rows) * widen(weights)[:, None]
    out = segment_reduce(rows, offsets, reduce, mask=positions != SKIPPED, mode=mode)
    if reduce in ("min", "max"):
        out[segment_reduce(positions != SKIPPED, offsets, mode=mode) == 0] = 0
    return out.astype(table.dtype)


def build_embedding_bag(g, shape, axis, reduce):
    rows, width = as_matrix(shape, axis)
    count = min(g.count(rows), np.iinfo(g.index_dtype).max)
    bad_offsets = g.one_in(3) and rows > 0
    ids = g.indices((count,), rows, negative=False, stray=not bad_offsets)
    offsets = g.offsets(count, cover=g.mode is not None, stray=bad_offsets)
    options = g.bounds()
    if reduce in ("sum", "mean") and is_inexact(g.dtype) and g.one_in(2):
        options["weights"] = g.finite((count,))
    return Call(g.operands((rows, width), reduce, count**2), ids, offsets, reduce=reduce, **options)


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

OPS = (
    Op(
        segment_reduce,
        build_segment_reduce,
        variants=each("reduce", *REDUCTIONS),
        errors=(*_BAD_OFFSETS, (ValueError, Call(floats(4), ints(2), mask=bools(3)))),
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
        embedding_bag,
        build_embedding_bag,
        variants=each("reduce", *REDUCTIONS),
        errors=(
            (IndexError, Call(floats(4, 2), ints(3) - 1, np.array([0, 3]))),
            (IndexError, Call(floats(4, 2), ints(3), np.array([0, 4]))),
            (ValueError, Call(floats(4, 2), ints(3), ints(2), weights=floats(4))),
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
