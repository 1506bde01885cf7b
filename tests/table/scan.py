"""Records of the cumulative ops and the linear recurrence."""

from functools import partial

import numpy as np

from tests.support.arrays import BOOL, FLOAT32, INEXACT, INT32, is_inexact, widen
from tests.table.record import Call, Op, bools, each, floats, with_axis
from tests.table.rules import COMBINE, along, identity


def _fold(combine, parts, starts):
    """Folds the tuples `parts` along axis 0 in place, by doubling, afresh at each of `starts`."""
    step = 1
    while step < len(starts):
        merged = combine(*(part[:-step] for part in parts), *(part[step:] for part in parts))
        for part, folded in zip(parts, merged, strict=True):
            np.copyto(part[step:], folded, where=~starts[step:])
        starts[step:] = starts[step:] | starts[:-step]
        step *= 2


def _scan(combine, parts, seeds, axis, reverse, resets, empty=None):
    """The last of `parts`, folded from `seeds`. Given the `empty` fold, the scan is exclusive."""
    shape = parts[0].shape
    axis %= len(shape)
    resets = np.asarray(False if resets is None else resets)
    resets = along(resets, axis, len(shape)) if resets.ndim == 1 else resets

    def seeded(x, seed):
        seed = np.asarray(seed)
        if seed.ndim < len(shape):
            seed = np.expand_dims(np.broadcast_to(seed, with_axis(shape, axis)), axis)
        seed = np.broadcast_to(seed, with_axis(shape, axis, 1))
        x = np.flip(x, axis) if reverse else x
        return np.moveaxis(np.concatenate([seed.astype(x.dtype), x], axis), axis, 0)

    starts = seeded(np.broadcast_to(resets, shape), False)
    parts = list(map(seeded, parts, seeds))
    _fold(combine, parts, starts.copy())
    out = parts[-1][1:] if empty is None else np.where(starts[1:], empty, parts[-1][:-1])
    return np.moveaxis(out[::-1] if reverse else out, 0, axis)


def _logaddexp(x, y):
    return np.log(np.exp(x) + np.exp(y)) if x.dtype.kind == "c" else np.logaddexp(x, y)


def _cumulative(name, reduce):
    combine = COMBINE.get(reduce, _logaddexp)

    def reference(a, axis=None, *, reverse=False, inclusive=True, initial=None, resets=None):
        if reduce == "sum" and a.dtype == BOOL:
            a = a.astype(INT32)
        if reduce == "logaddexp" and not is_inexact(a.dtype):
            a = a.astype(FLOAT32)
        if axis is None:
            resets = None if resets is None else np.broadcast_to(resets, a.shape).ravel()
            a, axis = a.ravel(), 0
        empty = widen(identity(reduce, a.dtype))
        seed = empty if initial is None else widen(np.asarray(initial))
        options = (axis, reverse, resets, None if inclusive else empty)
        return _scan(lambda x, y: [combine(x, y)], [widen(a)], [seed], *options).astype(a.dtype)

    reference.__name__ = name
    return reference


def _resets(g, shape, axis):
    length = shape[axis]
    # A 1-D mask lies along the axis, so lower ranks are left out of the broadcasts.
    form = g.choose(shape, (length,), g.thinned(shape))
    return g.mask(form, g.choose(0.3, 2 / (length + 4), 0.02))


def _initial(g, shape, axis, make):
    form = g.choose(with_axis(shape, axis), with_axis(shape, axis, 1), (), None)
    return g.scalar() if form is None else make(form)


def build_cumulative(reduce, g, shape, axis, extra):
    options = g.sometimes(reverse=True, inclusive=False)
    make = partial(g.operands, reduce=reduce, depth=int(np.prod(shape)))
    if axis is None or g.one_in(8):
        options |= {"initial": g.scalar()} if "initial" in extra else {}
        options |= {"resets": g.mask(shape, 0.2)} if "resets" in extra else {}
        return Call(make(shape), **options)
    options |= {"initial": _initial(g, shape, axis, make)} if "initial" in extra else {}
    options |= {"resets": _resets(g, shape, axis)} if "resets" in extra else {}
    a = make(shape) if reduce in ("sum", "prod") else g.trending(make(shape), axis)
    return Call(a, axis=g.spell(axis, shape), **options)


def linear_scan(a, b, axis=-1, *, initial=None, reverse=False, resets=None):
    def compose(earlier_a, earlier_b, later_a, later_b):
        return later_a * earlier_a, later_a * earlier_b + later_b

    parts = np.broadcast_arrays(widen(a), widen(b))
    seeds = [1, 0 if initial is None else widen(np.asarray(initial))]
    return _scan(compose, parts, seeds, axis, reverse, resets).astype(b.dtype)


def build_linear_scan(g, shape, axis, extra):
    options = g.sometimes(reverse=True)
    options |= {"initial": _initial(g, shape, axis, g.data)} if "initial" in extra else {}
    options |= {"resets": _resets(g, shape, axis)} if "resets" in extra else {}
    a_shape, b_shape = [g.broadcastable(shape), shape][:: g.choose(1, 1, -1)]
    a = g.factors(a_shape, shape[axis])
    if a_shape != shape:
        # A factor that is broadcast along the axis compounds, and so does its rounding error.
        a = np.array(0.9 * widen(a) / np.maximum(abs(widen(a)), 0.9)).astype(a.dtype)
    return Call(a, g.data(b_shape), axis=g.spell(axis, shape), **options)


def _peak(expected):
    """A recurrence carries the rounding errors of its largest states into its smallest."""
    sizes = abs(widen(expected))
    return sizes.max(initial=1.0, where=np.isfinite(sizes))


_EXTRAS = each("extra", (), ("initial",), ("resets",), ("initial", "resets"))
_CUMULATIVE = {
    "cumsum": "sum",
    "cumprod": "prod",
    "cummax": "max",
    "cummin": "min",
    "logcumsumexp": "logaddexp",
}

OPS = (
    *(
        Op(
            _cumulative(name, reduce),
            partial(build_cumulative, reduce),
            variants=_EXTRAS,
            errors=(
                (ValueError, Call(floats(2, 3), axis=1, initial=floats(3))),
                (ValueError, Call(floats(2, 3), axis=1, initial=floats(2, 3))),
                (ValueError, Call(floats(2, 3), axis=1, resets=bools(2))),
                (ValueError, Call(floats(2, 3), axis=1, resets=bools(3, 3))),
                (IndexError, Call(floats(), axis=0)),
            ),
            min_rank=0,
            streams=True,
            shapeless=True,
            in_mlx=True,
        )
        for name, reduce in _CUMULATIVE.items()
    ),
    Op(
        linear_scan,
        build_linear_scan,
        variants=_EXTRAS,
        errors=(
            (ValueError, Call(floats(3), floats(4))),
            (ValueError, Call(floats(2, 3), floats(2, 3), initial=floats(3))),
            (ValueError, Call(floats(2, 3), floats(2, 3), resets=bools(2))),
        ),
        dtypes=INEXACT,
        streams=True,
        shapeless=True,
        error_floor=_peak,
    ),
)
