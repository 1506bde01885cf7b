"""Benchmark cases for the selective scan and the scan by any function."""

from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

import mlx_indexing as mi

from .case import Draw, Job, at, cases
from .libraries import jnp, lax, torch
from .scan_cases import linear_scan


def _looped(xp: Any, unstack: Any, x: Any, delta: Any, A: Any, B: Any, C: Any, D: Any) -> Any:
    """The loop of mlx-lm's Mamba."""
    state, ys = 0, []
    for x_t, delta_t, B_t, C_t in zip(*map(unstack, (x, delta, B, C)), strict=True):
        state = xp.exp(delta_t[..., None] * A) * state + (delta_t * x_t)[..., None] * B_t[:, None]
        ys.append((state @ C_t[..., None]).squeeze(-1))
    return xp.stack(ys, 1) + D * x


def _in_jax(x: Any, delta: Any, A: Any, B: Any, C: Any, D: Any) -> Any:
    # With channels as the state's last axis, XLA's loop is over twice as fast.
    rates = A.T

    def step(state: Any, inputs: tuple[Any, ...]) -> tuple[Any, Any]:
        x_t, delta_t, B_t, C_t = inputs
        state = (
            jnp.exp(delta_t[:, None] * rates) * state + (delta_t * x_t)[:, None] * B_t[..., None]
        )
        return state, jnp.einsum("bnc,bn->bc", state, C_t)

    start = jnp.zeros((len(x), *rates.shape), x.dtype)
    ys = lax.scan(step, start, tuple(a.swapaxes(0, 1) for a in (x, delta, B, C)))[1]
    return ys.swapaxes(0, 1) + D * x


def selective_scan(d: Draw, channels: int = 1536, state: int = 16, batch: int = 1) -> Job:
    d.n = d.n * 16 // state // batch
    steps, channels = d.matrix(channels)
    signal, projection = (batch, steps, channels), (batch, steps, state)
    return Job(
        (
            d.values(*signal),
            d.values(*signal, low=0.001, high=0.2),
            d.values(channels, state, low=-state, high=-1),
            d.values(*projection),
            d.values(*projection),
            d.values(channels),
        ),
        ours=lambda *inputs: mi.selective_scan(*inputs)[0],
        mlx=partial(_looped, mx, lambda a: [a[:, t] for t in range(steps)]),
        torch=partial(_looped, torch, lambda a: a.unbind(1)),
        numpy=partial(_looped, np, lambda a: a.swapaxes(0, 1)),
        jax=_in_jax,
    )


def _compose(earlier: tuple[Any, Any], later: tuple[Any, Any]) -> tuple[Any, Any]:
    return earlier[0] * later[0], later[0] * earlier[1] + later[1]


def associative_scan(d: Draw, steps: int = 512) -> Job:
    """The linear recurrence, which the libraries without such a scan take in a loop."""
    return replace(
        linear_scan(d, steps),
        ours=lambda a, b: mi.associative_scan(_compose, (a, b))[1],
        jax=lambda a, b: lax.associative_scan(_compose, (a, b))[1],
    )


CASES = [
    *cases(
        "selective_scan",
        selective_scan,
        at("small cache"),
        at("cache", dtype="bfloat16"),
        at("cache", channels=512, batch=8),
        at("cache", channels=1024, state=128),
        at("small cache", transform="backward"),
    ),
    *cases(
        "associative_scan",
        associative_scan,
        at("small cache"),
        at("small cache", steps=16384),
        at("small", transform="backward"),
    ),
]
