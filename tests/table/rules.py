"""The rules that the references share: bounds modes and reductions."""

import numpy as np

from tests.support.arrays import BOOL, is_inexact, widen

REDUCTIONS = ("sum", "prod", "min", "max", "mean")
COMBINE = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum, "mean": np.add}
SKIPPED = -1


class OutOfBounds(Exception):
    """Raised by a reference. Its arguments are phrases that the op's IndexError must hold."""


def resolve(indices, size, mode="raise", wrap_negative=True):
    """Positions on an axis of `size`, with SKIPPED for those to fill or drop."""
    indices = np.asarray(indices)
    flat = indices.ravel() if indices.dtype == object else widen(indices.ravel())
    inside = (flat >= (-size if wrap_negative else 0)) & (flat < size)
    wrapped = (flat % max(size, 1)).astype(np.int64)
    if inside.all() or (mode == "wrap" and size):
        positions = wrapped
    elif mode in ("fill", "drop"):
        positions = np.where(inside, wrapped, SKIPPED)
    elif mode == "clip" and size:
        positions = np.where(inside, wrapped, np.where(flat < 0, 0, size - 1))
    elif mode == "raise":
        first = np.argmin(inside)
        raise OutOfBounds(f"index {flat[first]} ", f"(at position {first})", f"with size {size}")
    else:
        raise OutOfBounds
    return positions.reshape(indices.shape)


def resolve_offsets(offsets, size, mode="raise"):
    clamped = np.array([min(max(offset, 0), size) for offset in offsets.tolist()])
    clamped = np.maximum.accumulate(clamped)
    if mode == "raise" and clamped.tolist() != offsets.tolist():
        raise OutOfBounds
    return clamped


def slots_of(shape):
    """Each element's flat position. Gathering from it tells where a scatter writes."""
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


def identity(reduce, dtype):
    if reduce not in ("min", "max"):
        return np.array({"prod": 1, "logaddexp": -np.inf}.get(reduce, 0), dtype)
    if dtype == BOOL:
        low, high = False, True
    elif dtype.kind == "c":
        low, high = complex(-np.inf, -np.inf), complex(np.inf, np.inf)
    elif is_inexact(dtype):
        low, high = -np.inf, np.inf
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array(high if reduce == "min" else low, dtype)


def update(a, slots, values, reduce=None, include_self=True):
    """`a` with `values` assigned to, or combined into, the flat positions `slots`."""
    slots, values = np.broadcast_arrays(slots, values)
    slots, values = slots[slots != SKIPPED], values[slots != SKIPPED]
    if reduce is None:
        out = a.flatten()
        out[slots] = values.astype(a.dtype)
        return out.reshape(a.shape)
    out = widen(a.flatten())
    if not include_self:
        out[slots] = widen(identity(reduce, a.dtype))
    COMBINE[reduce].at(out, slots, widen(values if is_inexact(a.dtype) else values.astype(a.dtype)))
    if reduce == "mean":
        counts = np.maximum(np.bincount(slots, minlength=a.size) + include_self, 1)
        out = out / counts if is_inexact(a.dtype) else out // counts.astype(out.dtype)
    return out.astype(a.dtype).reshape(a.shape)


def along(vector, axis, rank):
    """A 1-D array shaped to broadcast along `axis`."""
    return vector.reshape([-1 if d == axis % rank else 1 for d in range(rank)])
