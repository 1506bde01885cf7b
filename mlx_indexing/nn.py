"""Layers on this package's ops."""

import math

import mlx.core as mx
import mlx.nn

from mlx_indexing._conversion import as_array, as_indices
from mlx_indexing._types import ArrayLike, Mode, Reduce
from mlx_indexing.ops.gather import embedding
from mlx_indexing.ops.ranges import arange
from mlx_indexing.ops.segments import embedding_bag


class Embedding(mlx.nn.Embedding):
    """`mlx.nn.Embedding` with checked ids and a gradient that is summed in float32.

    It has the same weights, `as_linear` and quantization. Called with ids of any shape, it gives
    their rows, of shape `ids.shape + (dims,)`.

    Args:
        num_embeddings: The number of rows.
        dims: The size of each.
        padding_idx: A row that starts as zeros, and gets no gradient from a lookup.
        mode: What an id outside the table does, as in `take`.

    >>> layer = mi.nn.Embedding(10, 4, padding_idx=0)
    >>> layer(mx.array([[3, 0]])).shape
    (1, 2, 4)
    >>> layer(mx.array(0)).tolist()
    [0.0, 0.0, 0.0, 0.0]
    """

    def __init__(
        self,
        num_embeddings: int,
        dims: int,
        padding_idx: int | None = None,
        *,
        mode: Mode = "raise",
    ) -> None:
        super().__init__(num_embeddings, dims)
        self.padding_idx = padding_idx
        self.mode = mode
        if padding_idx is not None:
            if not -num_embeddings <= padding_idx < num_embeddings:
                raise IndexError(
                    f"[Embedding] padding_idx {padding_idx} is outside {num_embeddings} rows"
                )
            self.weight[padding_idx] = 0

    def __call__(self, x: mx.array) -> mx.array:
        return embedding(self["weight"], x, self.padding_idx, mode=self.mode)


class EmbeddingBag(mlx.nn.Module):
    """Reduces bags of rows from a table, without gathering the rows first.

    Called with `(ids, offsets=None, weights=None)`, it gives an array of shape `[bags, dims]`. Bag
    `i` is `ids[offsets[i]:offsets[i + 1]]`. Without `offsets`, each row of 2-D `ids` is a bag.
    `weights` has one factor for each id.

    Args:
        num_embeddings: The number of rows.
        dims: The size of each.
        reduce: "sum", "prod", "min", "max" or "mean", which is floored for integers.
        mode: What an id outside the table does. With "drop", -1 pads a bag.

    >>> layer = mi.nn.EmbeddingBag(3, 1, reduce="mean", mode="drop")
    >>> layer.weight = mx.array([[1.0], [2.0], [4.0]])
    >>> layer(mx.array([0, 1, 2]), mx.array([0, 2, 3])).tolist()
    [[1.5], [4.0]]
    >>> layer(mx.array([[0, 1], [2, -1]])).tolist()
    [[1.5], [4.0]]
    """

    def __init__(
        self, num_embeddings: int, dims: int, reduce: Reduce = "sum", *, mode: Mode = "raise"
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.reduce = reduce
        self.mode = mode
        self.weight = mx.random.normal((num_embeddings, dims), scale=math.sqrt(1 / dims))

    def _extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, {self.weight.shape[1]}, reduce={self.reduce}"

    def __call__(
        self, ids: ArrayLike, offsets: ArrayLike | None = None, weights: ArrayLike | None = None
    ) -> mx.array:
        if offsets is None:
            op = "EmbeddingBag"
            ids = as_indices(op, ids, "ids")
            if ids.ndim != 2:
                raise ValueError(
                    f"[{op}] ids without offsets must be 2-D, not of shape {ids.shape}"
                )
            offsets = arange(ids.shape[0] + 1) * ids.shape[1]
            ids, weights = (
                ids.flatten(),
                None if weights is None else as_array(op, weights).flatten(),
            )
        return embedding_bag(self["weight"], ids, offsets, self.reduce, weights, mode=self.mode)
