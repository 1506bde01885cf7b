"""A drop-in replacement for mlx-lm's `make_sampler`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_indexing._arguments import STRICT, as_int
from mlx_indexing._conversion import as_array, as_indices
from mlx_indexing._native import ext
from mlx_indexing._types import MAX_SIZE, ArrayLike
from mlx_indexing.lm.processors import error_for_ids
from mlx_indexing.ops._index_maps import slices_map
from mlx_indexing.ops._sampler_arguments import (
    MIN_P,
    NO_TOKEN,
    TEMPERATURE,
    FailureMode,
    Setting,
    as_min_tokens,
)
from mlx_indexing.ops.masks import masked_fill
from mlx_indexing.ops.sampling import filter_logits, sample
from mlx_indexing.ops.scatter import scatter

_XTC_PROBABILITY = Setting("xtc_probability", off=0.0, lowest=0, highest=1)
_XTC_THRESHOLD = Setting("xtc_threshold", off=0.5, lowest=0, highest=0.5)
_UNUSED_KEY = np.zeros(2, np.uint32)


class Xtc(NamedTuple):
    probability: ArrayLike
    threshold: ArrayLike
    spared: tuple[int, ...]


class Settings(NamedTuple):
    """A sampler's settings. Those that are array-like may hold a value for each row."""

    temperature: ArrayLike = 0.0
    top_k: ArrayLike = 0
    top_p: ArrayLike = 1.0
    min_p: ArrayLike = 0.0
    min_tokens_to_keep: int = 1
    xtc: Xtc | None = None

    def filters(self) -> dict[str, Any]:
        """As the keywords of `sample`."""
        return {name: value for name, value in self._asdict().items() if name != "xtc"}


class Randomness(NamedTuple):
    """For each row, its key and the toss that decides XTC. None follows `mx.random.seed`."""

    key: ArrayLike | None = None
    toss: ArrayLike | None = None


def _exclude_top_choices(logits: mx.array, xtc: Xtc, toss: ArrayLike | None) -> mx.array:
    """Where XTC applies, a row keeps only its least likely token above the threshold."""
    op = "xtc_special_tokens"
    toss = mx.random.uniform(shape=logits.shape[:-1]) if toss is None else as_array(op, toss)
    applies = mx.expand_dims(toss < as_array(op, xtc.probability), -1)
    threshold = mx.expand_dims(as_array(op, xtc.threshold), -1)
    probabilities = mx.softmax(logits.astype(mx.float32), axis=-1)
    above = masked_fill(probabilities, probabilities <= threshold, math.inf)
    excluded = (probabilities > above.min(axis=-1, keepdims=True)) & applies
    spared = as_indices(op, xtc.spared)
    excluded = scatter(
        op, excluded, [spared], False, slices_map(op, logits, spared, -1), STRICT, None
    )
    return masked_fill(logits, excluded, -math.inf)


def draw(
    logits: mx.array, settings: Settings, randomness: Randomness, mode: FailureMode
) -> mx.array:
    """In "fill" mode, a row that cannot be sampled gives NO_TOKEN."""
    filters = settings.filters()
    if settings.xtc is not None:
        # mlx-lm puts XTC between these filters and top-k.
        earlier = {name: filters.pop(name) for name in ("top_p", "min_p", "min_tokens_to_keep")}
        logits = filter_logits(logits, mode=mode, **earlier)
        logits = _exclude_top_choices(logits, settings.xtc, randomness.toss)
    tokens: mx.array = sample(logits, key=randomness.key, mode=mode, fill_value=NO_TOKEN, **filters)
    return tokens


class Sampler:
    """What `make_sampler` returns. A batch reads its settings, to draw for many in one call."""

    def __init__(self, settings: Settings, seed: int | None = None) -> None:
        self.settings = settings
        self._generator = None if seed is None else np.random.default_rng(seed % 2**64)

    def next_randomness(self, logits: mx.array, rows: tuple[int, ...]) -> Randomness:
        """Advances a seeded sampler by one draw for each of `rows`."""
        if self.settings.temperature == 0:
            return Randomness(key=_UNUSED_KEY)
        if self._generator is None:
            return Randomness()
        if ext.is_tracer(logits):
            raise ValueError(
                "[make_sampler] compiling a seeded sampler would freeze its randomness: "
                "call sample(key=...) there instead"
            )
        key = self._generator.integers(2**32, size=(*rows, 2), dtype=np.uint32)
        return Randomness(key, self._generator.random(rows) if self.settings.xtc else None)

    def error_for(self, vocabulary: int) -> IndexError | None:
        xtc = self.settings.xtc
        return error_for_ids("xtc_special_tokens", xtc.spared, vocabulary) if xtc else None

    def __call__(self, logits: mx.array, mode: FailureMode = "raise") -> mx.array:
        logits = as_array("make_sampler", logits)
        return draw(logits, self.settings, self.next_randomness(logits, logits.shape[:-1]), mode)


GREEDY = Sampler(Settings())


def unsampleable_error() -> ValueError:
    return ValueError(
        "[sample] the next token cannot be sampled: after any bias, penalty or grammar, the logits "
        "hold NaN or nothing above -inf"
    )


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
    # mlx-lm looks only at the settings that take effect.
    if temp == 0:
        return Sampler(Settings())
    TEMPERATURE.check(op, temp, "temp")
    MIN_P.check(op, min_p)
    _XTC_PROBABILITY.check(op, xtc_probability)
    xtc = None
    if xtc_probability:
        _XTC_THRESHOLD.check(op, xtc_threshold)
        spared = as_indices(op, list(xtc_special_tokens or ()), "xtc_special_tokens")
        xtc = Xtc(float(xtc_probability), float(xtc_threshold), tuple(np.array(spared).flat))
    settings = Settings(
        temperature=float(temp),
        # mlx-lm reads what lies outside these ranges as "off".
        top_k=min(as_int(op, "top_k", top_k), MAX_SIZE) if top_k > 0 else 0,
        top_p=float(top_p) if 0 < top_p < 1 else 1.0,
        min_p=float(min_p),
        min_tokens_to_keep=as_min_tokens(op, min_tokens_to_keep) if min_p else 1,
        xtc=xtc,
    )
    return Sampler(settings, seed)
