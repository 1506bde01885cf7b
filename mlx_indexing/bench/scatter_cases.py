"""Benchmark cases for the scatters. Unless a case is in place, everyone copies the target."""

from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

import mlx_indexing as mi
from mlx_indexing._types import Reduce

from .case import Data, Draw, Job, at, cases
from .libraries import jnp, lax, torch

# Each reduction's name in MLX's `at` and among NumPy's ufuncs, in PyTorch, and in JAX's `at`.
UFUNC = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
TORCH = {"sum": "sum", "prod": "prod", "max": "amax", "min": "amin", "mean": "mean"}
JAX = {"sum": "add", "prod": "multiply", "max": "max", "min": "min"}


def assigned(a: Any, key: Any, values: Any) -> Any:
    a[key] = values
    return a


def _combined(a: Data, key: Any, values: Data, reduce: Reduce) -> Data:
    a = a.copy()
    getattr(np, UFUNC[reduce]).at(a, key, values)
    return a


def _put_along_rows(a: Data, indices: Data, values: Data) -> Data:
    a = a.copy()
    np.put_along_axis(a, indices, values, -1)
    return a


def put_along_axis(d: Draw, width: int = 1024) -> Job:
    d.n //= 2
    rows, width = d.matrix(width)
    indices = (d.distinct(width, width // 2) + d.indices(width, rows, 1)) % width
    return Job(
        (d.values(rows, width), indices, d.values(*indices.shape)),
        ours=lambda a, i, v: mi.put_along_axis(a, i, v, -1),
        mlx=lambda a, i, v: mx.put_along_axis(a, i, v, -1),
        torch=lambda a, i, v: a.scatter(-1, i, v),
        numpy=_put_along_rows,
        jax=lambda a, i, v: jnp.put_along_axis(a, i, v, -1, inplace=False),
    )


def scatter_reduce(d: Draw, reduce: Reduce = "sum") -> Job:
    count = d.n // 4
    slots = max(count // 8, 1)
    return Job(
        (d.values(slots), d.indices(slots, count), d.values(count)),
        ours=lambda a, i, v: mi.scatter_reduce(a, i, v, 0, reduce),
        mlx=lambda a, i, v: getattr(a.at[i], UFUNC[reduce])(v),
        torch=lambda a, i, v: a.scatter_reduce(0, i, v, TORCH[reduce]),
        numpy=lambda a, i, v: _combined(a, i, v, reduce),
        jax=lambda a, i, v: getattr(a.at[i], JAX[reduce])(v),
    )


def index_put(d: Draw, width: int = 64) -> Job:
    rows, width = d.matrix(width)
    return Job(
        (d.values(rows, width), d.distinct(rows, rows // 2), d.values(rows // 2, width)),
        ours=mi.index_put,
        mlx=lambda a, i, v: assigned(a[...], i, v),
        torch=lambda a, i, v: a.index_copy(0, i, v),
        numpy=lambda a, i, v: assigned(a.copy(), i, v),
        jax=lambda a, i, v: a.at[i].set(v, unique_indices=True),
    )


def index_add(d: Draw, width: int = 48, axis: int = 0) -> Job:
    shape = d.matrix(width)
    target = list(shape)
    target[axis] = max(shape[axis] // 8, 1)
    before = (slice(None),) * axis
    return Job(
        (d.values(*target), d.indices(target[axis], shape[axis]), d.values(*shape)),
        ours=lambda a, i, v: mi.index_add(a, i, v, axis),
        mlx=lambda a, i, v: a.at[(*before, i)].add(v),
        torch=lambda a, i, v: a.index_add(axis, i, v),
        numpy=lambda a, i, v: _combined(a, (*before, i), v, "sum"),
        jax=lambda a, i, v: a.at[(*before, i)].add(v),
    )


def index_reduce(d: Draw, reduce: Reduce, width: int = 48) -> Job:
    job = replace(
        index_add(d, width),
        ours=lambda a, i, v: mi.index_reduce(a, i, v, 0, reduce),
        # An expanded index takes a faster path than torch.index_reduce has.
        torch=lambda a, i, v: a.scatter_reduce(0, i[:, None].expand_as(v), v, TORCH[reduce]),
    )
    if reduce == "mean":
        slots = len(job.inputs[0])
        return replace(
            job,
            mlx=lambda a, i, v: a.at[i].add(v) / mx.ones((slots, 1)).at[i].add(1),
            numpy=None,
            jax=lambda a, i, v: a.at[i].add(v) / jnp.ones((slots, 1)).at[i].add(1),
        )
    return replace(
        job,
        mlx=lambda a, i, v: getattr(a.at[i], UFUNC[reduce])(v),
        numpy=lambda a, i, v: _combined(a, i, v, reduce),
        jax=lambda a, i, v: getattr(a.at[i], JAX[reduce])(v),
    )


def scatter_nd(d: Draw, width: int = 16) -> Job:
    d.n //= 2
    rows, width = d.matrix(width)
    side = int(rows**0.5)
    return Job(
        (d.values(side, side, width), d.indices(side, rows, 2), d.values(rows, width)),
        ours=lambda a, i, v: mi.scatter_nd(a, i, v, "sum"),
        mlx=lambda a, i, v: a.at[i[:, 0], i[:, 1]].add(v),
        torch=lambda a, i, v: a.index_put((i[:, 0], i[:, 1]), v, accumulate=True),
        numpy=lambda a, i, v: _combined(a, (i[:, 0], i[:, 1]), v, "sum"),
        jax=lambda a, i, v: a.at[i[:, 0], i[:, 1]].add(v),
    )


def slice_assign(d: Draw) -> Job:
    """The middle half of every row, from a start that is an array."""
    rows, width = d.matrix(1024)
    start, length = width // 4, width // 2
    window = np.s_[:, start : start + length]
    return Job(
        (d.values(rows, width), d.values(rows, length), np.array(start)),
        ours=lambda a, v, start: mi.slice_assign(a, v, start, 1),
        mlx=lambda a, v, start: mx.slice_update(a, v, start, [1]),
        torch=lambda a, v, _: a.slice_scatter(v, 1, start, start + length),
        numpy=lambda a, v, _: assigned(a.copy(), window, v),
        jax=lambda a, v, start: lax.dynamic_update_slice_in_dim(a, v, start, 1),
    )


def cache_write(d: Draw, batch: int) -> Job:
    """One token for each sequence, at its own position, into a cache that nobody else holds."""
    heads, width = 8, 128
    length = d.n // (batch * heads * width)

    def write(cache: Any, token: Any, positions: Any, rows: Any) -> Any:
        return assigned(cache, (rows, slice(None), positions), token[:, :, 0])

    return Job(
        (
            d.values(batch, heads, length, width),
            d.values(batch, heads, 1, width),
            d.indices(length, batch),
            np.arange(batch),
        ),
        ours=lambda cache, token, positions, _: mi.slice_assign(cache, token, positions, 2),
        mlx=write,
        torch=write,
        numpy=write,
        jax=lambda cache, token, positions, rows: cache.at[rows, :, positions].set(token[:, :, 0]),
        peer_inputs=1,
        in_place=True,
    )


def bincount(d: Draw, bins: int = 1000, weighted: bool = False) -> Job:
    count, bins = d.n // 2, d.near(bins)
    ids = d.indices(bins, count)
    dtype = mx.float32 if weighted else mx.int32
    return Job(
        (ids, d.values(count)) if weighted else (ids,),
        ours=lambda i, w=None: mi.bincount(i, w, length=bins),
        mlx=lambda i, w=1: mx.zeros(bins, dtype).at[i].add(w),
        torch=lambda i, w=None: torch.bincount(i, w, bins),
        numpy=lambda i, w=None: np.bincount(i, w, bins),
        jax=lambda i, w=None: jnp.bincount(i, w, length=bins),
    )


CASES = [
    *cases(
        "put_along_axis",
        put_along_axis,
        at("tiny small cache large"),
        at("small cache", width=16, dtype="bfloat16", index="int64"),
        at("small cache", transform="backward"),
    ),
    *cases(
        "scatter_reduce",
        scatter_reduce,
        at("tiny small cache large"),
        at("small cache", reduce="max", spread="zipf"),
        at("small cache", reduce="prod", spread="sorted"),
        at("small cache", reduce="min", dtype="int32", index="int64"),
        at("small cache", reduce="max", transform="backward"),
    ),
    *cases(
        "index_put", index_put, at("tiny small cache large"), at("cache", width=4, dtype="int32")
    ),
    *cases(
        "index_add",
        index_add,
        at("tiny small cache large huge"),
        at("small cache", spread="skewed"),
        at("small cache", width=4, index="int64"),
        at("small cache", width=1024, spread="zipf", dtype="bfloat16"),
        at("small cache", axis=1, width=1024),
        at("small cache", transform="backward"),
        at("small cache", transform="vmapped"),
        at("tiny small cache", transform="patched"),
        at("tiny cache", axis=1, width=1024, transform="patched"),
    ),
    *cases(
        "index_reduce",
        index_reduce,
        at("small cache", reduce="max"),
        at("small cache large", reduce="mean", spread="sorted"),
    ),
    *cases(
        "scatter_nd",
        scatter_nd,
        at("tiny small cache large"),
        at("tiny cache", transform="patched"),
    ),
    *cases("slice_assign", slice_assign, at("tiny small cache large")),
    *cases("slice_assign", cache_write, at("large huge", batch=4)),
    *cases(
        "bincount",
        bincount,
        at("small cache large"),
        at("small cache", bins=50000, weighted=True, spread="zipf"),
    ),
]
