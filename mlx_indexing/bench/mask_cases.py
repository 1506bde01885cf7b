"""Benchmark cases for masks. JAX is told the size of a result that depends on data."""

from functools import partial

import mlx.core as mx
import numpy as np

import mlx_indexing as mi

from .case import Draw, Job, at, cases
from .libraries import jnp, torch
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
        ours=lambda a, mask: mi.masked_select(a, mask, size=size if lazy or d.needs_size else None),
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
        ours=partial(mi.nonzero, size=size) if d.needs_size else mi.nonzero,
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
        ours=partial(mi.argwhere, size=size) if d.needs_size else mi.argwhere,
        torch=lambda mask: torch.argwhere(mask),
        numpy=np.argwhere,
        jax=lambda mask: jnp.argwhere(mask, size=size),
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
]
