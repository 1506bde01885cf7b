"""Benchmark cases for the ops that order, search and count up."""

from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

import mlx_indexing as mi

from .case import Data, Draw, Job, at, cases
from .libraries import jax, jnp, lax, torch, torch_device


def unique(d: Draw, counts: bool = False) -> Job:
    count = d.n // 16
    ids = d.indices(count // 4, count).astype(np.int32)
    size = len(np.unique(ids))
    stock = getattr(mx, "unique", None)  # new in MLX 0.32.4
    return Job(
        (ids,),
        ours=lambda a: mi.unique(a, size, return_counts=counts),
        mlx=stock and (lambda a: stock(a, size, return_counts=counts)),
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


def _rows(d: Draw, width: int, groups: int) -> Data:
    """Scores, or the ids of `groups` groups. A `width` of 0 gives a single row."""
    count = d.n // 2
    width = min(d.near(width), count) if width else count
    shape = count // width, width
    return d.indices(groups, *shape).astype(np.int32) if groups else d.values(*shape)


def sort(d: Draw, width: int = 0, groups: int = 0) -> Job:
    """NumPy gets its default sort, which is not stable, because values cannot show that here."""
    return Job(
        (_rows(d, width, groups),),
        ours=mi.sort,
        mlx=lambda a: mx.sort(a),
        torch=lambda a: torch.sort(a, stable=True)[0],
        numpy=np.sort,
        jax=lambda a: jnp.sort(a),
    )


def argsort(d: Draw, width: int = 0, groups: int = 0) -> Job:
    return Job(
        (_rows(d, width, groups),),
        ours=mi.argsort,
        mlx=lambda a: mx.argsort(a),
        torch=lambda a: torch.argsort(a, stable=True),
        numpy=lambda a: np.argsort(a, stable=True),
        jax=lambda a: jnp.argsort(a),
    )


def partition(d: Draw, width: int = 0, share: float = 0.5) -> Job:
    """For the entry that has this `share` of its row before it."""
    scores = _rows(d, width, 0)
    kth = int(share * scores.shape[1])
    return Job(
        (scores,),
        ours=lambda a: mi.partition(a, kth)[:, kth],
        mlx=lambda a: mx.partition(a, kth)[:, kth],
        torch=lambda a: torch.kthvalue(a, kth + 1)[0],
        numpy=lambda a: np.partition(a, kth)[:, kth],
        jax=lambda a: jnp.partition(a, kth)[:, kth],
    )


def isin(d: Draw, count: int, bound: int = 150000) -> Job:
    """Which tokens are among `count` others."""
    tokens, candidates = (d.indices(bound, n).astype(np.int32) for n in (d.n // 4, d.near(count)))
    # MLX and JAX compare every pair, unless JAX is told to search.
    is_few = count <= 16
    return Job(
        (tokens, candidates),
        ours=mi.isin,
        mlx=(lambda a, known: mx.any(a[:, None] == known, -1)) if is_few else None,
        torch=lambda a, known: torch.isin(a, known),
        numpy=np.isin,
        jax=lambda a, known: jnp.isin(
            a, known, method="compare_all" if is_few else "binary_search"
        ),
    )


def unique_consecutive(d: Draw, run: int, counts: bool = False) -> Job:
    ids = np.sort(d.indices(d.n // 2 // run + 1, d.n // 2)).astype(np.int32)
    size = len(np.unique(ids))

    def in_numpy(a: Data) -> tuple[Data, ...]:
        starts = np.flatnonzero(np.concatenate([[True], a[1:] != a[:-1]]))
        return (a[starts], np.diff(starts, append=len(a))) if counts else (a[starts],)

    return Job(
        (ids,),
        ours=lambda a: mi.unique_consecutive(a, return_counts=counts, size=size),
        torch=lambda a: torch.unique_consecutive(a, return_counts=counts),
        numpy=in_numpy,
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
    *(
        case
        for builder in (sort, argsort)
        for case in cases(
            builder.__name__,
            builder,
            at("tiny small cache large"),
            at("small cache", width=8),
            at("cache", width=128, dtype="bfloat16"),
            at("cache", width=4096),
            at("small cache", groups=128),
        )
    ),
    *cases(
        "partition",
        partition,
        at("small cache"),
        at("cache", width=128),
        at("cache", width=32000, share=0.999),
    ),
    *cases(
        "isin",
        isin,
        at("small cache", count=4),
        at("cache", count=5000),
        at("cache", count=5000, bound=2**31),
    ),
    *cases(
        "unique_consecutive",
        unique_consecutive,
        at("small cache", run=4),
        at("cache", run=100, counts=True),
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
