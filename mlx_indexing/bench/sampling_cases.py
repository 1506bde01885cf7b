"""Benchmark cases for the sampler, at real vocabulary sizes. Stock MLX is mlx-lm here.

Everyone gets log-probabilities, which spares the peers a normalisation.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

import mlx_indexing as mi

from .case import Data, Draw, Job, at, cases
from .libraries import jax, jnp, lax, mlx_lm_sampling, torch

TEMPERATURE = 0.8
# Room for rounding at the edge of the kept set when a drawn token is checked.
SLACK = 0.02
RNG = np.random.default_rng(0)


@dataclass(frozen=True)
class Filters:
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def drop(self, xp: Any, ranked: Any, best: Any) -> Any:
        """`ranked` without what top-p and min-p remove. Only top-p needs it sorted."""
        if self.top_p < 1:
            mass = xp.exp(ranked)
            ranked = xp.where(mass.cumsum(-1) - mass < self.top_p, ranked, -np.inf)
        if self.min_p:
            ranked = xp.where(ranked >= best + float(np.log(self.min_p)), ranked, -np.inf)
        return ranked

    def draw(self, xp: Any, ranked: Any, best: Any, uniform: Any) -> Any:
        """A position by inverse CDF, which beats a random number for each token."""
        cdf = xp.exp((self.drop(xp, ranked, best) - best) / TEMPERATURE).cumsum(-1)
        return (cdf < uniform * cdf[:, -1:]).sum(-1)[:, None]


def _logprobs(d: Draw, batch: int, vocab: int, flat: bool) -> Data:
    """Peaked rows have a nucleus of tens of tokens, and flat ones of most of the vocabulary."""
    logits = d.rng.standard_normal((batch, vocab), np.float32) * (0.5 if flat else 5)
    return d.representable(logits - np.log(np.exp(logits).sum(-1, keepdims=True)))


def _torch_sample(filters: Filters, logprobs: Any) -> Any:
    if filters.top_k:
        ranked, ids = logprobs.topk(filters.top_k)
    else:
        ranked, ids = logprobs.sort(descending=True) if filters.top_p < 1 else (logprobs, None)
    ranked = ranked.float()
    uniform = torch.rand(len(ranked), 1, device=ranked.device)
    place = filters.draw(torch, ranked, ranked.amax(-1, keepdim=True), uniform)
    return (place if ids is None else ids.gather(-1, place))[:, 0]


def _jax_sample(filters: Filters, logprobs: Any) -> Any:
    ranked, ids = logprobs.astype("float32"), None
    if filters.top_k or filters.top_p < 1:
        ranked, ids = lax.top_k(ranked, filters.top_k or ranked.shape[-1])
    uniform = jax.random.uniform(jax.random.key(0), (len(ranked), 1))
    place = filters.draw(jnp, ranked, ranked.max(-1, keepdims=True), uniform)
    return (place if ids is None else jnp.take_along_axis(ids, place, -1))[:, 0]


def _numpy_ranked(filters: Filters, logprobs: Data) -> Data:
    if filters.top_k:
        logprobs = np.partition(logprobs, -filters.top_k)[:, -filters.top_k :]
    return np.sort(logprobs)[:, ::-1] if filters.top_k or filters.top_p < 1 else logprobs


def _numpy_sample(filters: Filters, logprobs: Data) -> Any:
    # NumPy sorts values much faster than it ranks them, so the token is found by its value.
    ranked = _numpy_ranked(filters, logprobs)
    uniform = RNG.random((len(ranked), 1), np.float32)
    place = filters.draw(np, ranked, ranked.max(-1, keepdims=True), uniform)
    if ranked is logprobs:
        return place[:, 0]
    return (logprobs == np.take_along_axis(ranked, place, -1)).argmax(-1)


def _lowest_kept(filters: Filters, logprobs: Data) -> Any:
    ranked = _numpy_ranked(filters, logprobs)
    kept = filters.drop(np, ranked, ranked.max(-1, keepdims=True))
    return kept.min(-1, keepdims=True, where=kept > -np.inf, initial=0)


def sample(d: Draw, vocab: int, batch: int = 1, flat: bool = False, **settings: Any) -> Job:
    """Draws differ between libraries, so the check is that each token is one of the kept."""
    logprobs, filters = _logprobs(d, batch, vocab, flat), Filters(**settings)
    loose = Filters(filters.top_k, filters.top_p + SLACK, filters.min_p * (1 - SLACK))
    lowest = _lowest_kept(loose, logprobs)
    return Job(
        (logprobs,),
        ours=partial(mi.sample, temperature=TEMPERATURE, **settings),
        mlx=mlx_lm_sampling and mlx_lm_sampling.make_sampler(TEMPERATURE, **settings),
        torch=partial(_torch_sample, filters),
        numpy=partial(_numpy_sample, filters),
        jax=partial(_jax_sample, filters),
        canonical=lambda tokens: np.take_along_axis(logprobs, tokens[:, None], -1) >= lowest,
        interfaces=("mi", "compile"),
    )


def filter_logits(d: Draw, vocab: int, batch: int, top_k: int) -> Job:
    return Job(
        (_logprobs(d, batch, vocab, flat=False),),
        ours=lambda x: mi.filter_logits(x, top_k=top_k),
        mlx=mlx_lm_sampling and (lambda x: mlx_lm_sampling.apply_top_k(x, top_k)),
        torch=lambda x: torch.where(x < x.topk(top_k).values[:, -1:], -np.inf, x),
        numpy=lambda x: np.where(x < np.partition(x, -top_k)[:, -top_k, None], -np.inf, x),
        jax=lambda x: jnp.where(x < lax.top_k(x, top_k)[0].min(-1, keepdims=True), -np.inf, x),
        interfaces=("mi", "compile"),
    )


def top_logprobs(d: Draw, vocab: int, batch: int, n: int) -> Job:
    """Ties leave the ids open, so only the values are compared."""

    def in_mlx(x: mx.array) -> mx.array:
        return mx.sort(mx.topk(x, n))[:, ::-1] - mx.logsumexp(x, -1, keepdims=True)

    def in_numpy(x: Data) -> Any:
        best = np.sort(np.partition(x, -n)[:, -n:])[:, ::-1]
        return best - best[:, :1] - np.log(np.exp(x - best[:, :1]).sum(-1, keepdims=True))

    return Job(
        (_logprobs(d, batch, vocab, flat=False),),
        ours=lambda x: mi.top_logprobs(x, n)[0],
        mlx=in_mlx,
        torch=lambda x: x.log_softmax(-1, dtype=torch.float32).topk(n).values,
        numpy=in_numpy,
        jax=lambda x: lax.top_k(jax.nn.log_softmax(x.astype("float32")), n)[0],
    )


def verify_draft(d: Draw, vocab: int, batch: int, length: int = 4) -> Job:
    """The draft equals the target but for its last token, which the target forbids."""
    target = _logprobs(d, batch * (length + 1), vocab, flat=False).reshape(batch, -1, vocab)
    draft, tokens = target[:, :length].copy(), target[:, :length].argmax(-1)
    target[np.arange(batch), length - 1, tokens[:, -1]] = -np.inf
    uniform = d.rng.random((batch, length + 1), np.float32)

    def by_hand(xp: Any, softmax: Any, along: Any, p: Any, t: Any, q: Any, u: Any) -> Any:
        """Gives the token drawn at the first rejection, and how many came before it."""
        p, q = softmax(p[:, :length] / TEMPERATURE), softmax(q / TEMPERATURE)
        p_t, q_t = (along(x, t[..., None], -1)[..., 0] for x in (p, q))
        accepted = ((u[:, :length] * q_t < p_t) * 1).cumprod(-1).sum(-1)
        row = accepted[:, None, None]
        residual = along(p, row, 1)[:, 0] - along(q, row, 1)[:, 0]
        cdf = xp.where(residual > 0, residual, 0).cumsum(-1)
        return (cdf < u[:, length:] * cdf[:, -1:]).sum(-1), accepted

    def numpy_softmax(x: Data) -> Any:
        weights = np.exp(x - x.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    return Job(
        (target, tokens, draft, uniform),
        ours=lambda p, t, q, _: mi.verify_draft(p, t, q, temperature=TEMPERATURE),
        mlx=partial(by_hand, mx, partial(mx.softmax, axis=-1), mx.take_along_axis),
        torch=torch
        and partial(by_hand, torch, partial(torch.softmax, dim=-1), torch.take_along_dim),
        numpy=partial(by_hand, np, numpy_softmax, np.take_along_axis),
        jax=jax and partial(by_hand, jnp, jax.nn.softmax, jnp.take_along_axis),
        canonical=lambda _, accepted: accepted,
        peer_inputs=1,
    )


def apply_penalties(d: Draw, vocab: int, batch: int, history: int = 256) -> Job:
    penalty = 1.25

    def penalised(xp: Any, seen: Any) -> Any:
        return xp.where(seen < 0, seen * penalty, seen / penalty)

    def in_numpy(x: Data, tokens: Data) -> Data:
        x = x.copy()
        np.put_along_axis(x, tokens, penalised(np, np.take_along_axis(x, tokens, -1)), -1)
        return x

    return Job(
        (_logprobs(d, batch, vocab, flat=False), d.indices(vocab, batch, d.near(history))),
        ours=lambda x, tokens: mi.apply_penalties(x, tokens, repetition=penalty),
        mlx=lambda x, t: mx.put_along_axis(x, t, penalised(mx, mx.take_along_axis(x, t, -1)), -1),
        torch=lambda x, t: x.scatter(-1, t, penalised(torch, x.gather(-1, t))),
        numpy=in_numpy,
        jax=lambda x, t: jnp.put_along_axis(
            x, t, penalised(jnp, jnp.take_along_axis(x, t, -1)), -1, inplace=False
        ),
    )


CASES = [
    *cases(
        "sample",
        sample,
        at("small", vocab=32000),
        at("small", vocab=32000, top_p=0.9),
        at("small", vocab=151936, top_p=0.9),
        at("small", vocab=151936, top_p=0.9, flat=True),
        at("small", vocab=151936, top_p=0.9, dtype="bfloat16"),
        at("small", vocab=151936, top_k=40),
        at("small", vocab=128256, min_p=0.05),
        at("small", vocab=262144, top_k=64, top_p=0.95, dtype="bfloat16"),
        at("small", vocab=49152, batch=8, top_k=40, top_p=0.9, min_p=0.05, flat=True),
        at("large", vocab=32000, batch=64, top_p=0.9),
        at("large", vocab=151936, batch=64, top_k=40, top_p=0.9, dtype="bfloat16"),
        at("large", vocab=262144, batch=16, min_p=0.05, flat=True),
        at("huge", vocab=262144, batch=64, top_p=0.9, flat=True),
    ),
    *cases("filter_logits", filter_logits, at("small", vocab=151936, batch=2, top_k=40)),
    *cases(
        "top_logprobs",
        top_logprobs,
        at("small", vocab=151936, batch=1, n=5),
        at("large", vocab=151936, batch=32, n=20, dtype="bfloat16"),
    ),
    *cases(
        "verify_draft",
        verify_draft,
        at("small", vocab=49152, batch=1),
        at("large", vocab=151936, batch=8),
    ),
    *cases(
        "apply_penalties",
        apply_penalties,
        at("small", vocab=151936, batch=1),
        at("large", vocab=151936, batch=64, spread="zipf"),
    ),
]
