"""Our ops as the patch presents them: where they and MLX's differ harmlessly, MLX's way holds."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import mlx.core as mx

import mlx_indexing as mi
from mlx_indexing._arguments import as_int, axis_of
from mlx_indexing._installed_mlx import release_of
from mlx_indexing._native import INSTALLED_MLX, ext
from mlx_indexing._tracing import may_change_shape
from mlx_indexing._types import Mode, Stream
from mlx_indexing.ops._index_maps import TooManyAxesError
from mlx_indexing.ops._keys import WHOLE
from mlx_indexing.ops.ordering import with_axis

Function = Callable[..., Any]

SCANS = ("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp")
REFUSALS = (TypeError, ValueError, IndexError)
MLX_REFUSALS = (*REFUSALS, RuntimeError, OverflowError)
_MLX_OPERANDS = (mx.array, float, int, complex, list, tuple)
# Up to this many elements, a sort and a slice take less time than the four ops of a selection.
_MOST_SORTED_FOR_TOPK = 512
_FLATTENS_ALONG_AXIS_BY_DEFAULT = release_of(INSTALLED_MLX.version) < (0, 32, 3)

stock_getitem = mx.array.__getitem__
_stock_arange: Function = mx.arange
_stock_take: Function = mx.take
stock_where: Function = mx.where


@functools.cache
def _both(ours: type, stock: type) -> type:
    # A class made here cannot be found by name, so it is pickled as MLX's error.
    return type(ours.__name__, (stock, ours), {"__reduce__": lambda self: (stock, self.args)})


def raise_also_as(error: Exception, stock: type[Exception]) -> NoReturn:
    """Raises `error` so that an `except` clause written for MLX's error catches it too."""
    if isinstance(error, stock):
        raise error from None
    kinds: tuple[type, type] = type(error), stock
    raise _both(*kinds)(*error.args).with_traceback(error.__traceback__) from None


def after_refusal(error: Exception, stock: Callable[[], Any], is_indexed: bool) -> Any:
    """What becomes of a call that our op has refused: MLX's result, or an error like MLX's."""
    try:
        result = stock()
    except MLX_REFUSALS as refusal:
        raise_also_as(error, type(refusal))
    if not is_indexed or isinstance(error, TooManyAxesError):
        return result
    if result.size == 0 and not isinstance(error, IndexError):
        # MLX lets any shapes meet an empty array, and touches no memory then.
        return result
    # MLX finds indices that are not integers only when it evaluates, with a RuntimeError.
    raise_also_as(error, RuntimeError if isinstance(error, TypeError) else type(error))


def checked_if_empty(a: Any, result: mx.array) -> mx.array:
    """MLX refuses an index into an empty axis during the call, also a lazy one."""
    if isinstance(a, mx.array) and a.size == 0 and not ext.is_tracer(result):
        mx.eval(result)
    return result


def _take(a: Any, indices: Any, axis: Any = None, **options: Any) -> mx.array:
    if type(indices) is int and type(axis) is int and isinstance(a, mx.array) and a.size:
        size = a.shape[axis_of("take", axis, a)]
        is_plain = options.keys() <= {"mode", "stream"} and not may_change_shape(a)
        if is_plain and -size <= indices < size:
            # MLX gives a view.
            view: mx.array = _stock_take(a, indices % size, axis, stream=options.get("stream"))
            return view
    result = mi.take(a, indices, axis, **options) if options else mi.take(a, indices, axis)
    return checked_if_empty(a, result)


def _take_along_flattened(a: Any, indices: Any, axis: Any = None, **options: Any) -> mx.array:
    return mi.take_along_axis(a, indices, axis, **options)


def _flipped(op: str, a: mx.array, axis: int, stream: Stream) -> mx.array:
    if not may_change_shape(a):
        # Before MLX 0.32.4, flipping a single element loses its gradient.
        return mx.flip(a, axis, stream=stream) if a.shape[axis] > 1 else a
    # MLX's slices cannot be compiled without shapes.
    positions = mx.flatten(ext.iota(op, a, dims=1 << axis, stream=stream), stream=stream)
    return mi.take(a, mx.subtract(-1, positions, stream=stream), axis, stream=stream)


def _topk(a: Any, k: int, axis: int | None = -1, *, stream: Stream = None) -> mx.array:
    """The end of a stable ascending sort, so `[..., 0]` is the k-th largest, as in MLX."""
    op = "topk"
    a, axis = with_axis(op, a, axis, stream)
    k, length = as_int(op, "k", k), a.shape[axis]
    if not may_change_shape(a):
        if k == length:
            return stock_getitem(a, ...)
        if stream is None and 0 < k < length and a.size <= _MOST_SORTED_FOR_TOPK:
            end = (WHOLE,) * axis + (slice(length - k, None),)
            return stock_getitem(mi.sort(a, axis), end)
    largest = mi.topk(_flipped(op, a, axis, stream), k, axis, stream=stream)
    return _flipped(op, largest, axis, stream)


def _where(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 3 and not (
        isinstance(args[1], _MLX_OPERANDS) and isinstance(args[2], _MLX_OPERANDS)
    ):
        # MLX truncates NumPy's floats beside an integer array, where ours promotes.
        with contextlib.suppress(*REFUSALS, RuntimeError):
            return stock_where(*args, **kwargs)
    return mi.where(*args, **kwargs)


def _arange(*args: Any, **kwargs: Any) -> mx.array:
    if "start" in kwargs and "stop" not in kwargs:
        raise TypeError("[arange] start= needs a stop")
    return mi.arange(*args, **kwargs)


def indexed_ops(mode: Mode) -> dict[str, Function]:
    """The ops that check indices, by their names in MLX."""
    ops: dict[str, Function] = {
        "take": _take,
        "take_along_axis": (
            _take_along_flattened if _FLATTENS_ALONG_AXIS_BY_DEFAULT else mi.take_along_axis
        ),
        "put_along_axis": mi.put_along_axis,
    }
    if mode == "raise":  # the default, and quicker not to pass
        return ops
    return {name: functools.partial(op, mode=mode) for name, op in ops.items()}


def other_ops() -> dict[str, Function]:
    orders = ("sort", "argsort", "partition", "argpartition")
    same = (*SCANS, *orders, "unique", "repeat", "searchsorted")
    ops: dict[str, Function] = {name: getattr(mi, name) for name in same}
    ops |= {"cumulative_sum": mi.cumsum, "cumulative_prod": mi.cumprod}
    return ops | {"topk": _topk, "where": _where, "arange": _arange}
