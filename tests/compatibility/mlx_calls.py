"""Calls, valid and not, of the ops that MLX also has."""

import itertools

import numpy as np

from tests.support.arrays import ALL_DTYPES, FLOAT32, INT32, INTEGERS, NUMBERS, is_inexact
from tests.support.marks import IS_OLDER_MLX
from tests.table.record import Call

SHAPES = ((), (4,), (1, 4), (2, 3), (2, 1, 3), (0,), (2, 0))
AXES = ({}, *({"axis": axis} for axis in (None, 0, 1, -1)))
SCALARS = (True, 2, 2.5, 1j)


def arrays(shapes=SHAPES, dtypes=(FLOAT32,)):
    for shape, dtype in itertools.product(shapes, dtypes):
        yield (np.arange(np.prod(shape, dtype=int)) * 7 % 5).astype(dtype).reshape(shape)


def every_dtype():
    return arrays([(2, 3)], ALL_DTYPES)


def zeros(shapes=SHAPES, dtypes=(INT32,)):
    return (np.zeros_like(x) for x in arrays(shapes, dtypes))


def combine(*arguments, options=({},)):
    for *args, kwargs in itertools.product(*arguments, options):
        yield Call(*args, **kwargs)


def take_calls():
    yield from combine(arrays(), [0, -1, np.int64(0), *zeros()], options=AXES)
    yield from combine(every_dtype(), zeros([(2,)], INTEGERS), [1])


def take_along_axis_calls():
    yield from combine(arrays(), zeros((*SHAPES, (2, 1), (3, 1), (1, 1, 2))), options=AXES)
    yield from combine(every_dtype(), zeros([(2, 2)], INTEGERS), [1])


def put_along_axis_calls():
    indices = zeros(((1,), (0,), (1, 1), (2, 1), (1, 3), (2, 3), (1, 1, 2)))
    yield from combine(arrays(), indices, arrays(((), (1,), (3,), (2, 1), (2, 3))), options=AXES)
    yield from combine(every_dtype(), zeros([(2, 3)]), every_dtype(), [1])


def where_calls():
    yield from combine(arrays(), arrays(), arrays())
    operands = [*every_dtype(), *SCALARS]
    yield from combine([np.array([True, False, True]), True], operands, operands)
    yield from combine(operands, [1], [2.5])
    # Beside a bool array MLX truncates such an integer to int32, which is not worth copying.
    yield from combine([False], [*arrays([(2,)], NUMBERS), *SCALARS], [2**40])


def unique_calls():
    flags = [(False, True)] * 3
    yield from combine(arrays(), (0, 2, 9), *flags, (None, 7, np.array(7), np.array([7.0])))
    yield from combine(every_dtype(), options=[{"size": 9, "return_counts": True, "fill_value": 1}])


def repeat_calls():
    yield from combine([*arrays(), *every_dtype()], (0, 1, 3, np.int64(2)), options=AXES)


def topk_calls():
    yield from combine([*arrays(), *every_dtype()], (0, 1, 2, 3, -1), options=AXES)


def sort_calls():
    yield from combine([*arrays(), *every_dtype()], options=AXES)
    yield from combine(arrays(), (None, 0, -2, np.int64(1)))


def searchsorted_calls():
    sequences = [np.sort(x) for x in arrays([(4,), (0,)], ALL_DTYPES)]
    yield from combine(sequences, [*arrays(), *every_dtype()], options=({}, {"side": "right"}))


def arange_calls():
    dtypes = ({}, {"dtype": None}, *({"dtype": dtype} for dtype in ALL_DTYPES))
    yield from combine((0, 5, 2.5, -3, True, np.int64(4)), options=dtypes)
    yield from combine((1, 7, 0.5), (None, 6, 6.25, 1), (None, 2, 0.5, -1), options=dtypes)
    yield from combine((0,), (3, -3), (np.inf, -np.inf, 2**40))
    yield from combine((2**31 - 2, 2**40), (2**31 + 1,), (None, 2**38, -(2**38)))
    yield from (Call(stop=4), Call(4, step=2), Call(stop=4, step=2), Call(start=1, stop=4))
    yield from (Call(4, 1, np.dtype("int8")), Call(1, 4, 1, np.dtype("int8")), Call(start=4))


def scan_calls():
    flags = ({}, {"reverse": True}, {"inclusive": False})
    yield from combine(arrays(), options=[a | f for a in AXES for f in flags])
    yield from combine(every_dtype(), (None, 1), options=flags)
    yield from combine(every_dtype(), [1], options=[{"dtype": d} for d in (None, *ALL_DTYPES)])


CALLS = {
    "take": take_calls,
    "take_along_axis": take_along_axis_calls,
    "put_along_axis": put_along_axis_calls,
    "where": where_calls,
    "unique": unique_calls,
    "repeat": repeat_calls,
    "topk": topk_calls,
    "argpartition": topk_calls,
    "partition": topk_calls,
    "sort": sort_calls,
    "argsort": sort_calls,
    "searchsorted": searchsorted_calls,
    "arange": arange_calls,
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"), scan_calls),
}


def can_stock_judge(name, call):
    """False for the calls on which an older MLX crashes, or is plainly wrong."""
    if not IS_OLDER_MLX:
        return True
    arrays = list(call.arrays)
    first = call.args[0] if call.args else None
    is_integral = isinstance(first, np.ndarray) and not is_inexact(first.dtype)
    return not (
        any(x.size == 0 for x in arrays)
        or (CALLS.get(name) is scan_calls and 1 in (np.shape(first) or (1,)))
        or (name == "logcumsumexp" and (is_integral or first.dtype == np.float64))
        or (name == "where" and np.iscomplexobj(first))
    )
