"""A drop-in replacement for mlx-lm's `make_logits_processors`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_indexing._arguments import STRICT, as_int
from mlx_indexing._conversion import as_array, as_indices
from mlx_indexing._types import MAX_SIZE, ArrayLike
from mlx_indexing.ops._index_maps import slices_map
from mlx_indexing.ops._sampler_arguments import FREQUENCY, PRESENCE, REPETITION, Setting
from mlx_indexing.ops.sampling import apply_penalties
from mlx_indexing.ops.scatter import scatter

Processor = Callable[[mx.array, mx.array], mx.array]


def error_for_ids(name: str, ids: Any, vocabulary: int) -> IndexError | None:
    ids = np.asarray(ids)
    outside = ids[(ids < 0) | (ids >= vocabulary)]
    if not outside.size:
        return None
    return IndexError(
        f"[{name}] token {outside[0]} is out of bounds for a vocabulary of {vocabulary}"
    )


class LogitBias:
    def __init__(self, op: str, biases: Mapping[int, float]) -> None:
        # In NumPy, because a batch joins the biases of its rows on the host.
        self.ids = np.array(as_indices(op, list(biases), "the keys of logit_bias"))
        values = np.array(as_array(op, list(biases.values()), mx.float32))
        # mlx-lm normalises the logits, which would turn +inf into NaN.
        self.values = np.minimum(values, np.finfo(np.float32).max)
        if any(map(math.isnan, self.values)):
            raise ValueError(f"[{op}] logit_bias holds NaN")

    def error_for(self, vocabulary: int) -> IndexError | None:
        return error_for_ids("logit_bias", self.ids, vocabulary)

    def __call__(self, _: ArrayLike, logits: mx.array) -> mx.array:
        op = "logit_bias"
        logits, ids = as_array(op, logits).astype(mx.float32), mx.array(self.ids)
        if logits.ndim and (error := self.error_for(logits.shape[-1])):
            raise error
        index_map = slices_map(op, logits, ids, -1)
        return scatter(op, logits, [ids], self.values, index_map, STRICT, None, reduce="sum")


@dataclass(frozen=True)
class Penalty:
    kind: Setting
    value: float
    context: int  # how many of the latest tokens it sees

    def __call__(self, tokens: ArrayLike, logits: mx.array) -> mx.array:
        history = as_indices("apply_penalties", tokens, "tokens", any_empty=True)
        if history.ndim and self.context < history.shape[-1]:
            history = history[..., -self.context :]
        return apply_penalties(logits, history, stream=None, **{self.kind.name: self.value})


def make_logits_processors(
    logit_bias: Mapping[int, float] | None = None,
    repetition_penalty: float | None = None,
    repetition_context_size: int | None = 20,
    presence_penalty: float | None = None,
    presence_context_size: int | None = 20,
    frequency_penalty: float | None = None,
    frequency_context_size: int | None = 20,
) -> list[Processor]:
    """The `logits_processors=` for `mlx_lm.generate`.

    Args:
        logit_bias: What to add to the logit of each token.
        repetition_penalty, presence_penalty, frequency_penalty: As in `apply_penalties`. None or 0
            is off.
        repetition_context_size, presence_context_size, frequency_context_size: How many of the
            latest tokens each penalty sees. None, 0 and -1 stand for the whole history.

    Returns:
        A list of functions from `(tokens, logits)` to new float32 logits.

    >>> (bias,) = mi.make_logits_processors(logit_bias={2: 5.0})
    >>> bias(mx.array([0]), mx.zeros((1, 3))).tolist()
    [[0.0, 0.0, 5.0]]
    """
    op = "make_logits_processors"
    if repetition_penalty is not None and not repetition_penalty >= 0:
        raise ValueError(
            f"[{op}] repetition_penalty cannot be negative, but is {repetition_penalty}"
        )
    processors: list[Processor] = [LogitBias(op, logit_bias)] if logit_bias else []
    for kind, penalty, context in (
        (REPETITION, repetition_penalty, repetition_context_size),
        (PRESENCE, presence_penalty, presence_context_size),
        (FREQUENCY, frequency_penalty, frequency_context_size),
    ):
        if not penalty:
            continue
        kind.check(op, penalty, f"{kind.name}_penalty")
        name = f"{kind.name}_context_size"
        size = 0 if context is None else as_int(op, name, context)
        if size < -1:
            raise ValueError(f"[{op}] {name} must be -1 or more, but is {size}")
        window = size if 0 < size < MAX_SIZE else MAX_SIZE
        processors.append(Penalty(kind, float(penalty), window))
    return processors
