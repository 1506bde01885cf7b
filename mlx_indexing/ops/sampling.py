"""Drawing tokens from logits, with no sort. All arithmetic is float32."""

import math
from typing import Literal, NamedTuple, TypeAlias, overload

import mlx.core as mx
import numpy as np

from mlx_indexing._arguments import DROP, as_int, bounds_of, check_broadcasts
from mlx_indexing._composition import with_rank
from mlx_indexing._conversion import as_array, as_indices, cast
from mlx_indexing._ext import FilterOrder, Fold
from mlx_indexing._native import ext
from mlx_indexing._tracing import may_change_shape
from mlx_indexing._types import MAX_SIZE, ArrayLike, Stream
from mlx_indexing.ops._index_maps import elements_map

Order: TypeAlias = Literal["mlx_lm", "transformers"]

_ORDERS = {"mlx_lm": FilterOrder.MLX_LM, "transformers": FilterOrder.TRANSFORMERS}
_KERNEL_DTYPES = (mx.float32, mx.bfloat16, mx.float16)
_SMALLEST_FLOAT = float(np.finfo(np.float32).tiny)
_LARGEST_FLOAT = float(np.finfo(np.float32).max)

# Rows that share a key add multiples of these to its two words. They are large and odd, so that no
# row's key is another's, or that of a nearby seed.
_ROW_STRIDES = (0x9E3779B1, 0x85EBCA77)


class _Setting(NamedTuple):
    name: str
    off: float  # an int if the setting is a count
    lowest: float
    highest: float


_TEMPERATURE = _Setting("temperature", off=1.0, lowest=0, highest=_LARGEST_FLOAT)
_TOP_K = _Setting("top_k", off=0, lowest=0, highest=math.inf)
_TOP_P = _Setting("top_p", off=1.0, lowest=0, highest=1)
_MIN_P = _Setting("min_p", off=0.0, lowest=0, highest=1)
_REPETITION = _Setting("repetition", off=1.0, lowest=_SMALLEST_FLOAT, highest=_LARGEST_FLOAT)
_PRESENCE = _Setting("presence", off=0.0, lowest=-_LARGEST_FLOAT, highest=_LARGEST_FLOAT)
_FREQUENCY = _Setting("frequency", off=0.0, lowest=-_LARGEST_FLOAT, highest=_LARGEST_FLOAT)


def _logits(op: str, logits: ArrayLike, stream: Stream) -> mx.array:
    logits = as_array(op, logits)
    if logits.ndim == 0 or logits.dtype == mx.complex64:
        raise ValueError(
            f"[{op}] logits must be real, with the vocabulary on their last axis, "
            f"but have shape {logits.shape} and dtype {logits.dtype}"
        )
    return logits if logits.dtype in _KERNEL_DTYPES else logits.astype(mx.float32, stream=stream)


def _setting(
    op: str, setting: _Setting, value: ArrayLike, logits: mx.array, stream: Stream
) -> mx.array | None:
    """A setting as an array over the rows, or None where it changes nothing."""
    name, off, lowest, highest = setting
    is_count = type(off) is int
    if isinstance(value, int | float):
        if value == off:
            return None
        known = [value]
    else:
        value = as_indices(op, value, name) if is_count else cast(op, value, mx.float32, stream)
        check_broadcasts(op, name, value.shape, logits.shape[:-1])
        known = np.array(value).ravel().tolist() if ext.is_ready(value) else []
    for item in known:
        if not lowest <= item <= highest:
            raise ValueError(f"[{op}] {name} must be between {lowest} and {highest}, but is {item}")
    if not is_count:
        return cast(op, value, mx.float32, stream)
    if not isinstance(value, mx.array):
        return mx.array(min(as_int(op, name, value), MAX_SIZE))  # type: ignore[arg-type]
    if value.dtype != mx.int32:
        value = mx.clip(value.astype(mx.float32, stream=stream), -1, 2**30, stream=stream)
    return cast(op, value, mx.int32, stream)


def _run(
    op: str,
    logits: mx.array,
    temperature: ArrayLike,
    top_k: ArrayLike,
    top_p: ArrayLike,
    min_p: ArrayLike,
    min_tokens_to_keep: int,
    order: Order,
    key: mx.array | None,
    stream: Stream,
) -> list[mx.array]:
    if order not in _ORDERS:
        raise ValueError(f"[{op}] order must be one of {tuple(_ORDERS)}, but is {order!r}")
    least = as_int(op, "min_tokens_to_keep", min_tokens_to_keep)
    if least < 1:
        raise ValueError(f"[{op}] min_tokens_to_keep must be at least 1, but is {least}")
    # A GPU needs fewer dispatches if it is told that every row draws from a short list.
    draws = isinstance(temperature, int | float) and temperature >= _SMALLEST_FLOAT
    known_top_k = min(top_k, MAX_SIZE) if draws and isinstance(top_k, int) else 0
    return ext.sample(
        op,
        logits,
        temperature=_setting(op, _TEMPERATURE, temperature, logits, stream),
        top_k=_setting(op, _TOP_K, top_k, logits, stream),
        top_p=_setting(op, _TOP_P, top_p, logits, stream),
        min_p=_setting(op, _MIN_P, min_p, logits, stream),
        key=key,
        min_tokens=min(least, MAX_SIZE),
        order=_ORDERS[order],
        known_top_k=known_top_k,
        stream=stream,
    )


def _keys(op: str, key: ArrayLike | None, logits: mx.array, stream: Stream) -> mx.array:
    rows = logits.shape[:-1]
    if key is None:
        # The kernel hashes a key's bits, so any random words will do.
        return mx.random.uniform(shape=(*rows, 2), stream=stream)
    key = as_array(op, key, mx.uint32)
    if key.dtype != mx.uint32 or key.shape[-1:] != (2,):
        raise ValueError(
            f"[{op}] key must be uint32 with a last axis of size 2, as mx.random.key gives, "
            f"but has shape {key.shape} and dtype {key.dtype}"
        )
    check_broadcasts(op, "key", key.shape, (*rows, 2))
    return key


def _for_each_row(op: str, key: mx.array, logits: mx.array, stream: Stream) -> mx.array:
    """`key`, made different for each of the rows that share it. The first of them keeps it."""
    may_change = may_change_shape(logits)
    if key.size == 2 * math.prod(logits.shape[:-1]) and not may_change:
        return key
    with mx.stream(stream or mx.default_device()):
        key = with_rank(key, logits.ndim, None)
        for axis in range(logits.ndim - 1):
            if key.shape[axis] == logits.shape[axis] and not may_change:
                continue
            places = ext.iota(op, logits, dims=1 << axis, stream=None)
            if may_change:
                # A later call may bring a key for each row, whose places then cancel.
                places = places - ext.iota(op, key, dims=1 << axis, stream=None)
            strides = [pow(stride, logits.ndim - 1 - axis, 2**32) for stride in _ROW_STRIDES]
            key = key + places.astype(mx.uint32) * mx.array(strides, mx.uint32)
    return key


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
    key: ArrayLike | None = ...,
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
    key: ArrayLike | None = ...,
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
    key: ArrayLike | None = None,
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
        key: A key of `mx.random.key`, or one for each row, of shape `[..., 2]`. None follows
            `mx.random.seed`.
        return_logprobs: Whether to add each token's float32 log-probability after filtering.

    Returns:
        uint32 tokens of shape `logits.shape[:-1]`, or `(tokens, logprobs)`.

    >>> logits = mx.array([[0.0, 9.0, 1.0], [5.0, 0.0, 1.0]])
    >>> mi.sample(logits, temperature=[0.0, 0.8], top_p=0.9).tolist()
    [1, 0]
    """
    op = "sample"
    logits = _logits(op, logits, stream)
    if key is None:
        logits = ext.fix_shape(op, logits, stream=stream)
    filters = temperature, top_k, top_p, min_p, min_tokens_to_keep, order
    keys = _keys(op, key, logits, stream)
    is_greedy = isinstance(temperature, int | float) and temperature == 0
    if key is not None and not is_greedy:
        keys = _for_each_row(op, keys, logits, stream)
    tokens, logprobs = _run(op, logits, *filters, keys, stream)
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
    stream: Stream = None,
) -> mx.array:
    """`logits` with -inf at the tokens that `sample` cannot draw. The others are unchanged.

    Args:
        logits: Real scores of shape `[..., vocabulary]`.
        temperature, top_k, top_p, min_p, min_tokens_to_keep, order: As in `sample`.

    Returns:
        An array of the shape of `logits`. Integers give float32.

    >>> mi.filter_logits([1.0, 3.0, 2.0], top_k=2).tolist()
    [-inf, 3.0, 2.0]
    """
    op = "filter_logits"
    given = as_array(op, logits)
    logits = _logits(op, given, stream)
    filters = temperature, top_k, top_p, min_p, min_tokens_to_keep, order
    (removed,) = _run(op, logits, *filters, None, stream)
    kept = given if given.dtype == mx.float64 else logits
    return ext.select(op, removed, mx.array(-math.inf, kept.dtype), kept, stream=stream)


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
    logits, tokens = _logits(op, logits, stream), as_indices(op, tokens, "tokens")
    check_broadcasts(op, "tokens", tokens.shape, logits.shape[:-1] + (tokens.shape or (1,))[-1:])
    index_map = elements_map(op, logits, logits, -1)

    def per_row(setting: _Setting, value: ArrayLike) -> mx.array | None:
        rows = _setting(op, setting, value, logits, stream)
        return rows if rows is None or rows.ndim == 0 else mx.expand_dims(rows, -1, stream=stream)

    factor = per_row(_REPETITION, repetition)
    once, each = per_row(_PRESENCE, presence), per_row(_FREQUENCY, frequency)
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
