"""Benchmark cases for the gathers."""

from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

import mlx_indexing as mi

from .case import Draw, Job, at, cases
from .libraries import functional, jax, jnp, torch


def take(d: Draw, width: int = 64, axis: int = 0) -> Job:
    if width == 1:
        return take_elements(d)
    rows, width = d.matrix(width)
    shape = (8, rows // 8, width) if axis == 1 else (rows, width)
    return Job(
        (d.values(*shape), d.indices(shape[axis], shape[axis])),
        ours=lambda a, i: mi.take(a, i, axis),
        mlx=lambda a, i: mx.take(a, i, axis),
        torch=lambda a, i: torch.index_select(a, axis, i),
        numpy=lambda a, i: np.take(a, i, axis),
        jax=lambda a, i: jnp.take(a, i, axis),
    )


def take_elements(d: Draw) -> Job:
    return Job(
        (d.values(d.n // 4), d.indices(d.n // 4, d.n // 4)),
        ours=mi.take,
        mlx=lambda a, i: mx.take(a, i),
        torch=lambda a, i: torch.take(a, i),
        numpy=np.take,
        jax=lambda a, i: jnp.take(a, i),
    )


def take_along_axis(d: Draw, width: int = 1024, axis: int = -1) -> Job:
    d.n //= 2
    shape = d.matrix(width)
    return Job(
        (d.values(*shape), d.indices(shape[axis], *shape)),
        ours=lambda a, i: mi.take_along_axis(a, i, axis),
        mlx=lambda a, i: mx.take_along_axis(a, i, axis),
        torch=lambda a, i: torch.gather(a, axis, i),
        numpy=lambda a, i: np.take_along_axis(a, i, axis),
        jax=lambda a, i: jnp.take_along_axis(a, i, axis),
    )


def index_select(d: Draw, width: int) -> Job:
    return replace(take(d, width), ours=mi.index_select)


def embedding(d: Draw, width: int = 512) -> Job:
    rows, width = d.matrix(width)
    return Job(
        (d.values(rows, width), d.indices(rows, 4, rows // 4)),
        ours=mi.embedding,
        mlx=lambda table, ids: table[ids],
        torch=lambda table, ids: functional.embedding(ids, table),
        numpy=lambda table, ids: np.take(table, ids, 0),
        jax=lambda table, ids: table[ids],
    )


def gather_nd(d: Draw, width: int = 16) -> Job:
    rows, width = d.matrix(width)
    side = int(rows**0.5)

    def index(a: Any, coordinates: Any) -> Any:
        return a[coordinates[:, 0], coordinates[:, 1]]

    inputs = d.values(side, side, width), d.indices(side, rows, 2)
    return Job(inputs, mi.gather_nd, index, index, index, index)


def gather_2d(d: Draw) -> Job:
    count = d.n // 4
    side = int(count**0.5)

    def index(a: Any, rows: Any, cols: Any) -> Any:
        return a[rows, cols]

    inputs = d.values(side, side), d.indices(side, count), d.indices(side, count)
    return Job(inputs, mi.gather_2d, index, index, index, index)


def gather_blocks(d: Draw, halo: int = 2) -> Job:
    """A periodic halo around a grid."""
    grid = d.matrix(int(d.n**0.5))
    shape = tuple(n + 2 * halo for n in grid)
    segments = [[(0, halo, n - halo), (halo, n, 0), (halo + n, halo, 0)] for n in grid]

    def concatenated(a: mx.array) -> mx.array:
        a = mx.concatenate([a[-halo:], a, a[:halo]])
        return mx.concatenate([a[:, -halo:], a, a[:, :halo]], 1)

    return Job(
        (d.values(*grid),),
        ours=lambda a: mi.gather_blocks(a, shape, segments),
        mlx=concatenated,
        torch=lambda a: functional.pad(a[None], [halo] * 4, "circular")[0],
        numpy=lambda a: np.pad(a, halo, "wrap"),
        jax=lambda a: jnp.pad(a, halo, "wrap"),
    )


def embedding_bag(d: Draw, width: int = 64) -> Job:
    rows, width = d.matrix(width)
    bags = max(rows // 20, 1)
    return Job(
        (d.values(rows, width), d.indices(rows, rows), *d.segments(rows, bags)),
        ours=lambda table, ids, offsets, _: mi.embedding_bag(table, ids, offsets),
        mlx=lambda table, ids, _, bag: mx.zeros((bags, width), table.dtype).at[bag].add(table[ids]),
        torch=lambda table, ids, offsets, _: functional.embedding_bag(
            ids, table, offsets, mode="sum", include_last_offset=True
        ),
        numpy=lambda table, ids, offsets, _: np.add.reduceat(table.take(ids, 0), offsets[:-1]),
        jax=lambda table, ids, _, bag: jax.ops.segment_sum(table[ids], bag, bags, True),
        peer_inputs=1,
    )


def attention_bag(d: Draw, heads: int, width: int) -> Job:
    """A graph's weighted messages: 16 edges into each node, with a weight for each head."""
    edges, width = d.n // (heads * width), d.near(width)
    nodes = max(edges // 16, 1)

    def by_head(table: Any, ids: Any, weights: Any, offsets: Any, _: Any) -> Any:
        bag = partial(functional.embedding_bag, mode="sum", include_last_offset=True)
        pairs = zip(table.unbind(1), weights.unbind(1), strict=True)
        return torch.stack([bag(ids, t, offsets, per_sample_weights=w) for t, w in pairs], 1)

    return Job(
        (
            d.values(nodes, heads, width),
            d.indices(nodes, edges),
            d.values(edges, heads),
            *d.segments(edges, nodes),
        ),
        ours=lambda table, ids, w, offsets, _: mi.embedding_bag(table, ids, offsets, weights=w),
        mlx=lambda table, ids, w, _, bag: (
            mx.zeros_like(table).at[bag].add(w[..., None] * table[ids])
        ),
        torch=by_head,
        numpy=lambda table, ids, w, offsets, _: np.add.reduceat(
            w[..., None] * table.take(ids, 0), offsets[:-1]
        ),
        jax=lambda table, ids, w, _, bag: jax.ops.segment_sum(
            w[..., None] * table[ids], bag, nodes, True
        ),
        peer_inputs=1,
    )


CASES = [
    *cases(
        "take",
        take,
        at("tiny small cache large huge"),
        at("small cache large", width=1),
        at("small cache", width=1, spread="sorted", index="int64"),
        at("small cache", width=4),
        at("large", width=4096, dtype="bfloat16"),
        at("small cache", width=16, dtype="int32", index="int64"),
        at("small cache", axis=1),
        at("small cache large", axis=-1, width=1024),
        at("small cache", layout="transposed"),
        at("small cache", layout="broadcast"),
        at("small cache", transform="backward"),
        at("tiny small cache", transform="compiled"),
        at("small cache", transform="vmapped"),
        at("tiny small cache", transform="patched"),
    ),
    *cases(
        "take_along_axis",
        take_along_axis,
        at("tiny small cache large"),
        at("small cache", axis=0, width=64),
        at("small cache", width=8, dtype="bfloat16", index="int64"),
        at("small cache", transform="backward"),
    ),
    *cases(
        "index_select",
        index_select,
        at("tiny small cache", width=256),
        at("large", width=16, spread="sorted"),
    ),
    *cases(
        "embedding",
        embedding,
        at("tiny small cache"),
        at("large", spread="zipf", dtype="bfloat16"),
        at("small cache large", spread="zipf", transform="backward"),
    ),
    *cases("gather_nd", gather_nd, at("tiny small cache large"), at("cache", transform="backward")),
    *cases("gather_2d", gather_2d, at("tiny small cache large")),
    *cases("gather_blocks", gather_blocks, at("small cache large")),
    *cases(
        "embedding_bag",
        embedding_bag,
        at("small cache large"),
        at("small cache", spread="zipf", dtype="bfloat16"),
        at("small cache", transform="backward"),
    ),
    *cases(
        "embedding_bag",
        attention_bag,
        at("small cache large", heads=8, width=8),
        at("cache large", heads=4, width=64),
        at("cache", heads=8, width=16, transform="backward"),
    ),
]
