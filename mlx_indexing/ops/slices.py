"""Writing a slice whose start may be an array."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_indexing._arguments import as_int, axis_of, bounds_of
from mlx_indexing._composition import widened
from mlx_indexing._conversion import as_array, as_indices
from mlx_indexing._native import ext
from mlx_indexing._tracing import may_change_shape
from mlx_indexing._types import MAX_SIZE, ArrayLike, Mode, Stream
from mlx_indexing.ops._index_maps import positions_map
from mlx_indexing.ops.scatter import scatter

# No axis is this long, and a position up to it leaves room for any sum in an int64.
_FAR = 2**61
# Up to this length, MLX makes an array of a list sooner than of NumPy's.
_LONGEST_LIST = 16


def _resolved(
    first: Any,
    end: int,
    period: int | None,
    smaller: Callable[..., Any],
    larger: Callable[..., Any],
) -> Any:
    """A slice's first position, from an int or an array and that type's min and max.

    It is taken modulo `period`, if there is one, and `end` is added if it is negative.
    """
    first = smaller(first % period if period else first, _FAR)
    first = larger(first.astype(mx.int64) if isinstance(first, mx.array) else first, -_FAR)
    return first + (first < 0) * end


def slice_assign(
    a: ArrayLike,
    values: ArrayLike,
    start: ArrayLike,
    axis: int = 0,
    step: int = 1,
    *,
    mode: Mode = "raise",
    wrap_negative: bool = True,
    stream: Stream = None,
) -> mx.array:
    """`a` with `values` written along `axis`, at positions `start + i * step`.

    Args:
        a: The array to update.
        values: They broadcast to the shape of `a`, but for `axis`, where their size is the slice's
            length.
        start: One integer, or one for each entry of axis 0, as a batched KV cache needs. It may be
            a lazy array.
        axis: The axis of the slice.
        step: The distance between its positions.
        mode: What a position outside the axis does, as in `index_put`.
        wrap_negative: Whether a negative `start` counts from the end.

    Returns:
        An array with the shape and dtype of `a`.

    >>> mi.slice_assign(mx.zeros((2, 3), mx.int32), [[1, 2], [3, 4]], [0, 1], axis=1).tolist()
    [[1, 2, 0], [0, 3, 4]]
    """
    op = "slice_assign"
    a, step = as_array(op, a), as_int(op, "step", step)
    is_number = type(start) is int and abs(start) <= _FAR
    starts: Any = start if is_number else as_indices(op, start, "starts")
    per_row = not is_number and starts.ndim > 0
    axis, bounds = axis_of(op, axis, a), bounds_of(op, mode, wrap_negative=False)
    values = as_array(op, values, a.dtype)
    if may_change_shape(a) or may_change_shape(values):
        a, values = ext.fix_shape(op, a, stream=stream), ext.fix_shape(op, values, stream=stream)
    if not 0 < abs(step) <= MAX_SIZE:
        raise ValueError(f"[{op}] step must be non-zero and fit in 32 bits, but is {step}")
    if per_row and (axis == 0 or starts.shape not in ((1,), a.shape[:1])):
        raise ValueError(
            f"[{op}] start must be one integer or, unless axis is 0, one per row: "
            f"got shape {starts.shape} for axis {axis} of shape {a.shape}"
        )
    count = values.shape[axis - a.ndim] if values.ndim >= a.ndim - axis else 1
    size = a.shape[axis]

    end, period = (
        size if wrap_negative else 0,
        max(size, 1) if mode == "wrap" else None,
    )
    if not (is_number or ext.is_ready(starts)):
        with mx.stream(stream or mx.default_device()):
            wide = mx.expand_dims(mx.stop_gradient(starts).astype(widened(starts.dtype)), -1)
            first = _resolved(wide, end, period, mx.minimum, mx.maximum)
            indices = first + mx.array(np.arange(0, count * step, step))
    # Positions that are computed at once are also checked at once.
    elif per_row:
        firsts = [[_resolved(first, end, period, min, max)] for first in np.array(starts).tolist()]
        indices = mx.array(
            np.array(firsts, np.int64).reshape(-1, 1) + np.arange(0, count * step, step)
        )
    else:
        first = starts if is_number else starts.item()
        if not 0 <= first < size:
            first = _resolved(first, end, period, min, max)
        steps = first, first + count * step, step
        is_short = count <= _LONGEST_LIST
        indices = mx.array(list(range(*steps)) if is_short else np.arange(*steps), mx.int64)
    index_map = positions_map(a.ndim, axis, per_row)
    unique = mode not in ("clip", "wrap")
    return scatter(op, a, [indices], values, index_map, bounds, stream, unique=unique)
