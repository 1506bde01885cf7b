"""Fast, bounds-checked gather, scatter, select and scan ops for MLX, and a fused LLM sampler."""

from mlx_indexing import _faults, nn  # noqa: F401
from mlx_indexing.gather import (
    embedding,
    gather_2d,
    gather_blocks,
    gather_nd,
    index_select,
    take,
    take_along_axis,
)
from mlx_indexing.generation import make_logits_processors, make_sampler
from mlx_indexing.indexing import getitem, setitem
from mlx_indexing.masks import (
    argwhere,
    masked_count,
    masked_fill,
    masked_scatter,
    masked_select,
    nonzero,
    where,
)
from mlx_indexing.ordering import argpartition, top_k, topk, unique
from mlx_indexing.patching import patch, unpatch
from mlx_indexing.ranges import arange, repeat
from mlx_indexing.runtime import check, eval, get_num_threads, set_num_threads
from mlx_indexing.sampling import apply_penalties, filter_logits, sample
from mlx_indexing.scan import cummax, cummin, cumprod, cumsum, linear_scan, logcumsumexp
from mlx_indexing.scatter import (
    bincount,
    index_add,
    index_put,
    index_reduce,
    put_along_axis,
    scatter_nd,
    scatter_reduce,
)
from mlx_indexing.search import searchsorted
from mlx_indexing.segments import embedding_bag, group_by, segment_reduce, segment_softmax
from mlx_indexing.slices import slice_assign

__version__ = "0.1.0"

__all__ = [
    "apply_penalties",
    "arange",
    "argpartition",
    "argwhere",
    "bincount",
    "check",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "embedding",
    "embedding_bag",
    "eval",
    "filter_logits",
    "gather_2d",
    "gather_blocks",
    "gather_nd",
    "get_num_threads",
    "getitem",
    "group_by",
    "index_add",
    "index_put",
    "index_reduce",
    "index_select",
    "linear_scan",
    "logcumsumexp",
    "make_logits_processors",
    "make_sampler",
    "masked_count",
    "masked_fill",
    "masked_scatter",
    "masked_select",
    "nn",
    "nonzero",
    "patch",
    "put_along_axis",
    "repeat",
    "sample",
    "scatter_nd",
    "scatter_reduce",
    "searchsorted",
    "segment_reduce",
    "segment_softmax",
    "set_num_threads",
    "setitem",
    "slice_assign",
    "take",
    "take_along_axis",
    "top_k",
    "topk",
    "unique",
    "unpatch",
    "where",
]
