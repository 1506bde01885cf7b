"""Time and peak memory of mlx-lm's recurrent layers, stock and patched: `bench --recurrent`."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

import mlx_indexing as mi

# The sizes of a layer of Mamba-130M.
HIDDEN, STATE, KERNEL, RANK = 768, 16, 4, 48
# Stock Jamba copies all its states at every step, so its memory grows with the square of this.
TOKENS = {"Mamba": 1024, "Jamba": 128, "RecurrentGemma": 1024}
HEADS = 8
SECONDS_PER_CASE = 0.5


def _layers() -> dict[str, Any]:
    from mlx_lm.models import jamba, mamba, recurrent_gemma

    # Only the settings that these layers read, of a whole model's.
    for_mamba = SimpleNamespace(
        hidden_size=HIDDEN,
        intermediate_size=2 * HIDDEN,
        state_size=STATE,
        conv_kernel=KERNEL,
        time_step_rank=RANK,
        use_bias=False,
        use_conv_bias=True,
        use_bcdt_rms=False,
    )
    for_jamba = SimpleNamespace(
        hidden_size=HIDDEN,
        mamba_expand=2,
        mamba_d_state=STATE,
        mamba_d_conv=KERNEL,
        mamba_dt_rank=RANK,
        mamba_proj_bias=False,
        mamba_conv_bias=True,
        rms_norm_eps=1e-6,
    )
    return {
        "Mamba": mamba.MambaBlock(for_mamba),
        "Jamba": jamba.JambaMambaMixer(for_jamba),
        "RecurrentGemma": recurrent_gemma.RecurrentBlock(HIDDEN, HEADS, 2 * HIDDEN),
    }


def _passes(layer: Any, tokens: int) -> dict[str, Callable[[], Any]]:
    from mlx_lm.models.cache import ArraysCache

    x, token, cache = mx.random.normal((1, tokens, HIDDEN)), mx.ones((1, 1, HIDDEN)), ArraysCache(2)
    mx.eval(x, token, layer.parameters(), layer(token, cache))
    return {
        f"prefill of {tokens:,} tokens": partial(layer, x, None),
        "the same, with gradients": nn.value_and_grad(layer, lambda: layer(x, None).sum()),
        "one cached token": partial(layer, token, cache),
    }


def _measure(run: Callable[[], Any]) -> tuple[float, int]:
    """Median seconds, and the most bytes that MLX holds beyond the weights and inputs."""
    mx.eval(run())
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    times: list[float] = []
    while not times or sum(times) < SECONDS_PER_CASE:
        start = time.perf_counter()
        mx.eval(run())
        times.append(time.perf_counter() - start)
        mx.synchronize()
    return statistics.median(times), mx.get_peak_memory() - before


def report() -> None:
    print("| layer | pass | stock ms | patched ms | stock MB | patched MB |")
    print("|---|---|--:|--:|--:|--:|")
    for name, layer in _layers().items():
        for title, run in _passes(layer, TOKENS[name]).items():
            stock_seconds, stock_bytes = _measure(run)
            with mi.patch(mlx_lm=True):
                seconds, peak = _measure(run)
            print(
                f"| {name} | {title} | {stock_seconds * 1e3:.1f} | {seconds * 1e3:.1f} "
                f"| {stock_bytes / 1e6:.1f} | {peak / 1e6:.1f} |",
                flush=True,
            )
