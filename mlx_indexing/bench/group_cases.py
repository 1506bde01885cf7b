"""Benchmark cases for groups, whose ids come in any order."""

from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

import mlx_indexing as mi
from mlx_indexing._types import GroupReduce

from .case import Data, Draw, Expression, Job, at, cases
from .libraries import jax, jnp, lax, torch
from .scatter_cases import TORCH, UFUNC

# What the peers' folds start from. They take a minimum only of positions.
_START = {"sum": 0, "max": -np.inf, "min": np.iinfo(np.int32).max}


def _mlx_fold(groups: int, x: Any, ids: Any, reduce: str) -> Any:
    start = mx.full((groups, *x.shape[1:]), _START[reduce], x.dtype)
    return getattr(start.at[ids], UFUNC[reduce])(x)


def _torch_fold(groups: int, x: Any, ids: Any, reduce: str) -> Any:
    index = ids if x.ndim == 1 else ids[:, None].expand_as(x)
    start = x.new_full((groups, *x.shape[1:]), _START[reduce])
    return start.scatter_reduce_(0, index, x, TORCH[reduce])


def _numpy_fold(groups: int, x: Any, ids: Any, reduce: str) -> Any:
    result = np.full((groups, *x.shape[1:]), _START[reduce], x.dtype)
    getattr(np, UFUNC[reduce]).at(result, ids, x)
    return result


def _jax_fold(groups: int, x: Any, ids: Any, reduce: str) -> Any:
    return getattr(jax.ops, f"segment_{reduce}")(x, ids, groups)


class _Peer:
    """The ops, as they are written by hand with one library's scatters."""

    def __init__(self, xp: Any, fold: Expression, constant: Expression, rows: Expression) -> None:
        self.xp, self.fold, self.constant, self.rows = xp, fold, constant, rows

    def _weights(self, x: Any, ids: Any) -> tuple[Any, Any]:
        peaks = self.fold(self.constant(x), ids, "max")
        return peaks, self.xp.exp(x - self.rows(peaks, ids))

    def softmax(self, x: Any, ids: Any) -> Any:
        _, weights = self._weights(x, ids)
        return weights / self.rows(self.fold(weights, ids, "sum"), ids)

    def reduce(self, x: Any, ids: Any, reduce: str) -> Any:
        if reduce == "logsumexp":
            peaks, weights = self._weights(x, ids)
            return peaks + self.xp.log(self.fold(weights, ids, "sum"))
        if reduce == "mean":
            counts = self.fold(self.xp.ones_like(x if x.ndim == 1 else x[:, :1]), ids, "sum")
            return self.fold(x, ids, "sum") / counts
        return self.fold(x, ids, reduce)

    def winners(self, x: Any, ids: Any, positions: Any) -> Any:
        best = self.fold(x, ids, "max")
        bids = self.xp.where(x == self.rows(best, ids), positions, len(ids))
        return best, self.fold(bids, ids, "min")


def _job(d: Draw, width: int, size: int, ours: Expression, method: str, **options: Any) -> Job:
    """Groups of about `size` entries, of which none is empty."""
    rows, width = d.matrix(width)
    groups = max(rows // size, 1)
    ids = np.append(np.arange(groups), d.indices(groups, rows - groups))
    ids = np.sort(ids) if d.variant.spread == "sorted" else d.rng.permutation(ids)

    def by_hand(xp: Any, fold: Expression, constant: Expression, take: Expression) -> Expression:
        return partial(getattr(_Peer(xp, partial(fold, groups), constant, take), method), **options)

    return Job(
        (d.values(rows, *(width,) * (width > 1), low=-8, high=8), ids),
        ours=lambda x, ids, *_: ours(x, ids, groups),
        mlx=by_hand(mx, _mlx_fold, mx.stop_gradient, lambda a, i: a[i]),
        torch=by_hand(torch, _torch_fold, lambda x: x.detach(), lambda a, i: a.index_select(0, i)),
        numpy=by_hand(np, _numpy_fold, lambda x: x, lambda a, i: a.take(i, 0)),
        jax=by_hand(jnp, _jax_fold, lambda x: lax.stop_gradient(x), lambda a, i: a[i]),
    )


def group_reduce(d: Draw, width: int = 32, size: int = 16, reduce: GroupReduce = "sum") -> Job:
    return _job(d, width, size, partial(mi.group_reduce, reduce=reduce), "reduce", reduce=reduce)


def group_winners(d: Draw, width: int, size: int = 16, return_indices: bool = True) -> Job:
    """Peers are given each entry's position for free."""
    ours = partial(mi.group_reduce, reduce="max", return_indices=return_indices)
    job = _job(d, width, size, ours, "winners")
    x = job.inputs[0]
    positions: Data = np.arange(len(x)).reshape(-1, *[1] * (x.ndim - 1))
    return replace(job, inputs=(*job.inputs, positions), peer_inputs=1)


def group_softmax(d: Draw, width: int = 8, size: int = 16) -> Job:
    d.n //= 2
    return _job(d, width, size, mi.group_softmax, "softmax")


CASES = [
    *cases(
        "group_reduce",
        group_reduce,
        at("small cache large"),
        at("cache", width=1, size=1000, spread="zipf"),
        at("cache", reduce="max", width=4),
        at("cache", reduce="mean"),
        at("small cache", reduce="logsumexp", width=8),
        at("cache", reduce="logsumexp", width=1, transform="backward"),
    ),
    *cases(
        "group_reduce",
        group_winners,
        at("small cache large", width=32, return_indices=True),
        at("cache", width=1, return_indices=True),
    ),
    *cases(
        "group_softmax",
        group_softmax,
        at("small cache large"),
        at("small cache", width=1),
        at("cache", width=1, spread="zipf"),
        at("cache", width=4, dtype="bfloat16"),
        at("cache", width=40, spread="sorted"),
        at("small cache", transform="backward"),
    ),
]
