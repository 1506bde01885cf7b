"""The tokens that other libraries' sampling filters keep."""

from contextlib import contextmanager

import mlx.core as mx
import numpy as np
from mlx_lm import sample_utils


@contextmanager
def uncompiled():
    """mlx-lm's filters would otherwise run a C++ compiler for every new setting."""
    mx.disable_compile()
    try:
        yield
    finally:
        mx.enable_compile()


def kept_by_mlx_lm(row, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, min_tokens_to_keep=1):
    x = mx.array(row)
    with uncompiled():
        if top_p < 1:
            x = sample_utils.apply_top_p(x - x.max(), top_p)
        if min_p:
            x = sample_utils.apply_min_p(x, min_p, min_tokens_to_keep)
        if 0 < top_k < row.size:
            x = sample_utils.apply_top_k(x, top_k)
    return np.array(x) > -np.inf


def kept_by_transformers(row, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, min_tokens_to_keep=1):
    import torch
    import transformers

    x = transformers.TemperatureLogitsWarper(temperature)(None, torch.tensor(row)[None])
    for warper, setting, is_on in (
        (transformers.TopKLogitsWarper, top_k, top_k > 0),
        (transformers.TopPLogitsWarper, top_p, top_p < 1),
        (transformers.MinPLogitsWarper, min_p, min_p > 0),
    ):
        if is_on:
            x = warper(setting, min_tokens_to_keep=min_tokens_to_keep)(None, x)
    return x[0].numpy() > -np.inf
