"""Benchmark cases for scans and segments. Peers are given each entry's segment id for free."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

import mlx_indexing as mi
from mlx_indexing._types import Reduce

from .case import Data, Draw, Job, at, cases
from .libraries import jax, jnp, lax, torch
from .scatter_cases import TORCH, UFUNC

SCAN_UFUNC: dict[str, np.ufunc] = {
    "cumsum": np.add,
    "cumprod": np.multiply,
    "cummax": np.maximum,
    "cummin": np.minimum,
    "logcumsumexp": np.logaddexp,
}


def scan(op: str, d: Draw, width: int | None = None, axis: int = -1) -> Job:
    """One long row, unless `width` is given."""
    if op == "logcumsumexp":
        d.n //= 4
    shape: tuple[int, ...] = d.matrix(width) if width else (d.n,)
    if axis == 1:
        shape = (8, shape[0] // 8, shape[1])
    ours, ufunc = getattr(mi, op), SCAN_UFUNC[op]

    def in_torch(a: Any) -> Any:
        if op in ("cummax", "cummin"):
            return getattr(torch, op)(a, axis).values
        return getattr(torch, op)(a, axis, **({"dtype": a.dtype} if op == "cumsum" else {}))

    return Job(
        (d.values(*shape, low=0.99, high=1.01) if op == "cumprod" else d.values(*shape),),
        ours=lambda a: ours(a, axis),
        mlx=lambda a: getattr(mx, op)(a, axis),
        torch=in_torch,
        numpy=lambda a: ufunc.accumulate(a, axis, a.dtype),
        jax=lambda a: getattr(lax, op.replace("logcum", "cumlog"))(a, axis % a.ndim),
    )


def packed_cumsum(d: Draw, resets: int) -> Job:
    """With a reset every so many elements, where peers subtract the sum at the last one."""
    offsets, ids = d.segments(d.n, d.n // resets)
    flags = np.zeros(d.n, bool)
    flags[offsets[:-1]] = True

    def subtracted(total: Any, a: Any, starts: Any) -> Any:
        return total - (total - a)[starts]

    return Job(
        (d.values(d.n), flags, offsets[ids]),
        ours=lambda a, flags, _: mi.cumsum(a, resets=flags),
        mlx=lambda a, _, starts: subtracted(mx.cumsum(a), a, starts),
        torch=lambda a, _, starts: subtracted(a.cumsum(0), a, starts),
        numpy=lambda a, _, starts: subtracted(a.cumsum(), a, starts),
        jax=lambda a, _, starts: subtracted(a.cumsum(), a, starts),
        peer_inputs=1,
    )


def _loop(gates: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    states = [inputs[0]]
    for gate, step in zip(gates[1:], inputs[1:], strict=True):
        states.append(gate * states[-1] + step)
    return states


def _jax_recurrence(a: Any, b: Any) -> Any:
    def step(state: Any, pair: tuple[Any, Any]) -> tuple[Any, Any]:
        state = pair[0] * state + pair[1]
        return state, state

    return lax.scan(step, jnp.zeros_like(b[0]), (a, b))[1]


def linear_scan(d: Draw, steps: int = 512, axis: int = 0) -> Job:
    d.n //= 2
    lanes, steps = d.matrix(steps)
    shape = (steps, lanes) if axis == 0 else (lanes, steps)
    return Job(
        (d.values(*shape, low=0.5), d.values(*shape)),
        ours=lambda a, b: mi.linear_scan(a, b, axis),
        mlx=lambda a, b: mx.stack(_loop(mx.unstack(a, axis=axis), mx.unstack(b, axis=axis)), axis),
        torch=lambda a, b: torch.stack(_loop(a.unbind(axis), b.unbind(axis)), axis),
        numpy=lambda a, b: np.stack(_loop(a.swapaxes(0, axis), b.swapaxes(0, axis)), axis),
        jax=lambda a, b: _jax_recurrence(a.swapaxes(0, axis), b.swapaxes(0, axis)).swapaxes(
            0, axis
        ),
    )


def _segmented(d: Draw, width: int) -> tuple[tuple[Data, Data, Data], tuple[int, ...]]:
    """Data, offsets and ids for segments of about 32 rows, and the shape of their reduction."""
    rows, width = d.matrix(width)
    count, row = rows // 32, (width,) if width > 1 else ()
    return (d.values(rows, *row), *d.segments(rows, count)), (count, *row)


def _torch_reduce(data: Any, ids: Any, shape: tuple[int, ...], reduce: Reduce) -> Any:
    # Faster on a CPU than torch.segment_reduce, which MPS lacks.
    index = ids if data.ndim == 1 else ids[:, None].expand_as(data)
    start = data.new_full(shape, 0 if reduce == "sum" else -np.inf)
    return start.scatter_reduce_(0, index, data, TORCH[reduce])


def _mlx_reduce(data: mx.array, ids: mx.array, shape: tuple[int, ...], reduce: Reduce) -> Any:
    start = mx.full(shape, 0 if reduce == "sum" else -mx.inf, data.dtype)
    return getattr(start.at[ids], UFUNC[reduce])(data)


def _numpy_reduce(data: Data, offsets: Data, reduce: Reduce) -> Any:
    return getattr(np, UFUNC[reduce]).reduceat(data, offsets[:-1])


def _jax_reduce(data: Any, ids: Any, shape: tuple[int, ...], reduce: Reduce) -> Any:
    return getattr(jax.ops, f"segment_{reduce}")(data, ids, shape[0], indices_are_sorted=True)


def segment_reduce(d: Draw, width: int = 64, reduce: Reduce = "sum") -> Job:
    inputs, shape = _segmented(d, width)
    return Job(
        inputs,
        ours=lambda data, offsets, _: mi.segment_reduce(data, offsets, reduce),
        mlx=lambda data, _, ids: _mlx_reduce(data, ids, shape, reduce),
        torch=lambda data, _, ids: _torch_reduce(data, ids, shape, reduce),
        numpy=lambda data, offsets, _: _numpy_reduce(data, offsets, reduce),
        jax=lambda data, _, ids: _jax_reduce(data, ids, shape, reduce),
        peer_inputs=1,
    )


def segment_softmax(d: Draw, width: int = 8) -> Job:
    d.n //= 4
    inputs, shape = _segmented(d, width)

    def softmax(xp: Any, reduce: Any, data: Any, constant: Any, ids: Any) -> Any:
        weights = xp.exp(data - reduce(constant, reduce="max")[ids])
        return weights / reduce(weights, reduce="sum")[ids]

    return Job(
        inputs,
        ours=lambda data, offsets, _: mi.segment_softmax(data, offsets),
        mlx=lambda x, _, ids: softmax(
            mx, partial(_mlx_reduce, ids=ids, shape=shape), x, mx.stop_gradient(x), ids
        ),
        torch=lambda x, _, ids: softmax(
            torch, partial(_torch_reduce, ids=ids, shape=shape), x, x.detach(), ids
        ),
        numpy=lambda x, offsets, ids: softmax(
            np, partial(_numpy_reduce, offsets=offsets), x, x, ids
        ),
        jax=lambda x, _, ids: softmax(
            jnp, partial(_jax_reduce, ids=ids, shape=shape), x, lax.stop_gradient(x), ids
        ),
        peer_inputs=1,
    )


def group_by(d: Draw, groups: int) -> Job:
    groups = d.near(groups)
    # NumPy has a radix sort for keys of up to 16 bits.
    narrow = np.min_scalar_type(groups)
    return Job(
        (d.indices(groups, d.n // 16),),
        ours=lambda ids: mi.group_by(ids, groups),
        mlx=lambda ids: (
            mx.argsort(ids),
            mx.zeros(groups + 1, mx.int32).at[ids + 1].add(1).cumsum(),
        ),
        torch=lambda ids: (
            ids.argsort(stable=True),
            (ids + 1).bincount(None, groups + 1).cumsum(0),
        ),
        numpy=lambda ids: (
            ids.astype(narrow).argsort(kind="stable"),
            np.bincount(ids + 1, minlength=groups + 1).cumsum(),
        ),
        jax=lambda ids: (ids.argsort(), jnp.bincount(ids + 1, length=groups + 1).cumsum()),
    )


CASES = [
    *cases(
        "cumsum",
        partial(scan, "cumsum"),
        at("tiny small cache large huge"),
        at("small cache", width=8),
        at("small cache", width=4096, dtype="bfloat16"),
        at("small cache", width=1024, dtype="int32"),
        at("small cache large", width=1024, axis=0),
        at("small cache", width=16, axis=0),
        at("small cache", width=64, axis=1),
        at("small cache", width=512, layout="transposed"),
        at("small cache", width=512, layout="stepped"),
        at("small cache", width=512, transform="backward"),
        at("small cache", transform="vmapped"),
        at("tiny small cache", transform="patched"),
    ),
    *cases("cumsum", packed_cumsum, at("small cache", resets=500)),
    *cases(
        "cumprod",
        partial(scan, "cumprod"),
        at("tiny small cache large", width=1024),
        at("small cache", width=256, transform="backward"),
    ),
    *cases(
        "cummax",
        partial(scan, "cummax"),
        at("tiny small cache"),
        at("large", width=256, axis=0),
        at("small cache", width=512, transform="backward"),
    ),
    *cases("cummin", partial(scan, "cummin"), at("tiny small cache", width=1024, dtype="int32")),
    *cases(
        "logcumsumexp",
        partial(scan, "logcumsumexp"),
        at("tiny small cache large", width=1024),
        at("small cache", width=256, axis=0, transform="backward"),
    ),
    *cases(
        "linear_scan",
        linear_scan,
        at("small cache large"),
        at("small cache", axis=-1, steps=2048),
        at("small cache", dtype="bfloat16"),
        at("small cache", transform="backward"),
    ),
    *cases(
        "segment_reduce",
        segment_reduce,
        at("small cache large huge"),
        at("small cache", spread="skewed"),
        at("small cache", width=1, spread="zipf"),
        at("small cache", width=16, reduce="max", dtype="bfloat16"),
        at("small cache", transform="backward"),
    ),
    *cases(
        "segment_softmax",
        segment_softmax,
        at("small cache large"),
        at("small cache", width=40),
        at("small cache", width=1, spread="zipf"),
        at("small cache", transform="backward"),
    ),
    *cases(
        "group_by",
        group_by,
        at("small cache large", groups=64),
        at("cache", groups=5000, spread="zipf"),
    ),
]
