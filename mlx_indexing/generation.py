"""Drop-in replacements for mlx-lm's `make_sampler` and `make_logits_processors`."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import mlx.core as mx
import numpy as np

from mlx_indexing._arguments import RAISE, ArrayLike, as_int
from mlx_indexing._conversion import as_array, as_indices
from mlx_indexing._index_maps import slices_map
from mlx_indexing._native import ext
from mlx_indexing.masks import masked_fill
from mlx_indexing.sampling import apply_penalties, filter_logits, sample
from mlx_indexing.scatter import scatter


def _exclude_top_choices(
    logits: mx.array, applies: mx.array, threshold: float, spared: mx.array
) -> mx.array:
    """XTC: where it `applies`, a row keeps only its least likely token above `threshold`."""
    probabilities = mx.softmax(logits.astype(mx.float32), axis=-1)
    above = masked_fill(probabilities, probabilities <= threshold, math.inf)
    excluded = (probabilities > above.min(axis=-1, keepdims=True)) & mx.expand_dims(applies, -1)
    op = "xtc_special_tokens"
    excluded = scatter(
        op, excluded, [spared], False, slices_map(op, logits, spared, -1), (RAISE, False), None
    )
    return masked_fill(logits, excluded, -math.inf)


def make_sampler(
    temp: float = 0.0,
    top_p: float = 0.0,
    min_p: float = 0.0,
    min_tokens_to_keep: int = 1,
    top_k: int = 0,
    xtc_probability: float = 0.0,
    xtc_threshold: float = 0.1,
    xtc_special_tokens: Sequence[int] | None = None,
    seed: int | None = None,
) -> Callable[[mx.array], mx.array]:
    """A `sampler=` for `mlx_lm.generate`. Every row draws independently, XTC included.

    With a `seed` the sampler has its own random stream; without, it follows `mx.random.seed`.

    >>> mi.make_sampler(temp=0.7, top_k=1)(mx.array([[0.0, 2.0, 1.0]])).tolist()
    [1]
    """
    op = "make_sampler"
    for name, value, highest in (
        ("temp", temp, math.inf),
        ("min_p", min_p, 1),
        ("xtc_probability", xtc_probability, 1),
        ("xtc_threshold", xtc_threshold if xtc_probability else 0, 0.5),
    ):
        if not 0 <= value <= highest:
            raise ValueError(f"[{op}] {name} must be between 0 and {highest}, but is {value}")
    if temp == 0:
        return functools.partial(sample, temperature=0.0, key=mx.array([0, 0], mx.uint32))
    # mlx-lm reads these values as "off".
    top_p, top_k = top_p if 0 < top_p < 1 else 1.0, max(top_k, 0)
    spared = as_indices(op, list(xtc_special_tokens or ()), "xtc_special_tokens")
    generator = None if seed is None else np.random.default_rng(seed % 2**64)

    def sampler(logits: mx.array) -> mx.array:
        logits = as_array(op, logits)
        rows, key = logits.shape[:-1], None
        if generator is not None:
            if ext.is_tracer(logits):
                raise ValueError(
                    f"[{op}] compiling a seeded sampler would freeze its randomness: "
                    "call sample(key=...) there instead"
                )
            key = generator.integers(2**32, size=(*rows, 2), dtype=np.uint32)
        if xtc_probability == 0:
            return sample(
                logits,
                temperature=temp,
                top_k=top_k,
                top_p=top_p,
                min_p=min_p,
                min_tokens_to_keep=min_tokens_to_keep,
                key=key,
            )
        logits = filter_logits(
            logits, top_p=top_p, min_p=min_p, min_tokens_to_keep=min_tokens_to_keep
        )
        chance = (
            mx.random.uniform(shape=rows)
            if generator is None
            else as_array(op, generator.random(rows))
        )
        logits = _exclude_top_choices(logits, chance < xtc_probability, xtc_threshold, spared)
        return sample(logits, temperature=temp, top_k=top_k, key=key)

    return sampler


def _add_bias(ids: mx.array, biases: mx.array, _: ArrayLike, logits: mx.array) -> mx.array:
    op = "logit_bias"
    logits = as_array(op, logits).astype(mx.float32)
    return scatter(
        op, logits, [ids], biases, slices_map(op, logits, ids, -1), (RAISE, False), None, "sum"
    )


def _penalize(
    kind: str, penalty: float, context: int, tokens: ArrayLike, logits: mx.array
) -> mx.array:
    history = as_indices("apply_penalties", tokens, "tokens", any_empty=True)
    if history.ndim and 0 < context < history.shape[-1]:
        history = history[..., -context:]
    return apply_penalties(logits, history, stream=None, **{kind: penalty})


def make_logits_processors(
    logit_bias: Mapping[int, float] | None = None,
    repetition_penalty: float | None = None,
    repetition_context_size: int | None = 20,
    presence_penalty: float | None = None,
    presence_context_size: int | None = 20,
    frequency_penalty: float | None = None,
    frequency_context_size: int | None = 20,
) -> list[Callable[[mx.array, mx.array], mx.array]]:
    """`logits_processors=` for `mlx_lm.generate`. Each returns new float32 logits.

    A context size of None, 0 or -1 stands for the whole history.

    >>> (bias,) = mi.make_logits_processors(logit_bias={2: 5.0})
    >>> bias(mx.array([0]), mx.zeros((1, 3))).tolist()
    [[0.0, 0.0, 5.0]]
    """
    op = "make_logits_processors"
    if repetition_penalty is not None and not repetition_penalty >= 0:
        raise ValueError(
            f"[{op}] repetition_penalty cannot be negative, but is {repetition_penalty}"
        )
    processors: list[Callable[[mx.array, mx.array], mx.array]] = []
    if logit_bias:
        ids = as_indices(op, list(logit_bias), "the keys of logit_bias")
        processors.append(
            functools.partial(_add_bias, ids, as_array(op, list(logit_bias.values()), mx.float32))
        )
    for kind, penalty, context in (
        ("repetition", repetition_penalty, repetition_context_size),
        ("presence", presence_penalty, presence_context_size),
        ("frequency", frequency_penalty, frequency_context_size),
    ):
        if not penalty:
            continue
        name = f"{kind}_context_size"
        size = 0 if context is None else as_int(op, name, context)
        if size < -1:
            raise ValueError(f"[{op}] {name} must be -1 or more, but is {size}")
        processors.append(functools.partial(_penalize, kind, penalty, size))
    return processors
