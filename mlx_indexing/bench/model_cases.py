"""Benchmark cases for what goes inside a model: NumPy indexing, the patch and the layers."""

from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn
import numpy as np

import mlx_indexing as mi

from .case import Draw, Expression, Job, at, cases
from .gather_cases import embedding, embedding_bag
from .libraries import jnp
from .scatter_cases import assigned, index_put


def getitem(d: Draw, key: str) -> Job:
    rows, width = d.matrix(64)
    a = d.values(rows, width)
    if key == "mask":
        mask = d.mask(rows)
        size = int(mask.sum())
        return Job(
            (a, mask),
            ours=mi.getitem,
            interfaces=("mi",),
            torch=lambda a, mask: a[mask],
            numpy=lambda a, mask: a.compress(mask, 0),
            jax=lambda a, mask: jnp.compress(mask, a, 0, size=size),
        )
    keys: dict[str, Expression] = {
        "rows": lambda i: i,
        "sliced": lambda i: (i, slice(1, None)),
        "plain": lambda _: (slice(None), slice(1, None)),
    }

    def index(a: Any, i: Any) -> Any:
        return a[keys[key](i)]

    inputs = a, d.indices(rows, rows)
    return Job(inputs, lambda a, i: mi.getitem(a, keys[key](i)), index, index, index, index)


def setitem(d: Draw, key: str) -> Job:
    if key == "mask":
        shape = d.matrix(64)
        return Job(
            (d.values(*shape), d.mask(*shape)),
            ours=lambda a, mask: mi.setitem(a, mask, 0),
            mlx=lambda a, mask: assigned(a[...], mask, 0),
            torch=lambda a, mask: a.masked_fill(mask, 0),
            numpy=lambda a, mask: np.where(mask, 0, a),
            jax=lambda a, mask: jnp.where(mask, 0, a),
        )
    return replace(index_put(d), ours=mi.setitem)


def _with_weight(layer: Any) -> Expression:
    def call(weight: mx.array, *arguments: mx.array) -> Any:
        layer.weight = weight
        return layer(*arguments)

    return call


def embedding_layer(d: Draw) -> Job:
    ours, stock = mi.nn.Embedding(1, 1), mlx.nn.Embedding(1, 1)
    return replace(embedding(d), ours=_with_weight(ours), mlx=_with_weight(stock))


def embedding_bag_layer(d: Draw) -> Job:
    layer = _with_weight(mi.nn.EmbeddingBag(1, 1))
    return replace(embedding_bag(d), ours=lambda table, ids, offsets, _: layer(table, ids, offsets))


CASES = [
    *cases(
        "getitem",
        getitem,
        at("small cache large", key="mask"),
        at("tiny small cache", key="sliced"),
        at("tiny small cache", key="rows", transform="patched"),
        at("tiny", key="plain", transform="patched"),
    ),
    *cases(
        "setitem",
        setitem,
        at("small cache", key="mask"),
        at("small cache", key="rows"),
        at("tiny small cache", key="rows", transform="patched"),
        at("tiny", key="mask", transform="patched"),
    ),
    *cases(
        "nn.Embedding", embedding_layer, at("tiny small cache"), at("cache", transform="backward")
    ),
    *cases("nn.EmbeddingBag", embedding_bag_layer, at("small cache")),
]
