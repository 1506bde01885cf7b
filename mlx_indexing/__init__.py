"""Fast, bounds-checked gather, scatter, select and scan ops for MLX, and a fused LLM sampler."""

from typing import TYPE_CHECKING, NoReturn

# First, because nothing may load the extension before MLX's version has been checked.
from mlx_indexing import _native  # noqa: F401

# isort: split
from mlx_indexing import _faults, nn  # noqa: F401
from mlx_indexing.lm.processors import make_logits_processors
from mlx_indexing.lm.sampler import make_sampler
from mlx_indexing.ops.gather import (
    embedding,
    gather_2d,
    gather_blocks,
    gather_nd,
    index_select,
    take,
    take_along_axis,
)
from mlx_indexing.ops.groups import group_by, group_reduce, group_softmax
from mlx_indexing.ops.indexing import getitem, setitem
from mlx_indexing.ops.masks import (
    argwhere,
    masked_count,
    masked_fill,
    masked_scatter,
    masked_select,
    nonzero,
    where,
)
from mlx_indexing.ops.ordering import (
    argpartition,
    argsort,
    partition,
    sort,
    top_k,
    topk,
    unique,
    unique_consecutive,
)
from mlx_indexing.ops.ranges import arange, repeat
from mlx_indexing.ops.recurrences import associative_scan, selective_scan
from mlx_indexing.ops.sampling import (
    apply_penalties,
    filter_logits,
    sample,
    top_logprobs,
    verify_draft,
)
from mlx_indexing.ops.scan import cummax, cummin, cumprod, cumsum, linear_scan, logcumsumexp
from mlx_indexing.ops.scatter import (
    bincount,
    index_add,
    index_put,
    index_reduce,
    put_along_axis,
    scatter_nd,
    scatter_reduce,
)
from mlx_indexing.ops.search import isin, searchsorted
from mlx_indexing.ops.segments import embedding_bag, segment_reduce, segment_softmax
from mlx_indexing.ops.slices import slice_assign
from mlx_indexing.patching.routing import patch, unpatch
from mlx_indexing.runtime import check, eval, get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "apply_penalties",
    "arange",
    "argpartition",
    "argsort",
    "argwhere",
    "associative_scan",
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
    "group_reduce",
    "group_softmax",
    "index_add",
    "index_put",
    "index_reduce",
    "index_select",
    "isin",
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
    "partition",
    "patch",
    "put_along_axis",
    "repeat",
    "sample",
    "scatter_nd",
    "scatter_reduce",
    "searchsorted",
    "segment_reduce",
    "segment_softmax",
    "selective_scan",
    "set_num_threads",
    "setitem",
    "slice_assign",
    "sort",
    "take",
    "take_along_axis",
    "top_k",
    "top_logprobs",
    "topk",
    "unique",
    "unique_consecutive",
    "unpatch",
    "verify_draft",
    "where",
]

# Other libraries mean different things by these names.
_OUR_NAMES = {
    "gather": "take_along_axis(a, i, dim) for torch.gather(a, dim, i), or take or gather_nd",
    "scatter": "put_along_axis(a, i, v, dim) for a.scatter(dim, i, v), or index_put or scatter_nd",
    "scan": "cumsum, cumprod, cummax, cummin, logcumsumexp, linear_scan or associative_scan",
}

# A type checker would accept every name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> NoReturn:
        advice = f". Use {_OUR_NAMES[name]}." if name in _OUR_NAMES else ""
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{advice}")
