"""Records of the selective scan and the scan by any function."""

import math

import numpy as np

from tests.support.arrays import FLOAT32, FLOAT64, INEXACT, INT32, widen
from tests.table.record import Call, Op, bools, each, floats, with_axis
from tests.table.scan import _fold, _peak

# The reference loops over time, so a longer axis is laid out as several channels.
LONGEST_TIME = 4097


def selective_scan(x, delta, A, B, C, D=None, *, initial=None, resets=None):
    batch, time, channels = x.shape

    def by_channel(projection):
        grouped = widen(projection if projection.ndim == 4 else projection[:, :, None])
        return np.repeat(grouped, channels // grouped.shape[2], 2)

    step = np.broadcast_to(widen(np.asarray(delta)), x.shape)[..., None]
    terms = step * widen(x)[..., None] * by_channel(B)
    decays = np.broadcast_to(np.exp(step * widen(np.asarray(A))), terms.shape)
    resets = np.broadcast_to(False if resets is None else resets, (batch, time))
    h = np.zeros((batch, *terms.shape[2:])) + (0 if initial is None else widen(np.asarray(initial)))
    states = np.empty_like(terms)
    for t in range(time):
        h = states[:, t] = np.where(resets[:, t, None, None], 0, decays[:, t] * h) + terms[:, t]
    y = (states * by_channel(C)).sum(-1) + (0 if D is None else widen(np.asarray(D)) * widen(x))
    return y.astype(x.dtype), h.astype(x.dtype if x.itemsize > FLOAT32.itemsize else FLOAT32)


def build_selective_scan(g, shape, axis, whole):
    pieces = -(-shape[axis] // LONGEST_TIME) or 1
    time, channels = shape[axis] // pieces, math.prod(with_axis(shape, axis)) * pieces
    is_small = time * channels < 2000
    batch = g.choose(1, 2) if is_small else 1
    state = g.choose(2, 1, 5, 16, 19) if is_small else g.choose(1, 2, 5)
    # Groups must divide the channels at every stretch, so they come with channels of their own.
    groups = g.choose(1, 2, 3) if whole and is_small else 1
    channels *= groups

    def signed(sign, shape):
        """With a real part of that sign, so that states decay."""
        values = widen(g.finite(shape))
        values = sign * (abs(values.real) / 2 + 0.125) + (values - values.real) / 4
        return g._spoil(np.array(values).astype(g.dtype))

    def projection(may_share):
        grouped = (batch, time, groups, state)
        shares = groups == 1 or (may_share and g.one_in(4))
        return g.data((batch, time, state) if shares and g.one_in(2) else grouped)

    x = g.data((batch, time, channels))
    arguments = [x, signed(1, g.thinned(x.shape)), signed(-1, g.broadcastable((channels, state)))]
    arguments += [projection(False), projection(True)]
    if not whole:
        return Call(*arguments)
    return Call(
        *arguments,
        g.data(g.broadcastable((channels,))),
        initial=g.data(g.broadcastable((batch, channels, state))),
        resets=g.mask(g.choose((batch, time), (time,)), g.choose(0.3, 2 / (time + 4))),
    )


def associative_scan(fn, elems, axis=0, *, reverse=False):
    is_tree = isinstance(elems, tuple)
    given = elems if is_tree else (elems,)
    order = slice(None, None, -1 if reverse else 1)
    parts = [np.moveaxis(widen(x), axis, 0)[order] for x in given]

    def combine(*both):
        return fn(both[: len(given)], both[len(given) :]) if is_tree else [fn(*both)]

    _fold(combine, parts, np.zeros(parts[0].shape, bool))
    results = [np.moveaxis(part[order], 0, axis).astype(given[0].dtype) for part in parts]
    return tuple(results) if is_tree else results[0]


def add(earlier, later):
    return earlier + later


def compose(earlier, later):
    """Affine maps, as (term, factor). They do not commute."""
    return later[1] * earlier[0] + later[0], later[1] * earlier[1]


def build_associative_scan(g, shape, axis, fn):
    elems = g.data(shape)
    if fn is compose:
        elems = elems, np.where(g.mask(shape, 0.5), 1, -1).astype(g.dtype)
    return Call(fn, elems, axis=g.spell(axis, shape), **g.sometimes(reverse=True))


def _scan_call(x=(1, 2, 4), delta=(), A=(), B=(1, 2, 3), C=(1, 2, 3), **options):
    return Call(*(floats(*shape) for shape in (x, delta, A, B, C)), **options)


OPS = (
    Op(
        selective_scan,
        build_selective_scan,
        variants=each("whole", False, True),
        errors=tuple(
            (ValueError, call)
            for call in (
                _scan_call(x=(2, 4)),
                _scan_call(delta=(2, 2, 4)),
                _scan_call(A=(3, 4)),
                _scan_call(B=(2, 3)),
                _scan_call(B=(1, 3, 3)),
                _scan_call(C=(2, 2, 3)),
                _scan_call(C=(1, 2, 1)),
                _scan_call(B=(1, 2, 3, 3)),
                _scan_call(B=(1, 2, 0, 3)),
                _scan_call(B=(1, 2, 2, 3), C=(1, 2, 4, 3)),
                _scan_call(D=floats(3)),
                _scan_call(initial=floats(1, 3, 4)),
                _scan_call(resets=bools(1, 2, 4)),
            )
        ),
        dtypes=INEXACT,
        shapeless=True,
        # The terms of y cancel.
        error_floor=lambda expected: 8 * _peak(expected),
    ),
    Op(
        associative_scan,
        build_associative_scan,
        variants=each("fn", add, compose),
        errors=(
            (TypeError, Call(None, floats(3))),
            (ValueError, Call(add, ())),
            (ValueError, Call(compose, (floats(3), floats(4)))),
            (ValueError, Call(compose, (floats(3, 2), floats(3)), axis=1)),
            (ValueError, Call(lambda a, b: a.sum(), floats(3))),
            (ValueError, Call(lambda a, b: a[0], (floats(3), floats(3)))),
            (IndexError, Call(add, floats())),
        ),
        # It rounds as its function does, so half precision has no wider sum.
        dtypes=(FLOAT32, FLOAT64, INT32),
        error_floor=_peak,
    ),
)
