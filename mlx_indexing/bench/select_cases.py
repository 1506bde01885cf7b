"""Benchmark cases for the selects. JAX is told the size of a result that depends on data."""

from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

import mlx_indexing as mi

from .case import Data, Draw, Job, at, cases
from .libraries import jax, jnp, lax, torch, torch_device
from .scatter_cases import assigned


def where(d: Draw, width: int = 1024) -> Job:
    shape = d.matrix(width)
    return Job(
        (d.values(*shape), d.values(*shape), d.mask(*shape)),
        ours=lambda x, y, mask: mi.where(mask, x, y),
        mlx=lambda x, y, mask: mx.where(mask, x, y),
        torch=lambda x, y, mask: torch.where(mask, x, y),
        numpy=lambda x, y, mask: np.where(mask, x, y),
        jax=lambda x, y, mask: jnp.where(mask, x, y),
    )


def masked_fill(d: Draw, causal: bool = False) -> Job:
    """With `causal`, one triangular mask for every head of attention scores."""
    if causal:
        side = int((d.n / 8) ** 0.5)
        inputs = d.values(8, side, side), ~np.tri(side, dtype=bool)
    else:
        inputs = d.values(d.n), d.mask(d.n)
    return Job(
        inputs,
        ours=lambda a, mask: mi.masked_fill(a, mask, -9),
        mlx=lambda a, mask: mx.where(mask, -9, a),
        torch=lambda a, mask: torch.where(mask, -9, a),
        numpy=lambda a, mask: np.where(mask, -9, a),
        jax=lambda a, mask: jnp.where(mask, -9, a),
    )


def masked_count(d: Draw, axis: int | None = None, width: int = 1024) -> Job:
    return Job(
        (d.mask(*d.matrix(width)),),
        ours=lambda mask: mi.masked_count(mask, axis),
        mlx=lambda mask: mask.sum(axis),
        torch=lambda mask: torch.count_nonzero(mask, axis),
        numpy=lambda mask: np.count_nonzero(mask, axis),
        jax=lambda mask: mask.sum(axis),
    )


def masked_select(d: Draw, density: float = 0.33, lazy: bool = False) -> Job:
    mask = d.mask(d.n // 2, density=density)
    size = int(mask.sum())
    return Job(
        (d.values(mask.size), mask),
        ours=lambda a, mask: mi.masked_select(a, mask, size=size if lazy else None),
        torch=lambda a, mask: a[mask],
        numpy=lambda a, mask: a.compress(mask),
        jax=lambda a, mask: jnp.extract(mask, a, size=size),
    )


def masked_scatter(d: Draw) -> Job:
    mask = d.mask(d.n // 2)
    return Job(
        (d.values(mask.size), mask, d.values(int(mask.sum()))),
        ours=mi.masked_scatter,
        mlx=lambda a, mask, source: assigned(a[...], mask, source),
        torch=lambda a, mask, source: a.masked_scatter(mask, source),
        numpy=lambda a, mask, source: assigned(a.copy(), np.flatnonzero(mask), source),
        jax=lambda a, mask, source: jnp.where(mask, source[jnp.cumsum(mask) - 1], a),
    )


def nonzero(d: Draw, density: float = 0.33) -> Job:
    mask = d.mask(d.n // 2, density=density)
    size = int(mask.sum())
    return Job(
        (mask,),
        ours=mi.nonzero,
        torch=lambda mask: torch.nonzero(mask, as_tuple=True),
        numpy=np.nonzero,
        jax=lambda mask: jnp.nonzero(mask, size=size),
    )


def argwhere(d: Draw) -> Job:
    d.n //= 2
    mask = d.mask(*d.matrix(1024), density=0.33)
    size = int(mask.sum())
    return Job(
        (mask,),
        ours=mi.argwhere,
        torch=lambda mask: torch.argwhere(mask),
        numpy=np.argwhere,
        jax=lambda mask: jnp.argwhere(mask, size=size),
    )


def unique(d: Draw, counts: bool = False) -> Job:
    count = d.n // 16
    ids = d.indices(count // 4, count).astype(np.int32)
    size = len(np.unique(ids))
    return Job(
        (ids,),
        ours=lambda a: mi.unique(a, size, return_counts=counts),
        mlx=lambda a: mx.unique(a, size, return_counts=counts),
        torch=lambda a: torch.unique(a, return_counts=counts),
        # Asking for counts makes NumPy sort, which is faster than its hash table.
        numpy=lambda a: np.unique(a, return_counts=True)[: 1 + counts],
        jax=lambda a: jnp.unique(a, return_counts=counts, size=size),
    )


def repeat(d: Draw, width: int = 64, ragged: bool = False) -> Job:
    """Rows four times each, or with `ragged` 0 to 8 times each."""
    d.n //= 4
    rows, width = d.matrix(width)
    if not ragged:
        return Job(
            (d.values(rows, width),),
            ours=lambda a: mi.repeat(a, 4, 0),
            mlx=lambda a: mx.repeat(a, 4, 0),
            torch=lambda a: a.repeat_interleave(4, 0),
            numpy=lambda a: np.repeat(a, 4, 0),
            jax=lambda a: jnp.repeat(a, 4, 0),
        )
    counts = d.indices(9, rows)
    size = int(counts.sum())
    return Job(
        (d.values(rows, width), counts),
        ours=lambda a, counts: mi.repeat(a, counts, 0, size=size),
        torch=lambda a, counts: a.repeat_interleave(counts, 0, output_size=size),
        numpy=lambda a, counts: np.repeat(a, counts, 0),
        jax=lambda a, counts: jnp.repeat(a, counts, 0, total_repeat_length=size),
    )


def _best(xp: Any, scores: Any, k: int) -> tuple[Any, Any]:
    """top_k in MLX or NumPy: partition, then sort the few."""
    constant = mx.stop_gradient(scores) if xp is mx else scores
    indices = xp.argpartition(constant, -k, -1)[..., -k:]
    order = xp.argsort(-xp.take_along_axis(constant, indices, -1), -1)
    indices = xp.take_along_axis(indices, order, -1)
    return xp.take_along_axis(scores, indices, -1), indices


def top_k(d: Draw, width: int, k: int) -> Job:
    width = min(d.near(width), d.n)
    rows = max(d.n // 2 // width, 1)
    job = Job(
        (d.values(rows, width),),
        ours=lambda a: mi.top_k(a, k),
        mlx=lambda a: _best(mx, a, k),
        torch=lambda a: torch.topk(a, k),
        numpy=lambda a: _best(np, a, k),
        jax=lambda a: lax.top_k(a, k),
    )
    # Peers break ties as they like. So compare the scores that the indices point at, and
    # leave no ties where the gradient would show them.
    if d.variant.transform == "backward":
        scores = d.distinct(rows * width, rows * width).reshape(rows, width)
        return replace(job, inputs=(scores.astype(np.float32),))
    return replace(
        job,
        canonical=lambda values, i: np.stack([values, np.take_along_axis(job.inputs[0], i, -1)]),
    )


def topk(d: Draw, width: int, k: int) -> Job:
    return replace(
        top_k(d, width, k),
        ours=lambda a: mi.topk(a, k),
        mlx=lambda a: mx.topk(a, k),
        torch=lambda a: torch.topk(a, k, sorted=False)[0],
        numpy=lambda a: np.partition(a, -k)[:, -k:],
        jax=lambda a: lax.top_k(a, k)[0],
        canonical=np.sort,
    )


def argpartition(d: Draw, width: int, k: int) -> Job:
    """As routers use it: for the positions of the k largest."""
    scores: Data = top_k(d, width, k).inputs[0]
    return Job(
        (scores,),
        ours=lambda a: mi.argpartition(a, -k)[:, -k:],
        mlx=lambda a: mx.argpartition(a, -k)[:, -k:],
        torch=lambda a: torch.topk(a, k, sorted=False)[1],
        numpy=lambda a: np.argpartition(a, -k)[:, -k:],
        jax=lambda a: lax.top_k(a, k)[1],
        canonical=lambda indices: np.sort(np.take_along_axis(scores, indices, -1)),
    )


def searchsorted(d: Draw, length: int, batched: bool = False) -> Job:
    count, length = d.n // 16, min(d.near(length), d.n)
    if not batched:
        return Job(
            (np.sort(d.values(length)), d.values(count)),
            ours=mi.searchsorted,
            mlx=lambda sequence, values: mx.searchsorted(sequence, values),
            torch=lambda sequence, values: torch.searchsorted(sequence, values),
            numpy=np.searchsorted,
            jax=lambda sequence, values: jnp.searchsorted(sequence, values),
        )
    shape = count // length, length
    return Job(
        (np.sort(d.values(*shape)), d.values(*shape)),
        ours=mi.searchsorted,
        mlx=lambda sequences, values: mx.stack(list(map(mx.searchsorted, sequences, values))),
        torch=lambda sequences, values: torch.searchsorted(sequences, values),
        numpy=lambda sequences, values: np.stack(list(map(np.searchsorted, sequences, values))),
        jax=lambda sequences, values: jax.vmap(jnp.searchsorted)(sequences, values),
    )


def arange(d: Draw) -> Job:
    dtype = d.variant.dtype
    return Job(
        (),
        ours=lambda: mi.arange(d.n, dtype=getattr(mx, dtype)),
        mlx=lambda: mx.arange(d.n, dtype=getattr(mx, dtype)),
        torch=lambda: torch.arange(d.n, dtype=getattr(torch, dtype), device=torch_device()),
        numpy=lambda: np.arange(d.n, dtype=dtype),
        jax=lambda: lax.iota(dtype, d.n),
    )


CASES = [
    *cases(
        "where",
        where,
        at("tiny small cache large huge"),
        at("small cache", dtype="bfloat16"),
        at("small cache", layout="transposed"),
        at("small cache", layout="broadcast", dtype="int32"),
        at("small cache", layout="broadcast", width=4),
        at("small cache", transform="backward"),
        at("tiny", transform="patched"),
    ),
    *cases(
        "masked_fill",
        masked_fill,
        at("tiny small cache"),
        at("small cache large", causal=True, dtype="bfloat16"),
    ),
    *cases(
        "masked_count",
        masked_count,
        at("tiny small cache large"),
        at("cache", axis=-1),
        at("cache", axis=-1, width=8),
    ),
    *cases(
        "masked_select",
        masked_select,
        at("small cache large huge"),
        at("small cache", density=0.02, lazy=True, transform="compiled"),
        at("small cache", dtype="bfloat16", density=0.9),
        at("small cache", transform="backward", lazy=True),
    ),
    *cases("masked_scatter", masked_scatter, at("tiny small cache large")),
    *cases("nonzero", nonzero, at("small cache large"), at("cache", density=0.02)),
    *cases("argwhere", argwhere, at("small cache")),
    *cases("unique", unique, at("small cache large"), at("cache", counts=True, spread="zipf")),
    *cases("repeat", repeat, at("tiny small cache large"), at("cache", ragged=True, width=1)),
    *cases(
        "top_k",
        top_k,
        at("small cache large", width=150000, k=50),
        at("small cache", width=8, k=2),
        at("small cache", width=128, k=8, dtype="bfloat16"),
        at("small cache", width=512, k=8, transform="backward"),
    ),
    *cases("topk", topk, at("tiny small cache", width=4096, k=16)),
    *cases(
        "argpartition",
        argpartition,
        at("tiny small cache", width=64, k=4),
        at("large", width=32000, k=40),
    ),
    *cases(
        "searchsorted",
        searchsorted,
        at("tiny small cache", length=1000),
        at("large", length=100000),
        at("small cache", length=128, batched=True),
    ),
    *cases("arange", arange, at("tiny small cache large", dtype="int32"), at("cache")),
]
