"""The arguments that reductions by segments and by groups share."""

from typing import get_args

import mlx.core as mx

from mlx_indexing._arguments import check_broadcasts
from mlx_indexing._conversion import cast, check_whole
from mlx_indexing._ext import PeakOutput
from mlx_indexing._types import INEXACT, ArrayLike, GroupReduce, Stream

_REDUCTIONS = get_args(GroupReduce)
_WINNERS = {"min": PeakOutput.MIN, "max": PeakOutput.MAX}


def peak_output(op: str, reduce: GroupReduce, return_indices: bool) -> PeakOutput | None:
    """What to ask of the Peak primitive, or None where a plain fold serves."""
    if reduce not in _REDUCTIONS:
        raise ValueError(f"[{op}] reduce must be one of {_REDUCTIONS}, but is {reduce!r}")
    if not return_indices:
        return PeakOutput.LOGSUMEXP if reduce == "logsumexp" else None
    if reduce not in _WINNERS:
        raise ValueError(f"[{op}] return_indices needs reduce 'min' or 'max', but got {reduce!r}")
    return _WINNERS[reduce]


def as_real_floats(op: str, data: mx.array, stream: Stream) -> mx.array:
    if data.dtype == mx.complex64:
        raise TypeError(f"[{op}] needs real numbers, but got dtype {data.dtype}")
    return data if data.dtype in INEXACT else cast(op, data, mx.float32, stream)


def folded_dtype(dtype: mx.Dtype, reduce: str) -> mx.Dtype:
    return mx.int32 if (dtype, reduce) == (mx.bool_, "sum") else dtype


def as_seed(
    op: str,
    initial: ArrayLike | None,
    data: mx.array,
    reduce: GroupReduce,
    axis: int,
    count: int,
    stream: Stream,
) -> mx.array | None:
    """`initial` for a reduction of `data` to `count` entries along `axis`."""
    if initial is None:
        return None
    dtype = folded_dtype(data.dtype, reduce)
    seed = cast(op, initial, dtype, stream)
    check_whole(op, "initial", initial, dtype)
    shape = (*data.shape[:axis], count, *data.shape[axis + 1 :])
    check_broadcasts(op, "initial", seed.shape, shape)
    return seed


def value_first(outputs: list[mx.array]) -> mx.array | tuple[mx.array, mx.array]:
    """The outputs of Peak, which puts any positions first, in the order of the public ops."""
    return outputs[0] if len(outputs) == 1 else (outputs[1], outputs[0])
