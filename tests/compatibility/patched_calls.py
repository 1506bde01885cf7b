"""Calls that tell the patch from stock MLX: ties, special values, keys and wrong arguments."""

import itertools
import math

import numpy as np

from tests.compatibility.mlx_calls import CALLS, arrays, combine, scan_calls
from tests.support.arrays import ALL_DTYPES, BFLOAT16, FLOAT32, INT32
from tests.table.record import Call

WRONG_ARGUMENTS = (None, "1", 1.5, -9, 2**40, 2**70, [0], np.ones(1, np.float32), np.ones(1, bool))


class Typed:
    """Keeps a NumPy array from being made an MLX array before the call."""

    def __init__(self, *args):
        self.array = np.array(*args)

    def __repr__(self):
        return repr(self.array)


def with_ties(dtypes=(FLOAT32, BFLOAT16, INT32), lengths=(7, 64, 300, 5000)):
    rng = np.random.default_rng(0)
    for dtype, length in itertools.product(dtypes, lengths):
        yield rng.integers(-4, 5, (3, length)).astype(dtype)


def with_special_values():
    specials = [0.0, -0.0, math.inf, -math.inf, math.nan]
    for triple in itertools.product(specials, repeat=3):
        yield np.array(triple, FLOAT32)


def with_wrong_arguments(call):
    for place, wrong in itertools.product(range(len(call.args)), WRONG_ARGUMENTS):
        yield Call(*call.args[:place], wrong, *call.args[place + 1 :])
    yield from (Call(*call.args[:-1]), call.with_options(stream=1), call.with_options(other=1))


def op_calls(name):
    yield from CALLS[name]()
    (a,), ids = arrays([(2, 3)]), np.array([[1, 1], [-1, 0]], INT32)
    unusual = [*with_ties(), *with_special_values()]
    if name in ("topk", "argpartition", "partition"):
        yield from combine(unusual, (1, 2, -2, 6, -8, 200, -200))
        yield from with_wrong_arguments(Call(a, 1, 1))
    elif name in ("sort", "argsort"):
        yield from combine(unusual, (0, -1, None))
        yield from with_wrong_arguments(Call(a, 1))
    elif name == "searchsorted":
        yield from combine(
            [np.sort(x.ravel()) for x in unusual[::9]], unusual[::7], ("left", "right")
        )
        yield Call(2**25 + np.arange(4, dtype=np.uint64), np.array(2**25 + 1, INT32))
        yield from with_wrong_arguments(Call(a[0], a, "left"))
    elif name == "unique":
        yield from combine(unusual, (2, 12), [True], [True], [True])
        yield from with_wrong_arguments(Call(a, 9, True, True, True, 1))
    elif name == "where":
        typed = (-1, 300, 2**40, 0.5, Typed([300]), Typed([0.5]), np.float64(0.5), np.int64(-1))
        yield from combine([np.array([True, False])], arrays([(2,)], ALL_DTYPES), typed)
        yield from with_wrong_arguments(Call(a, a, a))
    elif name == "arange":
        yield from (Call(start=1, step=2), Call(start=4, stop=None), Call(2**53 + 1, 2**53 + 3))
        yield from combine((0.1, -7), (300,), (0.1, 0.7, 3), (None, BFLOAT16, FLOAT32, INT32))
        yield from with_wrong_arguments(Call(1, 7, 2, None))
    elif name == "repeat":
        yield from with_wrong_arguments(Call(a, 2, 1))
    elif CALLS[name] is scan_calls:
        yield from combine(unusual, [-1], options=({}, {"reverse": True, "inclusive": False}))
        yield from with_wrong_arguments(Call(a, 1))
    else:
        values = [np.array([[5, 6], [7, 8]], FLOAT32)] * (name == "put_along_axis")
        yield from combine([a], (ids, ids + 2), *([x] for x in values), [1])
        yield from combine(arrays([(0,)]), [np.zeros(0, FLOAT32)], *[[x[0, :0]] for x in values])
        yield from with_wrong_arguments(Call(a, ids, *values, 1))


def plain_keys():
    """Integers on both sides of each end of an axis of 2 or 3, wherever they can stand."""
    for number in (-4, -3, -2, 1, 2, 3, np.int64(-3), np.uint8(2), 2**40):
        yield from (number, (number,), (0, number), (None, number), (..., number))
        yield from ((..., number, 0), (slice(1), None, number), (0, ..., number, None))
    yield from ((), (0, 0, 0, 0), (..., ...), slice(np.array(1), None), (0, slice(np.array(2))))


def update_calls(name):
    """Calls of `a.at[key].<name>(values)`. The key is the same for all six, so two try them all."""
    if name in ("add", "maximum"):
        yield from subscript_calls(name)
    keys = (1, slice(1), ..., [1, 0, 1], ([1, 1], [2, 2]), (slice(None), [0, 0]), (0, [3]))
    numbers = (2, 0.5, -1, True, Typed([2]), *(x + 2 for x in arrays([()], ALL_DTYPES)))
    yield from combine(arrays([(2, 3)], ALL_DTYPES), keys[:4], numbers)
    yield from combine(arrays([(2, 3)]), keys, [x + 1 for x in arrays()])
    yield from combine(with_special_values(), [[0, 1, 1]], list(with_special_values())[::31])


def subscript_calls(name):
    """Keys of up to three entries. Zero steps and overlong keys with `...` would crash MLX."""
    entries = (
        *(0, -1, None, ..., slice(None), slice(1, None), slice(None, None, 2), slice(1, 9)),
        *([1, 0], np.array([[0], [1]], INT32), np.array(1, np.uint8), [1, 0, 1], []),
    )
    wrong = (1.5, "1", [0.5], [[0], [0, 1]], True, [True, False], np.ones(3, bool), slice(0.5, 1))
    keys = [
        *entries,
        *wrong,
        Typed([1]),
        Typed([True, False]),
        np.ones((2, 3), bool),
        *itertools.product(entries, repeat=2),
        *itertools.product(entries[:5] + entries[8:10], repeat=3),
        *itertools.product([[0]], wrong),
        ([0], 0, 0, 0),
        *plain_keys(),
    ]
    shapes = [(2, 3, 2)]
    if name == "getitem":
        yield from combine(arrays(shapes), keys)
        yield from combine(arrays([(), (0,), (2, 0)]), (np.zeros(1, INT32), [0], ([0], [0]), []))
        yield from combine(arrays(shapes), ([2], (0, [3]), ([0], slice(-9, None))))
        yield Call(np.ones((1,) * 9, FLOAT32), ([0],) * 9)
        return
    yield from combine(arrays(shapes), keys, (7, *(x + 5 for x in arrays([(2,), (2, 1)]))))
    yield from combine(arrays([(), (0,), (2, 0)]), (np.zeros(1, INT32), [0], ([0], [0])), [7])
    typed = (*WRONG_ARGUMENTS, 300, -1, 300.0, 1j, True, Typed([300]), Typed(0.5))
    yield from combine(arrays([(2,)], ALL_DTYPES), ([0], [True, False]), typed)
    yield Call(np.ones((1,) * 9, FLOAT32), ([0],) * 9, 7)
