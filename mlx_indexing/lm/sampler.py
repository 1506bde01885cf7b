"""A drop-in replacement for mlx-lm's `make_sampler`."""

import functools
import math
from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from mlx_indexing._arguments import STRICT
from mlx_indexing._conversion import as_array, as_indices
from mlx_indexing._native import ext
from mlx_indexing.ops._index_maps import slices_map
from mlx_indexing.ops.masks import masked_fill
from mlx_indexing.ops.sampling import filter_logits, sample
from mlx_indexing.ops.scatter import scatter


def _exclude_top_choices(
    logits: mx.array, applies: mx.array, threshold: float, spared: mx.array
) -> mx.array:
    """XTC: where it `applies`, a row keeps only its least likely token above `threshold`."""
    probabilities = mx.softmax(logits.astype(mx.float32), axis=-1)
    above = masked_fill(probabilities, probabilities <= threshold, math.inf)
    excluded = (probabilities > above.min(axis=-1, keepdims=True)) & mx.expand_dims(applies, -1)
    op = "xtc_special_tokens"
    excluded = scatter(
        op, excluded, [spared], False, slices_map(op, logits, spared, -1), STRICT, None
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

    Args:
        temp: The temperature. 0 takes the likeliest token.
        top_p, min_p, min_tokens_to_keep, top_k: As in `sample`, but a `top_p` of 0 keeps every
            token.
        xtc_probability: The chance that a row loses its top choices (XTC).
        xtc_threshold: Of the tokens likelier than this, only the least likely then stays.
        xtc_special_tokens: Tokens that XTC never removes.
        seed: Gives the sampler its own random stream. None follows `mx.random.seed`.

    Returns:
        A function from logits of shape `[..., vocabulary]` to uint32 tokens of shape `[...]`.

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
