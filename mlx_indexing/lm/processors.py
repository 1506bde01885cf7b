"""A drop-in replacement for mlx-lm's `make_logits_processors`."""

import functools
from collections.abc import Callable, Mapping

import mlx.core as mx

from mlx_indexing._arguments import STRICT, as_int
from mlx_indexing._conversion import as_array, as_indices
from mlx_indexing._types import ArrayLike
from mlx_indexing.ops._index_maps import slices_map
from mlx_indexing.ops.sampling import apply_penalties
from mlx_indexing.ops.scatter import scatter


def _add_bias(ids: mx.array, biases: mx.array, _: ArrayLike, logits: mx.array) -> mx.array:
    op = "logit_bias"
    logits = as_array(op, logits).astype(mx.float32)
    return scatter(
        op, logits, [ids], biases, slices_map(op, logits, ids, -1), STRICT, None, reduce="sum"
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
