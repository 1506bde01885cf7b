"""Generated calls give the same values, dtypes, ties and errors patched as in stock MLX.

A difference passes only as one of the improvements that docs/models.md lists.
"""

import re
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.compatibility.mlx_calls import CALLS, can_stock_judge, scan_calls
from tests.compatibility.patched_calls import Typed, op_calls, subscript_calls, update_calls
from tests.support.arrays import FLOAT32, is_inexact, mx_dtype, to_mx, to_np, widen
from tests.table import BY_NAME
from tests.table.checks import assert_matches, leaves
from tests.table.record import Call

IMPROVEMENTS = ("bounds", "more calls", "precision", "slices", "open orders", "gradients")
BOUNDS, MORE_CALLS, PRECISION, SLICES, OPEN_ORDERS, GRADIENTS = IMPROVEMENTS

SCANS = [name for name, calls in CALLS.items() if calls is scan_calls]
UPDATES = ("add", "subtract", "multiply", "divide", "maximum", "minimum")
WRITES = ("setitem", *UPDATES)
PARTITIONS = ("topk", "argpartition", "partition")
# What each op may differ by, besides accepting more calls.
ALLOWED = {
    **dict.fromkeys(("take", "take_along_axis"), (BOUNDS,)),
    "put_along_axis": (BOUNDS, GRADIENTS),
    "getitem": (BOUNDS, SLICES),
    "setitem": (BOUNDS, SLICES, GRADIENTS, PRECISION),
    **dict.fromkeys(UPDATES, (BOUNDS, SLICES, PRECISION, GRADIENTS)),
    **dict.fromkeys(("repeat", "unique", "sort", "argsort"), ()),
    **dict.fromkeys(PARTITIONS, (OPEN_ORDERS,)),
    **dict.fromkeys(SCANS, (PRECISION, GRADIENTS)),
    **dict.fromkeys(("arange", "searchsorted", "where"), (PRECISION,)),
}
ERRORS = (TypeError, ValueError, IndexError, RuntimeError, OverflowError, SystemError)


def assigned(a, key, values):
    a = a[...]
    a[key] = values
    return a


def updated(name, a, key, values):
    return getattr(a.at[key], name)(values)


def updated_in_numpy(name, a, key, values):
    """MLX's meaning, with each slot rounded once."""
    values = to_mx(values) if isinstance(values, np.ndarray) else getattr(values, "array", values)
    if not isinstance(values, mx.array):
        values = mx.where(True, values, to_mx(np.zeros((), a.dtype)))
    inverse = {"subtract": mx.negative, "divide": mx.reciprocal}.get(name, lambda x: x)
    values, wide = to_np(inverse(values).astype(mx_dtype(a.dtype))), widen(a).copy()
    fold = getattr(np, {"subtract": "add", "divide": "multiply"}.get(name, name))
    with np.errstate(all="ignore"):
        fold.at(wide, key, np.broadcast_to(widen(values), wide[key].shape))
        return wide.astype(a.dtype)


def run(name, call, operands):
    def as_given(x):
        return x.array if isinstance(x, Typed) else mx_dtype(x) if isinstance(x, np.dtype) else x

    function = {"getitem": lambda a, key: a[key], "setitem": assigned}.get(name)
    if name in UPDATES:
        function = partial(updated, name)
    call = call.with_arrays(operands).map(as_given)
    return leaves((function or getattr(mx, name))(*call.args, **call.kwargs))


def results(name, call, evaluates=True):
    """The results in NumPy, or the error."""
    try:
        outputs = run(name, call, map(to_mx, call.arrays))
        return [to_np(x) for x in outputs] if evaluates else outputs
    except ERRORS as error:
        return error


def gradients(name, call):
    """Those of the float operands, or the error. Entries in a fixed order weigh differently."""
    operands = [to_mx(x) for x in call.arrays]
    floats = [i for i, x in enumerate(operands) if x.dtype == mx.float32]

    def loss(*moved):
        given = dict(enumerate(operands)) | dict(zip(floats, moved, strict=True))
        y = run(name, call, given.values())[0].astype(mx.float32)
        weights = 1 if name in PARTITIONS else mx.array(np.arange(1, y.size + 1).reshape(y.shape))
        return (y * weights).sum()

    try:
        return [to_np(x) for x in mx.vjp(loss, [operands[i] for i in floats], [mx.array(1.0)])[1]]
    except ERRORS as error:
        return error


def are_equal(ours, stock):
    return all(
        x.dtype == y.dtype and np.array_equal(widen(x), widen(y), equal_nan=is_inexact(x.dtype))
        for x, y in zip(ours, stock, strict=True)
    )


def is_misread_by_mlx(name, call):
    """Whether a list in the key stands beside a slice past an end, or before `..., None`, or a
    plain write has a negative integer after a None.
    """
    key = call.args[1] if name in ("getitem", *WRITES) else None
    if not isinstance(key, tuple):
        return False
    if not any(isinstance(x, list | np.ndarray) for x in key):
        after_none = key[key.index(None) :] if None in key and name in WRITES else ()
        return any(isinstance(x, int | np.integer) and x < 0 for x in after_none)
    if name in WRITES and len(key) == 3 and key[1] is ... and key[2] is None:
        return True
    return any(x in (slice(1, 9), slice(-9, None)) for x in key if isinstance(x, slice))


def assert_as_in_numpy(name, call, ours):
    a, key, *values = call.args
    try:
        if name in UPDATES:
            wanted = updated_in_numpy(name, *call.args)
        else:
            wanted = assigned(a.copy(), key, *values) if values else a[key]
    except (ValueError, IndexError):
        assert isinstance(ours, ValueError)
    else:
        assert are_equal(ours, [wanted])


def after_an_error(ours, stock):
    if not isinstance(ours, Exception):
        return MORE_CALLS
    # A SystemError is a fault inside MLX's bindings, which no program relies on.
    assert isinstance(ours, type(stock)) or isinstance(stock, SystemError), (ours, stock)
    return None


def sides(name, call, output):
    """What `topk` and `argpartition` promise: the pivot, and what lies on each side of it."""
    axis = call.kwargs.get("axis", call.args[2] if len(call.args) > 2 else -1) or 0
    pivot = 0 if name == "topk" else call.args[1] % output.shape[axis]
    if name == "argpartition" and np.isnan(widen(call.args[0])).sum() > 1:
        # MLX's CPU kernel has no rule for ties between NaNs.
        output = np.take_along_axis(call.args[0], output, axis)
    return [np.sort(part, axis) for part in np.split(widen(output), [pivot, pivot + 1], axis)]


def changed_values(name, call, ours, stock):
    """The improvement that explains other values. Ours must then be the right ones."""
    if name in PARTITIONS:
        assert are_equal(sides(name, call, ours[0]), sides(name, call, stock[0]))
        return OPEN_ORDERS
    if name == "where":
        assert ours[0].dtype == np.int64 and call.args[2] in ours[0] and call.args[2] > 2**31
    elif name in UPDATES:
        assert_as_in_numpy(name, call, ours)
    elif name == "setitem":
        assert ours[0].dtype == bool and ours[0][0] == bool(call.args[2])
    elif name == "arange" and not is_inexact(ours[0].dtype):
        assert ours[0].tolist() == list(range(*call.args)) and call.args[0] > 2**53
    else:
        assert (ours[0].shape, ours[0].dtype) == (stock[0].shape, stock[0].dtype)
        assert is_inexact(ours[0].dtype) or call.args[0].dtype != call.args[1].dtype
        if name == "arange":
            call = Call(*call.args[:3], dtype=ours[0].dtype)
        assert_matches(BY_NAME[name], call, ours)
    return PRECISION


def changed_gradients(name, call):
    a = call.args[0] if call.args else None
    is_plain = isinstance(a, np.ndarray) and a.dtype == FLOAT32 and np.isfinite(a).all()
    if not (
        is_plain and 0 < a.size < 1000 and name not in ("argsort", "argpartition", "searchsorted")
    ):
        return None
    with mi.patch():
        ours = gradients(name, call)
    stock = gradients(name, call)
    if isinstance(stock, Exception):
        return after_an_error(ours, stock)
    if all(np.allclose(x, y, rtol=1e-4) for x, y in zip(ours, stock, strict=True)):
        return None
    if name in SCANS:
        assert not is_inexact(call.kwargs["dtype"]) and not ours[0].any()
    elif name in UPDATES:
        # MLX is right once the slices are spelled out as positions.
        _, key, values = call.args
        assert name in ("maximum", "minimum") and isinstance(key, tuple)
        positions = np.arange(a.size, dtype=np.int32).reshape(a.shape)[key]
        wanted = gradients(name, Call(a.ravel(), positions, values))
        assert are_equal([x.ravel() for x in ours], [x.ravel() for x in wanted])
    else:
        # Only values that a duplicate overwrites get less.
        assert are_equal(ours[:1], stock[:1]) and (ours[1] <= stock[1]).all()
    return GRADIENTS


def difference(name, call):
    """None, or the improvement that explains how the patch changes this call."""
    with mi.patch():
        ours = results(name, call)
    if is_misread_by_mlx(name, call):
        assert_as_in_numpy(name, call, ours)
        return SLICES
    is_out_of_bounds = isinstance(ours, IndexError) and "out of bounds for" in str(ours)
    # MLX would read or write outside the array.
    stock = results(name, call, evaluates=not is_out_of_bounds)
    if isinstance(stock, Exception):
        return after_an_error(ours, stock)
    if is_out_of_bounds:
        return BOUNDS
    assert not isinstance(ours, Exception), ours
    if are_equal(ours, stock):
        return changed_gradients(name, call)
    return changed_values(name, call, ours, stock)


@pytest.mark.parametrize("name", ALLOWED)
def test_the_patch_differs_only_as_the_manual_says(name):
    if name == "unique" and not hasattr(mx, name):
        pytest.skip("this MLX has no unique")
    calls = op_calls if name in CALLS else update_calls if name in UPDATES else subscript_calls
    same = 0
    with mx.stream(mx.cpu):
        for call in filter(partial(can_stock_judge, name), calls(name)):
            try:
                found = difference(name, call)
                assert found in (None, MORE_CALLS, *ALLOWED[name])
            except Exception as error:
                error.add_note(f"in {name}{call}")
                raise
            same += found is None
    assert same > 250


def test_every_patched_name_is_compared():
    stock = dict(vars(mx))
    with mi.patch():
        patched = {name for name, function in vars(mx).items() if function is not stock[name]}
    assert patched - set(ALLOWED) == {"cumulative_sum", "cumulative_prod", "export_function"}


@pytest.mark.checkout
def test_the_manual_lists_these_improvements():
    manual = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    section = manual.split("### What changes")[1].split("###")[0]
    assert tuple(re.findall(r"^\| \*\*(.+?)\*\*", section, re.MULTILINE)) == IMPROVEMENTS
