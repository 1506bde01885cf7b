"""Checks the sampler's logits, settings, masks and keys, and calls its primitive."""

import math
from typing import Literal, NamedTuple, TypeAlias

import mlx.core as mx
import numpy as np

from mlx_indexing._arguments import as_int, check_broadcasts
from mlx_indexing._composition import with_rank
from mlx_indexing._conversion import as_array, as_indices, cast
from mlx_indexing._ext import FilterOrder
from mlx_indexing._native import ext
from mlx_indexing._tracing import may_change_shape
from mlx_indexing._types import MAX_SIZE, ArrayLike, Stream

Order: TypeAlias = Literal["mlx_lm", "transformers"]
FailureMode: TypeAlias = Literal["raise", "fill"]

# No vocabulary is this large. It is also -1 as a uint32.
NO_TOKEN = 2**32 - 1

_ORDERS = {"mlx_lm": FilterOrder.MLX_LM, "transformers": FilterOrder.TRANSFORMERS}
_KERNEL_DTYPES = (mx.float32, mx.bfloat16, mx.float16)
_MASK_DTYPES = (mx.bool_, mx.int32, mx.uint32)
_SMALLEST_FLOAT = float(np.finfo(np.float32).tiny)
_LARGEST_FLOAT = float(np.finfo(np.float32).max)

# Rows that share a key add multiples of these to its two words. They are large and odd, so that no
# row's key is another's, or that of a nearby seed.
_ROW_STRIDES = (0x9E3779B1, 0x85EBCA77)


class Setting(NamedTuple):
    name: str
    off: float  # an int if the setting is a count
    lowest: float
    highest: float

    def check(self, op: str, value: float, name: str | None = None) -> None:
        if not self.lowest <= value <= self.highest:
            raise ValueError(
                f"[{op}] {name or self.name} must be between {self.lowest} and {self.highest}, "
                f"but is {value}"
            )


TEMPERATURE = Setting("temperature", off=1.0, lowest=0, highest=_LARGEST_FLOAT)
TOP_K = Setting("top_k", off=0, lowest=0, highest=math.inf)
TOP_P = Setting("top_p", off=1.0, lowest=0, highest=1)
MIN_P = Setting("min_p", off=0.0, lowest=0, highest=1)
REPETITION = Setting("repetition", off=1.0, lowest=_SMALLEST_FLOAT, highest=_LARGEST_FLOAT)
PRESENCE = Setting("presence", off=0.0, lowest=-_LARGEST_FLOAT, highest=_LARGEST_FLOAT)
FREQUENCY = Setting("frequency", off=0.0, lowest=-_LARGEST_FLOAT, highest=_LARGEST_FLOAT)


def as_logits(op: str, logits: ArrayLike, stream: Stream, name: str = "logits") -> mx.array:
    logits = as_array(op, logits)
    if logits.ndim == 0 or logits.dtype == mx.complex64:
        raise ValueError(
            f"[{op}] {name} must be real, with the vocabulary on their last axis, "
            f"but have shape {logits.shape} and dtype {logits.dtype}"
        )
    return logits if logits.dtype in _KERNEL_DTYPES else logits.astype(mx.float32, stream=stream)


def as_setting(
    op: str,
    setting: Setting,
    value: ArrayLike,
    rows: tuple[int, ...],
    stream: Stream,
    mode: FailureMode = "raise",
) -> mx.array | None:
    """A setting as an array over the rows, or None where it changes nothing."""
    is_count = type(setting.off) is int
    if isinstance(value, int | float):
        if value == setting.off:
            return None
        setting.check(op, value)
    else:
        name = setting.name
        value = as_indices(op, value, name) if is_count else cast(op, value, mx.float32, stream)
        check_broadcasts(op, name, value.shape, rows)
        # In "fill" mode a bad value fails only its own row.
        if mode == "raise" and ext.is_ready(value):
            for item in np.array(value).ravel().tolist():
                setting.check(op, item)
    if not is_count:
        return cast(op, value, mx.float32, stream)
    if not isinstance(value, mx.array):
        return mx.array(min(as_int(op, setting.name, value), MAX_SIZE))  # type: ignore[arg-type]
    if value.dtype != mx.int32:
        value = mx.clip(value.astype(mx.float32, stream=stream), -1, 2**30, stream=stream)
    return cast(op, value, mx.int32, stream)


def with_last_axis(setting: mx.array | None, stream: Stream) -> mx.array | None:
    if setting is None or setting.ndim == 0:
        return setting
    return mx.expand_dims(setting, -1, stream=stream)


def as_min_tokens(op: str, min_tokens_to_keep: int) -> int:
    count = as_int(op, "min_tokens_to_keep", min_tokens_to_keep)
    if count < 1:
        raise ValueError(f"[{op}] min_tokens_to_keep must be at least 1, but is {count}")
    return min(count, MAX_SIZE)


class Filters(NamedTuple):
    """The settings as the primitive takes them."""

    temperature: mx.array | None
    top_k: mx.array | None
    top_p: mx.array | None
    min_p: mx.array | None
    min_tokens: int
    order: FilterOrder
    # A GPU needs fewer dispatches if it is told that every row draws from a short list.
    known_top_k: int

    def for_each_position(self, stream: Stream) -> "Filters":
        """The settings of sequences, for logits that have an axis of positions too."""
        return self._replace(
            temperature=with_last_axis(self.temperature, stream),
            top_k=with_last_axis(self.top_k, stream),
            top_p=with_last_axis(self.top_p, stream),
            min_p=with_last_axis(self.min_p, stream),
        )


def as_filters(
    op: str,
    rows: tuple[int, ...],
    temperature: ArrayLike,
    top_k: ArrayLike,
    top_p: ArrayLike,
    min_p: ArrayLike,
    min_tokens_to_keep: int,
    order: Order,
    mode: FailureMode,
    stream: Stream,
) -> Filters:
    if order not in _ORDERS:
        raise ValueError(f"[{op}] order must be one of {tuple(_ORDERS)}, but is {order!r}")
    draws = isinstance(temperature, int | float) and temperature >= _SMALLEST_FLOAT
    return Filters(
        min_tokens=as_min_tokens(op, min_tokens_to_keep),
        temperature=as_setting(op, TEMPERATURE, temperature, rows, stream, mode),
        top_k=as_setting(op, TOP_K, top_k, rows, stream, mode),
        top_p=as_setting(op, TOP_P, top_p, rows, stream, mode),
        min_p=as_setting(op, MIN_P, min_p, rows, stream, mode),
        order=_ORDERS[order],
        known_top_k=min(top_k, MAX_SIZE) if draws and isinstance(top_k, int) else 0,
    )


def as_mask(op: str, allowed: ArrayLike | None, logits: mx.array) -> mx.array | None:
    if allowed is None:
        return None
    mask = as_array(op, allowed)
    if isinstance(allowed, list | tuple) and mask.dtype == mx.int64:
        # Python's words need not fit in int32.
        words = np.array(mask)
        if ((words >= -(2**31)) & (words < 2**32)).all():
            mask = mx.array(words.astype(np.uint32))
    if mask.ndim == 0 or mask.dtype not in _MASK_DTYPES:
        raise ValueError(
            f"[{op}] allowed must hold a bool for each token, or a bit in int32 or uint32 words, "
            f"but has shape {mask.shape} and dtype {mask.dtype}"
        )
    if mask.dtype != mx.bool_ and mask.shape[-1] >= logits.shape[-1] > 1:
        raise ValueError(
            f"[{op}] allowed has {mask.shape[-1]} words of 32 tokens each for a vocabulary of "
            f"{logits.shape[-1]}. If it has an entry for each token, make it bool"
        )
    check_broadcasts(op, "allowed", mask.shape, logits.shape[:-1] + mask.shape[-1:])
    return mask


def is_filling(op: str, mode: FailureMode) -> bool:
    if mode not in ("raise", "fill"):
        raise ValueError(f"[{op}] mode must be 'raise' or 'fill', but is {mode!r}")
    return mode == "fill"


def as_fill_token(op: str, fill_value: int) -> int:
    """A negative value wraps, so that it reads the same after `astype(mx.int32)`."""
    value = as_int(op, "fill_value", fill_value)
    if not -(2**31) <= value <= NO_TOKEN:
        raise ValueError(f"[{op}] fill_value must fit in 32 bits, but is {value}")
    return value & NO_TOKEN


def random_keys(rows: tuple[int, ...], stream: Stream) -> mx.array:
    # The kernel hashes a key's bits, so any random words will do.
    return ext.random_bits_behind(mx.random.uniform(shape=(*rows, 2), stream=stream))


def as_keys(op: str, key: ArrayLike, rows: tuple[int, ...]) -> mx.array:
    key = as_array(op, key, mx.uint32)
    if key.dtype != mx.uint32 or key.shape[-1:] != (2,):
        raise ValueError(
            f"[{op}] key must be uint32 with a last axis of size 2, as mx.random.key gives, "
            f"but has shape {key.shape} and dtype {key.dtype}"
        )
    check_broadcasts(op, "key", key.shape, (*rows, 2))
    return key


def for_each_row(op: str, key: mx.array, logits: mx.array, stream: Stream) -> mx.array:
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


def run_sampler(
    op: str,
    logits: mx.array,
    filters: Filters,
    *,
    allowed: mx.array | None,
    key: mx.array | None,
    fill: int | None,
    draft_tokens: mx.array | None = None,
    draft_logits: mx.array | None = None,
    stream: Stream,
) -> list[mx.array]:
    """Gives `[tokens, logprobs]`; with a draft `[tokens]`; and without a key `[removed]`."""
    return ext.sample(
        op,
        logits,
        temperature=filters.temperature,
        top_k=filters.top_k,
        top_p=filters.top_p,
        min_p=filters.min_p,
        allowed=allowed,
        draft_tokens=draft_tokens,
        draft_logits=draft_logits,
        key=key,
        min_tokens=filters.min_tokens,
        order=filters.order,
        known_top_k=filters.known_top_k,
        fill=fill,
        stream=stream,
    )
