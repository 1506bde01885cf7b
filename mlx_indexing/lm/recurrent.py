"""The recurrent layers of mlx-lm, each with one scan in place of a Python loop over time.

Results and cached states keep the dtypes that mlx-lm gives them, so a cache serves with or without
the patch.
"""

from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_indexing.lm.replacements import Replacements
from mlx_indexing.ops.recurrences import selective_scan
from mlx_indexing.ops.scan import linear_scan

_Pair = tuple[mx.array, mx.array]


def _selection(layer: Any, x: mx.array, norms: tuple[Any, Any, Any]) -> list[mx.array]:
    """The operands that depend on the input: delta, B and C."""
    rank = layer.time_step_rank
    parts = mx.split(layer.x_proj(x), [rank, rank + layer.ssm_state_size], axis=-1)
    low_rank, B, C = (norm(part) for norm, part in zip(norms, parts, strict=True))
    return [nn.softplus(layer.dt_proj(low_rank)), B, C]


def _scanned(
    x: mx.array,
    selection: list[mx.array],
    A: mx.array,
    D: mx.array,
    state: mx.array | None,
    state_dtype: mx.Dtype,
) -> _Pair:
    delta, B, C = selection
    x = x.astype(mx.result_type(state_dtype, C, D))
    y, state = selective_scan(x, delta, A, B, C, D, initial=state)
    return y, state.astype(state_dtype)


def mamba_replacements(module: ModuleType) -> Replacements:
    def process_sequence(
        layer: Any, hidden: mx.array, window: mx.array | None, state: mx.array | None
    ) -> tuple[mx.array, _Pair]:
        def norm(part: mx.array) -> mx.array:
            if not layer.use_bcdt_rms:
                return part
            return mx.fast.rms_norm(part, None, layer.args.mixer_rms_eps)

        x, gate = mx.split(layer.in_proj(hidden), 2, axis=-1)
        batch, time, channels = x.shape
        if window is None:
            window = mx.zeros((batch, layer.conv_kernel_size - 1, channels), x.dtype)
        window = mx.concatenate([window, x], axis=1)
        x, A = nn.silu(layer.conv1d(window)), -mx.exp(layer.A_log)
        selection = _selection(layer, x, (norm, norm, norm))
        y, state = _scanned(x, selection, A, layer.D, state, mx.result_type(x, A, *selection))
        return layer.out_proj(module.swiglu(gate, y)), (window[:, time:], state)

    return {(module.MambaBlock, "_process_sequence"): process_sequence}


def jamba_replacements(module: ModuleType) -> Replacements:
    def ssm_step(layer: Any, x: mx.array, A: mx.array, state: mx.array | None = None) -> _Pair:
        norms = layer.dt_layernorm, layer.b_layernorm, layer.c_layernorm
        selection = _selection(layer, x, norms)
        return _scanned(x, selection, A, layer.D, state, mx.result_type(x, *selection))

    return {(module.JambaMambaMixer, "ssm_step"): ssm_step}


def recurrent_gemma_replacements(module: ModuleType) -> Replacements:
    def rnn_scan(x: mx.array, a: mx.array, h0: mx.array | None) -> _Pair:
        y = linear_scan(a, x, 1, initial=h0)
        # A view would keep all steps alive in the cache.
        return y, mx.contiguous(y[:, -1])

    return {(module, "rnn_scan"): rnn_scan}
