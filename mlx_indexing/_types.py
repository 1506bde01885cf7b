"""The types of the public arguments, and the families of dtypes."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import mlx.core as mx
import numpy as np

Scalar: TypeAlias = bool | int | float | complex
ArrayLike: TypeAlias = mx.array | np.ndarray[Any, Any] | np.generic | Scalar | Sequence[Any]
Stream: TypeAlias = mx.Stream | mx.ThreadLocalStream | mx.Device | mx.DeviceType | None
Mode: TypeAlias = Literal["raise", "fill", "drop", "clip", "wrap"]
Reduce: TypeAlias = Literal["sum", "prod", "min", "max", "mean"]
GroupReduce: TypeAlias = Literal[Reduce, "logsumexp"]

INTEGERS = frozenset(
    (mx.int8, mx.int16, mx.int32, mx.int64, mx.uint8, mx.uint16, mx.uint32, mx.uint64)
)
FLOATS = frozenset((mx.float16, mx.bfloat16, mx.float32, mx.float64))
INEXACT = FLOATS | {mx.complex64}
# MLX counts the entries of an axis in an int32.
MAX_SIZE = 2**31 - 1
