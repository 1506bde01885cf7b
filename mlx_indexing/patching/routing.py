"""Routes MLX's own names through this package, and back."""

import functools
import os
import threading
import warnings
from typing import Any

import mlx.core as mx

from mlx_indexing._arguments import bounds_of
from mlx_indexing._native import ext
from mlx_indexing._types import Mode, Stream
from mlx_indexing.lm import adapter
from mlx_indexing.patching import like_mlx, subscripts
from mlx_indexing.patching.like_mlx import Function
from mlx_indexing.patching.on_gpu import LEFT_TO_MLX

_stock_export_function: Function = mx.export_function

# The patches in force, outermost first, and what the outermost one replaced.
_patches: list["Patch"] = []
_replaced: dict[tuple[object, str], Function] = {}
_lock = threading.RLock()


class _ThreadState(threading.local):
    exporting = False


_thread = _ThreadState()


def _exporting(export: Function) -> Function:
    """`export` with the patch lifted in its thread, since MLX cannot save our primitives."""

    def export_stock_ops(*args: Any, **kwargs: Any) -> Any:
        before, _thread.exporting = _thread.exporting, True
        try:
            return export(*args, **kwargs)
        finally:
            _thread.exporting = before

    return export_stock_ops


def _export_function(file_or_callback: Any, fun: Function, *args: Any, **kwargs: Any) -> None:
    try:
        _stock_export_function(file_or_callback, fun, *args, **kwargs)
    except ValueError as error:
        if "primitive" not in str(error) or not isinstance(file_or_callback, str | os.PathLike):
            raise
        # `fun` may hold arrays that our ops made earlier and nobody has evaluated, such as a
        # model's table of frequencies. One real call turns those into constants.
        inputs = {name: x for name, x in kwargs.items() if name not in ("shapeless", "metadata")}
        mx.eval(fun(*args, **inputs))
        _stock_export_function(file_or_callback, fun, *args, **kwargs)


def _without_gradient_if_whole(result: mx.array, stream: Stream) -> mx.array:
    """As from our ops, positions need no `stop_gradient`."""
    return mx.stop_gradient(result, stream=stream) if ext.holds_integers(result) else result


def _routed(owner: object, name: str, ours: Function, is_indexed: bool = False) -> Function:
    stock = _replaced.get((owner, name)) or getattr(owner, name)
    mlx_serves = LEFT_TO_MLX[name]
    # mx.compile fuses MLX's `where` with its neighbours, on a CPU too, and no extension's op.
    is_where = name == "where"

    @functools.wraps(stock)
    def route(*args: Any, **kwargs: Any) -> Any:
        if _thread.exporting:
            return stock(*args, **kwargs)
        if mlx_serves and (
            ext.is_on_gpu(kwargs.get("stream") if kwargs else None)
            or (is_where and ext.is_tracing())
        ):
            try:
                if mlx_serves(*args, **kwargs):
                    result = stock(*args, **kwargs)
                    if is_where or not ext.is_tracer(result):
                        return result
                    # Some of MLX's ops keep the shapes that they were traced with.
                    if not ext.is_tracing_shapeless():
                        return _without_gradient_if_whole(result, kwargs.get("stream"))
            except like_mlx.MLX_REFUSALS:
                pass  # Ours takes more calls, and explains the others.
        try:
            return ours(*args, **kwargs)
        except like_mlx.REFUSALS as error:
            return like_mlx.after_refusal(error, lambda: stock(*args, **kwargs), is_indexed)

    return route


def _replacements(mode: Mode) -> dict[tuple[object, str], Function]:
    indexed = like_mlx.indexed_ops(mode)
    # An older MLX lacks some of these.
    others = {name: op for name, op in like_mlx.other_ops().items() if hasattr(mx, name)}
    return {
        **{(mx, name): _routed(mx, name, op, is_indexed=True) for name, op in indexed.items()},
        **{(mx, name): _routed(mx, name, op) for name, op in others.items()},
        **{(mx.array, name): _routed(mx.array, name, others[name]) for name in like_mlx.SCANS},
        **{(mx.array, name): member for name, member in subscripts.members(mode, _thread).items()},
        (mx, "export_function"): _exporting(_export_function),
        (mx.FunctionExporter, "__call__"): _exporter_call,
    }


_exporter_call = _exporting(mx.FunctionExporter.__call__)


def _apply_innermost() -> None:
    functions = _replacements(_patches[-1].mode) if _patches else dict(_replaced)
    for (owner, name), function in functions.items():
        _replaced.setdefault((owner, name), vars(owner)[name])
        setattr(owner, name, function)
    if not _patches:
        _replaced.clear()
    if not any(each.mlx_lm for each in _patches):
        adapter.remove()


class Patch:
    """What `patch` returns. Leaving its `with` block restores what was there before it."""

    def __init__(self, mode: Mode, mlx_lm: bool) -> None:
        self.mode, self.mlx_lm = mode, mlx_lm

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        with _lock:
            if self in _patches:
                del _patches[_patches.index(self) :]
                _apply_innermost()


@functools.cache
def _warn_once_about_cuda() -> None:
    warnings.warn(
        "[patch] MLX's own ops stay in place, and unchecked: mlx_indexing has no kernels for MLX's "
        "CUDA build, and would move them to the CPU",
        RuntimeWarning,
        stacklevel=3,
    )


def patch(mode: Mode = "raise", *, mlx_lm: bool = False) -> Patch:
    """Routes `mlx.core`'s ops of the same names, `a[key]` and `a.at[key]` through this package.

    It takes effect at once, in every thread, and lasts until `unpatch()` or the end of a `with`
    block. On a GPU stream, a call keeps MLX's op unless ours is safer, more accurate or fewer
    dispatches. Where MLX runs on CUDA, it only warns.

    Args:
        mode: What an index out of bounds does, as in `take`.
        mlx_lm: Whether also to put this package inside mlx-lm: its samplers, batched step,
            speculative decoding, server and recurrent layers.

    Returns:
        A context manager. Leaving it restores what was there before.

    >>> a = mx.array([3, -1, 4])
    >>> with mi.patch():
    ...     a[a > 0].tolist()
    [3, 4]
    >>> with mi.patch(mode="clip"):
    ...     a[mx.array([7])].tolist()
    [4]
    """
    bounds_of("patch", mode, wrap_negative=True)
    if mx.cuda.is_available():
        _warn_once_about_cuda()
        return Patch(mode, mlx_lm)
    with _lock:
        if mlx_lm:
            adapter.install()
        _patches.append(Patch(mode, mlx_lm))
        _apply_innermost()
        return _patches[-1]


def unpatch() -> None:
    """Undoes every `patch`. It does nothing if there is none.

    >>> stock = mx.take
    >>> _ = mi.patch()
    >>> mi.unpatch()
    >>> mx.take is stock
    True
    """
    with _lock:
        _patches.clear()
        _apply_innermost()
