"""Drawing tokens from logits, with no sort. All arithmetic is float32."""

import math
from typing import Literal, overload

import mlx.core as mx

from mlx_indexing._arguments import DROP, as_size, bounds_of, check_broadcasts
from mlx_indexing._conversion import as_array, as_indices
from mlx_indexing._ext import Fold
from mlx_indexing._native import ext
from mlx_indexing._types import ArrayLike, Stream
from mlx_indexing.ops._index_maps import elements_map
from mlx_indexing.ops._sampler_arguments import (
    FREQUENCY,
    NO_TOKEN,
    PRESENCE,
    REPETITION,
    FailureMode,
    Order,
    Setting,
    as_fill_token,
    as_filters,
    as_keys,
    as_logits,
    as_mask,
    as_setting,
    for_each_row,
    is_filling,
    random_keys,
    run_sampler,
    with_last_axis,
)

# Added to the key of `verify_draft`, so that a draft drawn with the same key is still independent.
_VERIFYING_SALT = (0xC2B2AE3D, 0x27D4EB2F)


@overload
def sample(
    logits: ArrayLike,
    *,
    temperature: ArrayLike = ...,
    top_k: ArrayLike = ...,
    top_p: ArrayLike = ...,
    min_p: ArrayLike = ...,
    min_tokens_to_keep: int = ...,
    order: Order = ...,
    allowed: ArrayLike | None = ...,
    key: ArrayLike | None = ...,
    mode: FailureMode = ...,
    fill_value: int = ...,
    return_logprobs: Literal[False] = ...,
    stream: Stream = ...,
) -> mx.array: ...
@overload
def sample(
    logits: ArrayLike,
    *,
    temperature: ArrayLike = ...,
    top_k: ArrayLike = ...,
    top_p: ArrayLike = ...,
    min_p: ArrayLike = ...,
    min_tokens_to_keep: int = ...,
    order: Order = ...,
    allowed: ArrayLike | None = ...,
    key: ArrayLike | None = ...,
    mode: FailureMode = ...,
    fill_value: int = ...,
    return_logprobs: Literal[True],
    stream: Stream = ...,
) -> tuple[mx.array, mx.array]: ...
def sample(
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
    min_tokens_to_keep: int = 1,
    order: Order = "mlx_lm",
    allowed: ArrayLike | None = None,
    key: ArrayLike | None = None,
    mode: FailureMode = "raise",
    fill_value: int = 0,
    return_logprobs: bool = False,
    stream: Stream = None,
) -> mx.array | tuple[mx.array, mx.array]:
    """Draws a token for each row of `logits`.

    Rows draw independently, also from one `key`. With a key for each row, a row's token depends
    only on its own logits, settings and key. The temperature, `top_k`, `top_p` and `min_p` are
    each one value, or one for each row.

    Args:
        logits: Real scores of shape `[..., vocabulary]`. They need not be normalised.
        temperature: Divides the logits. 0 takes the likeliest token.
        top_k: Keeps this many of the likeliest tokens. 0 keeps all.
        top_p: Keeps the fewest likeliest tokens whose probabilities add up to this, and any that
            tie with the last.
        min_p: Keeps the tokens that are at least this share as likely as the likeliest.
        min_tokens_to_keep: How many tokens `min_p` must spare. In transformers' order, the other
            filters spare them too.
        order: "mlx_lm" filters before the temperature, and "transformers" after it.
        allowed: The only tokens that count, before any other filter: a bool for each token, or
            32-bit words in which bit `i % 32` of word `i // 32` allows token `i`, as llguidance
            and xgrammar write them. Tokens past its end are not allowed.
        key: A key of `mx.random.key`, or one for each row, of shape `[..., 2]`. None follows
            `mx.random.seed`.
        mode: What a row gives that holds NaN or nothing above -inf, or whose own setting is
            out of range. "raise" is a ValueError, and "fill" is `fill_value`, with a
            log-probability of 0.
        fill_value: A negative one wraps, as in `astype(mx.uint32)`.
        return_logprobs: Whether to add each token's float32 log-probability after filtering.

    Returns:
        uint32 tokens of shape `logits.shape[:-1]`, or `(tokens, logprobs)`.

    >>> logits = mx.array([[0.0, 9.0, 1.0], [5.0, 0.0, 1.0]])
    >>> mi.sample(logits, temperature=[0.0, 0.8], top_p=0.9).tolist()
    [1, 0]
    """
    op = "sample"
    logits = as_logits(op, logits, stream)
    rows = logits.shape[:-1]
    if key is None:
        logits = ext.fix_shape(op, logits, stream=stream)
        keys = random_keys(rows, stream)
    else:
        keys = as_keys(op, key, rows)
        is_greedy = isinstance(temperature, int | float) and temperature == 0
        if not is_greedy:
            keys = for_each_row(op, keys, logits, stream)
    tokens, logprobs = run_sampler(
        op,
        logits,
        as_filters(
            op, rows, temperature, top_k, top_p, min_p, min_tokens_to_keep, order, mode, stream
        ),
        allowed=as_mask(op, allowed, logits),
        key=keys,
        fill=as_fill_token(op, fill_value) if is_filling(op, mode) else None,
        stream=stream,
    )
    return (tokens, logprobs) if return_logprobs else tokens


def filter_logits(
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
    min_tokens_to_keep: int = 1,
    order: Order = "mlx_lm",
    allowed: ArrayLike | None = None,
    mode: FailureMode = "raise",
    stream: Stream = None,
) -> mx.array:
    """`logits` with -inf at the tokens that `sample` cannot draw. The others are unchanged.

    Args:
        logits: Real scores of shape `[..., vocabulary]`.
        temperature, top_k, top_p, min_p, min_tokens_to_keep, order, allowed: As in `sample`.
        mode: With "fill", a row that cannot be sampled stays as it is, and is no error.

    Returns:
        An array of the shape of `logits`. Integers give float32.

    >>> mi.filter_logits([1.0, 3.0, 2.0], top_k=2).tolist()
    [-inf, 3.0, 2.0]
    """
    op = "filter_logits"
    given = as_array(op, logits)
    logits = as_logits(op, given, stream)
    rows = logits.shape[:-1]
    (removed,) = run_sampler(
        op,
        logits,
        as_filters(
            op, rows, temperature, top_k, top_p, min_p, min_tokens_to_keep, order, mode, stream
        ),
        allowed=as_mask(op, allowed, logits),
        key=None,
        fill=NO_TOKEN if is_filling(op, mode) else None,
        stream=stream,
    )
    kept = given if given.dtype == mx.float64 else logits
    return ext.select(op, removed, mx.array(-math.inf, kept.dtype), kept, stream=stream)


def top_logprobs(
    logits: ArrayLike, n: int, *, tokens: ArrayLike | None = None, stream: Stream = None
) -> tuple[mx.array, mx.array]:
    """The log-softmax of each row's `n` likeliest tokens, without normalising the rest.

    Args:
        logits: Real scores of shape `[..., vocabulary]`.
        n: How many tokens to give, best first. Ties go to the lower id.
        tokens: A token for each row, such as the one drawn, which becomes an extra first column.

    Returns:
        `(logprobs, ids)`, float32 and int32, of shape `[..., n]`, or `[..., 1 + n]` with `tokens`.

    >>> logprobs, ids = mi.top_logprobs(mx.log(mx.array([1.0, 5.0, 4.0])), 2, tokens=0)
    >>> ids.tolist(), [round(p, 3) for p in mx.exp(logprobs).tolist()]
    ([0, 1, 2], [0.1, 0.5, 0.4])
    """
    op = "top_logprobs"
    logits = as_logits(op, logits, stream)
    own = None if tokens is None else as_indices(op, tokens, "tokens")
    if own is not None:
        check_broadcasts(op, "tokens", own.shape, logits.shape[:-1])
    ids, logprobs = ext.top_logprobs(op, logits, as_size(op, "n", n), tokens=own, stream=stream)
    return logprobs, ids


def verify_draft(
    logits: ArrayLike,
    draft_tokens: ArrayLike,
    draft_logits: ArrayLike | None = None,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
    min_tokens_to_keep: int = 1,
    order: Order = "mlx_lm",
    allowed: ArrayLike | None = None,
    key: ArrayLike | None = None,
    mode: FailureMode = "raise",
    fill_value: int = 0,
    stream: Stream = None,
) -> tuple[mx.array, mx.array]:
    """Speculative decoding by rejection sampling: accepts the start of a draft, and adds a token.

    `tokens[..., :accepted + 1]` is distributed exactly as `sample`'s own draws from `logits`.

    Args:
        logits: The target model's, of shape `[..., k + 1, vocabulary]`. Row `i` scores the token
            that follows the first `i` of the draft.
        draft_tokens: Of shape `[..., k]`. A shorter draft is padded with -1.
        draft_logits: Of shape `[..., k, vocabulary]`: the logits from which `sample` drew the
            draft, with the same filters and `allowed`. None suits a draft that was chosen in any
            other way, such as greedily or from the prompt.
        temperature, top_k, top_p, min_p, min_tokens_to_keep, order, key, mode: As in `sample`,
            with one value, or one for each sequence.
        allowed: As in `sample`, for each row of `logits`.
        fill_value: Also stands in the places after the last token.

    Returns:
        `(tokens, accepted)`: uint32 of shape `[..., k + 1]`, and int32 of shape `[...]`.

    >>> logits = mx.array([[0.0, 9.0, 0.0], [0.0, 0.0, 9.0], [9.0, 0.0, 0.0]])
    >>> tokens, accepted = mi.verify_draft(logits, [1, 1], top_k=1)
    >>> tokens[: accepted.item() + 1].tolist()
    [1, 2]
    """
    op = "verify_draft"
    logits = ext.fix_shape(op, as_logits(op, logits, stream), stream=stream)
    draft = as_indices(op, draft_tokens, "draft_tokens", any_empty=True)
    if logits.ndim < 2 or draft.shape[-1:] != (logits.shape[-2] - 1,):
        raise ValueError(
            f"[{op}] a draft of shape [..., k] needs logits of shape [..., k + 1, vocabulary], "
            f"but they have shapes {draft.shape} and {logits.shape}"
        )
    sequences, k = logits.shape[:-2], draft.shape[-1]
    check_broadcasts(op, "draft_tokens", draft.shape, (*sequences, k))
    proposed = None
    if draft_logits is not None:
        proposed = as_logits(op, draft_logits, stream, "draft_logits")
        check_broadcasts(op, "draft_logits", proposed.shape, (*sequences, k, proposed.shape[-1]))
    filters = as_filters(
        op, sequences, temperature, top_k, top_p, min_p, min_tokens_to_keep, order, mode, stream
    ).for_each_position(stream)
    mask = as_mask(op, allowed, logits)
    fill, filler = NO_TOKEN if is_filling(op, mode) else None, as_fill_token(op, fill_value)

    with mx.stream(stream or mx.default_device()):
        if key is None:
            keys = random_keys(logits.shape[:-1], None)
        else:
            salted = as_keys(op, key, sequences) + mx.array(_VERIFYING_SALT, mx.uint32)
            keys = for_each_row(op, mx.expand_dims(salted, -2), logits, None)

        def draw(window: slice, tokens: mx.array | None, scores: mx.array | None) -> mx.array:
            def part(rows: mx.array) -> mx.array:
                return rows[..., window, :] if rows.shape[-2:-1] == (k + 1,) else rows

            return run_sampler(
                op,
                part(logits),
                filters,
                allowed=None if mask is None else part(mask),
                key=part(keys),
                fill=fill,
                draft_tokens=tokens,
                draft_logits=scores,
                stream=None,
            )[0]

        verified, following = draw(slice(k), draft, proposed), draw(slice(k, None), None, None)
        no_token = mx.array(NO_TOKEN, mx.uint32)
        stands = (verified == draft.astype(mx.uint32)) & (verified != no_token)
        places = mx.arange(k + 1)
        ends = mx.concatenate([~stands, mx.ones(following.shape, mx.bool_)], axis=-1)
        accepted = mx.where(ends, places, k).min(axis=-1)
        tokens = mx.concatenate([verified, following], axis=-1)
        is_unused = (places > mx.expand_dims(accepted, -1)) | (tokens == no_token)
        return mx.where(is_unused, mx.array(filler, mx.uint32), tokens), accepted


def apply_penalties(
    logits: ArrayLike,
    tokens: ArrayLike,
    *,
    repetition: ArrayLike = 1.0,
    presence: ArrayLike = 0.0,
    frequency: ArrayLike = 0.0,
    stream: Stream = None,
) -> mx.array:
    """`logits`, lowered at the `tokens` of each row's own history.

    Each penalty is one value, or one for each row.

    Args:
        logits: Real scores of shape `[..., vocabulary]`.
        tokens: Each row's history, of shape `[..., length]`, padded with -1. It may be shared by
            the rows.
        repetition: Divides a positive logit, and multiplies a negative one.
        presence: Is then subtracted once.
        frequency: Is then subtracted once for each occurrence.

    Returns:
        A float32 array of the shape of `logits`.

    >>> mi.apply_penalties([4.0, -4.0, 4.0], [0, 1, 1, -1], repetition=2, frequency=1).tolist()
    [1.0, -10.0, 4.0]
    """
    op = "apply_penalties"
    logits, tokens = as_logits(op, logits, stream), as_indices(op, tokens, "tokens")
    rows = logits.shape[:-1]
    check_broadcasts(op, "tokens", tokens.shape, rows + (tokens.shape or (1,))[-1:])

    def per_row(setting: Setting, value: ArrayLike) -> mx.array | None:
        return with_last_axis(as_setting(op, setting, value, rows, stream), stream)

    return penalize(
        op,
        logits,
        tokens,
        factor=per_row(REPETITION, repetition),
        once=per_row(PRESENCE, presence),
        each=per_row(FREQUENCY, frequency),
        stream=stream,
    )


def penalize(
    op: str,
    logits: mx.array,
    tokens: mx.array,
    *,
    factor: mx.array | None,
    once: mx.array | None,
    each: mx.array | None,
    stream: Stream,
) -> mx.array:
    """The penalties broadcast to `tokens`. A token takes its last `factor` and `once`."""
    index_map = elements_map(op, logits, logits, -1)
    # Padding reads from the end of the row here, and is dropped when written back.
    bounds = bounds_of(op, "raise", wrap_negative=True)
    seen = ext.gather(op, logits, [tokens], index_map, bounds, stream=stream)
    with mx.stream(stream or mx.default_device()):
        seen, result = seen.astype(mx.float32), logits.astype(mx.float32)
        if factor is not None:
            seen = ext.select(op, seen < 0, seen * factor, seen / factor, stream=None)
        if once is not None:
            seen = seen - once
        result = ext.scatter(op, result, [tokens], seen, index_map, DROP, Fold.ASSIGN, stream=None)
        if each is None:
            return result
        return ext.scatter(op, result, [tokens], -each, index_map, DROP, Fold.SUM, stream=None)
