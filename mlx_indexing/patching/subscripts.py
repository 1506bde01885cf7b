"""`a[key]`, `a[key] = values` and `a.at[key]` as the patch presents them.

A plain key holds only slices, None, Ellipsis and integers. Once its integers are checked it keeps
MLX's own path, so that views stay views.
"""

import contextlib
import functools
import operator
from collections.abc import Iterable
from typing import Any, NoReturn, Protocol

import mlx.core as mx
import numpy as np

from mlx_indexing._arguments import bounds_of
from mlx_indexing._conversion import as_array
from mlx_indexing._types import INEXACT, Mode, Reduce
from mlx_indexing.ops._index_maps import TooManyAxesError
from mlx_indexing.ops._keys import Rules, read_key
from mlx_indexing.ops.indexing import read, write
from mlx_indexing.patching.like_mlx import (
    MLX_REFUSALS,
    REFUSALS,
    Function,
    after_refusal,
    checked_if_empty,
    raise_also_as,
    stock_getitem,
    stock_where,
)

_ARRAY_KEYS = (mx.array, list, np.ndarray, bool)

# Looking up a member of an enum takes as long as a call.
_READ, _WRITE = Rules.MLX_READ, Rules.MLX_WRITE

_stock_setitem = mx.array.__setitem__
_stock_at = vars(mx.array)["at"].__get__


class ThreadState(Protocol):
    exporting: bool


def _is_plain_and_inside(a: mx.array, key: Any) -> bool:
    """Every subscript of a patched program pays for this, so it makes few calls."""
    if type(key) is slice or key is Ellipsis:
        return True
    if type(key) is mx.array:
        return False
    entries: Iterable[Any] = key if isinstance(key, tuple) else (key,)
    for entry in entries:
        if type(entry) is not slice and entry is not Ellipsis and entry is not None:
            break
    else:
        return True
    # The entries after an Ellipsis are visited in a second round, from the end.
    axis, step = 0, 1
    while True:
        for entry in entries:
            if type(entry) is slice:
                axis += step
            elif entry is Ellipsis:
                break
            elif entry is not None:
                if type(entry) is not int and isinstance(entry, _ARRAY_KEYS):
                    return False
                try:
                    size = a.shape[axis]
                    if not -size <= operator.index(entry) < size:
                        return False
                except IndexError:
                    return False
                except TypeError:
                    pass  # MLX refuses it, unless the key has arrays too
                axis += step
        else:
            return True
        if step < 0:
            return True
        entries, axis, step = reversed(key), -1, -1


def _for_mlx_to_write(op: str, a: mx.array, key: Any) -> Any:
    """Spells out a plain key's negative integers, which MLX counts on the wrong axis after None."""
    follows_none = False
    for entry in key if isinstance(key, tuple) else ():
        if entry is None:
            follows_none = True
        elif follows_none and isinstance(entry, int | np.integer) and entry < 0:
            try:
                placed = [pair for pair in read_key(op, a.shape, key) if pair[1] is not Ellipsis]
            except REFUSALS:
                break  # MLX refuses it too
            return tuple(x % a.shape[axis] if isinstance(x, int) else x for axis, x in placed)
    return key


def _entries(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _has_array_bounds(key: Any) -> bool:
    return any(
        isinstance(bound, mx.array)
        for entry in _entries(key)
        if isinstance(entry, slice)
        for bound in (entry.start, entry.stop, entry.step)
    )


def _refuse_key(error: Exception, a: mx.array, key: Any) -> NoReturn:
    """MLX's errors for keys are ValueErrors. It is not asked, because some bad keys crash it."""
    # MLX finds some plain integers out of bounds, and never an array's.
    has_arrays = any(isinstance(entry, _ARRAY_KEYS) for entry in _entries(key))
    is_unknown_to_mlx = type(error) is IndexError and a.size and has_arrays
    raise_also_as(error, IndexError if is_unknown_to_mlx else ValueError)


def _converted_by_mlx(values: Any, dtype: mx.Dtype) -> mx.array:
    # This op converts its operand as MLX's assignments and updates do.
    converted: mx.array = stock_where(True, values, mx.array(0, dtype))
    return converted


def _operand(op: str, values: Any, dtype: mx.Dtype) -> mx.array:
    """`values` as an array. MLX wraps some that do not fit, such as -1 for uint64."""
    try:
        return as_array(op, values, dtype)
    except REFUSALS as error:
        stock = functools.partial(_converted_by_mlx, values, dtype)
        converted: mx.array = after_refusal(error, stock, is_indexed=False)
        return converted


def _term(op: str, value: Any, dtype: mx.Dtype) -> mx.array:
    """As `_operand`, but a number of a higher kind keeps it, as 0.5 does beside integers."""
    if dtype not in INEXACT and (dtype == mx.bool_ or type(value) is not int):
        with contextlib.suppress(*MLX_REFUSALS):
            return _converted_by_mlx(value, dtype)
    return _operand(op, value, dtype)


def _written(
    op: str, a: mx.array, key: Any, values: mx.array, mode: Mode, reduce: Reduce | None = None
) -> mx.array | None:
    """The array after a write, or None if the key is beyond our limits."""
    try:
        return checked_if_empty(a, write(op, a, key, values, mode, True, _WRITE, reduce))
    except TooManyAxesError:
        return None
    except REFUSALS as error:
        _refuse_key(error, a, key)


_NO_KEY = object()


class ArrayAt:
    """`a.at`, and `a.at[key]`."""

    __slots__ = ("_array", "_key", "_mode")
    # MLX's class cannot be made from Python, so `isinstance` is answered this way.
    __class__ = mx.ArrayAt  # type: ignore[assignment]

    def __init__(self, array: mx.array, mode: Mode, key: Any = _NO_KEY) -> None:
        self._array, self._mode, self._key = array, mode, key

    def __getitem__(self, key: Any) -> "ArrayAt":
        return ArrayAt(self._array, self._mode, key)

    def add(self, value: Any) -> mx.array:
        return self._updated("at.add", value, "sum")

    def subtract(self, value: Any) -> mx.array:
        return self._updated("at.subtract", value, "sum", mx.negative)

    def multiply(self, value: Any) -> mx.array:
        return self._updated("at.multiply", value, "prod")

    def divide(self, value: Any) -> mx.array:
        return self._updated("at.divide", value, "prod", mx.reciprocal)

    def maximum(self, value: Any) -> mx.array:
        return self._updated("at.maximum", value, "max")

    def minimum(self, value: Any) -> mx.array:
        return self._updated("at.minimum", value, "min")

    def _updated(
        self, op: str, value: Any, reduce: Reduce, inverse: Function | None = None
    ) -> mx.array:
        """As in MLX, an `inverse` is taken before the value is cast to the array's dtype."""
        a, key = self._array, self._key
        if key is _NO_KEY:
            raise ValueError(f"[{op}] needs a key, as in a.at[0].{op.removeprefix('at.')}(4)")
        if _is_plain_and_inside(a, key) and not _has_array_bounds(key):
            key = _for_mlx_to_write(op, a, key)
        else:
            dtype = a.dtype
            terms = value if isinstance(value, mx.array) else _term(op, value, dtype)
            terms = inverse(terms) if inverse else terms
            terms = terms if terms.dtype == dtype else terms.astype(dtype)
            if (result := _written(op, a, key, terms, self._mode, reduce)) is not None:
                return result
        stock: mx.array = getattr(_stock_at(a)[key], op.removeprefix("at."))(value)
        return stock


def members(mode: Mode, thread: ThreadState) -> dict[str, Any]:
    """What replaces the subscripts of `mx.array`, by name."""
    bounds = bounds_of("patch", mode, wrap_negative=True)

    def getitem(a: mx.array, key: Any) -> mx.array:
        if _is_plain_and_inside(a, key) or thread.exporting:
            try:
                return stock_getitem(a, key)
            except ValueError:
                if thread.exporting or not _has_array_bounds(key):
                    raise
        try:
            return checked_if_empty(a, read(a, key, bounds, 0, _READ))
        except TooManyAxesError:
            return stock_getitem(a, key)
        except REFUSALS as error:
            _refuse_key(error, a, key)

    def setitem(a: mx.array, key: Any, values: Any) -> None:
        if _is_plain_and_inside(a, key):
            try:
                return _stock_setitem(a, _for_mlx_to_write("setitem", a, key), values)
            except ValueError:
                if not _has_array_bounds(key):
                    raise
        elif thread.exporting:
            return _stock_setitem(a, key, values)
        if not isinstance(values, mx.array):
            values = _operand("setitem", values, a.dtype)
        result = _written("setitem", a, key, values, mode)
        if result is None:
            return _stock_setitem(a, key, values)
        # Assigning to the Ellipsis makes `a` the new array, with no copy.
        return _stock_setitem(a, ..., result)

    def at(a: mx.array) -> Any:
        # As in MLX, a later assignment to `a` does not change what is updated.
        return _stock_at(a) if thread.exporting else ArrayAt(stock_getitem(a, ...), mode)

    return {"__getitem__": getitem, "__setitem__": setitem, "at": property(at)}
