"""Recurrences beyond a single fold: Mamba's selective scan, and a scan by any function."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from mlx_indexing._arguments import axis_of, check_broadcasts
from mlx_indexing._composition import with_rank
from mlx_indexing._conversion import as_array, cast
from mlx_indexing._native import ext
from mlx_indexing._types import INEXACT, ArrayLike, Stream
from mlx_indexing.ops._keys import WHOLE, within
from mlx_indexing.ops.indexing import getitem, setitem, write_slices

_STATE_WIDENERS = (mx.complex64, mx.float64)


def selective_scan(
    x: ArrayLike,
    delta: ArrayLike,
    A: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    D: ArrayLike | None = None,
    *,
    initial: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    stream: Stream = None,
) -> tuple[mx.array, mx.array]:
    """Mamba's recurrence, without an array of all its states.

    For each channel, `h[t] = exp(delta[t] * A) * h[t-1] + delta[t] * B[t] * x[t]` and
    `y[t] = C[t] . h[t] + D * x[t]`. Each operand may have a dtype of its own. The gradient
    recomputes the states by chunks; `jvp`, second derivatives and complex operands hold them all.

    Args:
        x: The input, `[batch, time, channels]`.
        delta: The step sizes, after any softplus. They broadcast to `x`.
        A: The decay rates, usually negative. They broadcast to `[channels, state]`.
        B: `[batch, time, state]`, or `[batch, time, groups, state]` where each group serves
            `channels / groups` neighbouring channels. The batch or time may have size 1.
        C: As `B`.
        D: The weight of the skip connection. It broadcasts to `[channels]`.
        initial: The state before the first step, by default 0. It broadcasts to
            `[batch, channels, state]`.
        resets: True where a step starts from a state of 0, as at the start of a packed sequence.
            It broadcasts to `[batch, time]`.

    Returns:
        `y`, with the shape and dtype of `x`, and the last state, a float32
        `[batch, channels, state]`. An integer `x` gives float32. If any operand is complex64 or
        float64, so are both results.

    >>> x, ones = mx.array([[[4.0], [0.0], [1.0]]]), mx.ones((1, 3, 1))
    >>> y, state = mi.selective_scan(x, 1.0, np.log(0.5), ones, ones)
    >>> y.round(3).tolist(), state.shape
    ([[[4.0], [2.0], [2.0]]], (1, 1, 1))
    """
    op = "selective_scan"
    given = {"x": x, "delta": delta, "A": A, "B": B, "C": C, "D": D, "initial": initial}
    floats = _as_floats(
        op, {k: v for k, v in given.items() if v is not None or k not in ("D", "initial")}, stream
    )
    x = floats["x"]
    if x.ndim != 3:
        raise ValueError(f"[{op}] x must be [batch, time, channels], but has shape {x.shape}")
    batch, time, channels = x.shape
    B, C = (_grouped(op, name, floats[name], x, stream) for name in "BC")
    groups, state = max(B.shape[2], C.shape[2]), B.shape[3]
    if C.shape[3] != state or min(B.shape[2], C.shape[2]) not in (1, groups):
        raise ValueError(
            f"[{op}] B and C must agree in their groups and state, but have shapes "
            f"{floats['B'].shape} and {floats['C'].shape}"
        )

    def fitted(name: str, operand: mx.array, *shape: int) -> mx.array:
        if operand.shape == shape:
            return operand
        check_broadcasts(op, name, operand.shape, shape)
        return with_rank(operand, len(shape), stream)

    y, last = ext.selective_scan(
        op,
        x,
        fitted("delta", floats["delta"], batch, time, channels),
        fitted("A", floats["A"], channels, state),
        B,
        C,
        D=None if D is None else fitted("D", floats["D"], channels),
        initial=None
        if initial is None
        else fitted("initial", floats["initial"], batch, channels, state),
        resets=None if resets is None else fitted("resets", as_array(op, resets), batch, time),
        stream=stream,
    )
    return y, last


def _as_floats(op: str, given: dict[str, Any], stream: Stream) -> dict[str, mx.array]:
    """The kernels read each operand in its own dtype, unless one widens the state."""
    arrays = {name: as_array(op, value) for name, value in given.items()}
    dtypes = {array.dtype for array in arrays.values()}
    for dtype in _STATE_WIDENERS:
        if dtype in dtypes:
            return {name: cast(op, value, dtype, stream) for name, value in given.items()}
    return {
        name: array if array.dtype in INEXACT else array.astype(mx.float32, stream=stream)
        for name, array in arrays.items()
    }


def _grouped(op: str, name: str, projection: mx.array, x: mx.array, stream: Stream) -> mx.array:
    """B or C as `[batch, time, groups, state]`."""
    shape, (batch, time, channels) = projection.shape, x.shape
    if len(shape) not in (3, 4) or shape[0] not in (1, batch) or shape[1] not in (1, time):
        raise ValueError(
            f"[{op}] {name} must be [{batch}, {time}, state] or [{batch}, {time}, groups, state] "
            f"for x of shape {x.shape}, but has shape {shape}"
        )
    if len(shape) == 3:
        return mx.expand_dims(projection, 2, stream=stream)
    if shape[2] == 0 or channels % shape[2]:
        raise ValueError(
            f"[{op}] the {shape[2]} groups of {name} do not divide {channels} channels"
        )
    return projection


def associative_scan(
    fn: Callable[[Any, Any], Any],
    elems: Any,
    axis: int = 0,
    *,
    reverse: bool = False,
    stream: Stream = None,
) -> Any:
    """The running fold by any associative function, as `jax.lax.associative_scan` gives it.

    For `n` elements it calls `fn` at most `2 * log2(n)` times, on fewer than `2 * n` pairs in all.
    It is composed of MLX's ops and rounds as `fn` does. The ops that have a kernel, such as
    `cumsum` and `linear_scan`, are faster.

    Args:
        fn: Combines two trees of the form of `elems` into a third, for all places along `axis` at
            once. Its first argument is the one that comes first in the scan.
        elems: An array, or tuples, lists and dicts of arrays of one length along `axis`. A list of
            numbers counts as an array.
        axis: The axis to scan. A negative one counts from the end of the first array.
        reverse: Whether to run from the last element to the first.

    Returns:
        A tree of the form of `elems`, in which entry `i` folds the elements up to and with `i`.

    >>> mi.associative_scan(mx.maximum, [1, 3, 2]).tolist()
    [1, 3, 3]
    >>> compose = lambda f, g: (f[0] * g[0], g[0] * f[1] + g[1])
    >>> mi.associative_scan(compose, (mx.full(3, 0.5), mx.array([4.0, 0.0, 1.0])))[1].tolist()
    [4.0, 2.0, 2.0]
    """
    op = "associative_scan"
    if not callable(fn):
        raise TypeError(f"[{op}] fn must be callable, but is {fn!r}")
    tree = tree_map(
        lambda leaf: leaf if leaf is None else as_array(op, leaf), elems, is_leaf=_is_numbers
    )
    leaves = _leaves_like(tree, tree)
    if not leaves:
        raise ValueError(f"[{op}] elems holds no array")
    axis = axis_of(op, axis, leaves[0])
    if any(leaf.shape[axis : axis + 1] != (leaves[0].shape[axis],) for leaf in leaves):
        shapes = ", ".join(str(leaf.shape) for leaf in leaves)
        raise ValueError(f"[{op}] the shapes {shapes} differ in length along axis {axis}")

    is_flat = type(tree) is tuple and all(isinstance(leaf, mx.array) for leaf in tree)

    def as_tree(arrays: list[mx.array]) -> Any:
        if is_flat:
            return tuple(arrays)
        supply = iter(arrays)
        return tree_map(lambda leaf: leaf if leaf is None else next(supply), tree)

    def combine(earlier: list[mx.array], later: list[mx.array]) -> list[mx.array]:
        results = _leaves_like(tree, fn(as_tree(earlier), as_tree(later)))
        if [getattr(result, "shape", None) for result in results] != [a.shape for a in earlier]:
            raise ValueError(
                f"[{op}] fn must return a tree of the form and shapes of its arguments"
            )
        return [as_array(op, result) for result in results]

    def directed(arrays: list[mx.array]) -> list[mx.array]:
        return _sliced(arrays, axis, np.s_[::-1]) if reverse else arrays

    # The graph depends on the length, so a shapeless compilation must not replay it on another.
    leaves = [ext.fix_shape(op, leaf, stream=stream) for leaf in leaves]
    with mx.stream(stream or mx.default_device()):
        return as_tree(directed(_scanned(combine, directed(leaves), axis)))


def _is_numbers(node: Any) -> bool:
    """Whether it is a list that is written as an array is."""
    return isinstance(node, list) and all(
        isinstance(item, int | float | complex) or _is_numbers(item) for item in node
    )


def _leaves_like(model: Any, tree: Any) -> list[Any]:
    """The leaves of `tree` in the order of `model`'s, and None wherever their forms differ."""
    if isinstance(model, mx.array):
        return [tree]
    if isinstance(model, dict):
        fits = isinstance(tree, dict) and tree.keys() == model.keys()
        pairs = [(model[key], tree[key]) for key in model] if fits else None
    elif isinstance(model, list | tuple):
        fits = isinstance(tree, list | tuple) and len(tree) == len(model)
        pairs = list(zip(model, tree, strict=True)) if fits else None
    else:
        return []
    return [None] if pairs is None else [leaf for pair in pairs for leaf in _leaves_like(*pair)]


def _key(array: mx.array, axis: int, places: slice) -> tuple[Any, ...]:
    """Shapeless compilation cannot replay MLX's slices, so it gets an index array."""
    length = array.shape[axis]
    if ext.is_tracing_shapeless():
        return (*(WHOLE,) * axis, np.arange(length)[places])
    return (*(WHOLE,) * axis, within("associative_scan", places, length))


# These two skip the parsing of a key of slices, which would take most of a small scan's time.
def _sliced(arrays: list[mx.array], axis: int, places: slice) -> list[mx.array]:
    key = _key(arrays[0], axis, places)
    return [a[key] if type(key[-1]) is slice else getitem(a, key) for a in arrays]


def _replaced(
    arrays: list[mx.array], axis: int, places: slice, values: list[mx.array]
) -> list[mx.array]:
    key = _key(arrays[0], axis, places)
    write = write_slices if type(key[-1]) is slice else setitem
    results = []
    for array, new in zip(arrays, values, strict=True):
        if array.dtype != new.dtype:
            dtype = mx.result_type(array, new)
            array, new = array.astype(dtype), new.astype(dtype)
        results.append(write(array, key, new))
    return results


def _scanned(
    combine: Callable[[list[mx.array], list[mx.array]], list[mx.array]],
    elements: list[mx.array],
    axis: int,
) -> list[mx.array]:
    """A scan of neighbouring pairs gives the odd places, and one more step from each the even."""
    length = elements[0].shape[axis]
    if length < 2:
        return elements
    pairs = combine(_sliced(elements, axis, np.s_[:-1:2]), _sliced(elements, axis, np.s_[1::2]))
    odd = _scanned(combine, pairs, axis)
    results = _replaced(elements, axis, np.s_[1::2], odd)
    if length == 2:
        return results
    before_even = _sliced(odd, axis, np.s_[: (length - 1) // 2])
    even = combine(before_even, _sliced(elements, axis, np.s_[2::2]))
    return _replaced(results, axis, np.s_[2::2], even)
