"""What guarding MLX's reads costs a program without faults: `bench --guards`."""

import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

import mlx_indexing as mi
from mlx_indexing._native import ext

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 15
READS_PER_ROUND = 2000


def with_and_without_guards(seconds_of: Callable[[], float]) -> tuple[float, float]:
    """Median seconds. The two take turns, so that a noisy machine disturbs both alike."""
    times: dict[bool, list[float]] = {False: [], True: []}
    try:
        for _ in range(ROUNDS):
            for is_guarded in times:
                ext.set_guarded(is_guarded)
                times[is_guarded].append(seconds_of())
    finally:
        ext.set_guarded(True)
    return statistics.median(times[True]), statistics.median(times[False])


def _seconds_per_call(call: Callable[[], object], count: int) -> float:
    return timeit.timeit(call, number=count) / count


def _reads() -> Iterator[tuple[str, Callable[[], float]]]:
    value = mx.array(1.0)
    # While a lazy index is alive, every read has to look its array up.
    unevaluated = mi.take(mx.arange(2), mx.array([0]) + 1)
    reads: dict[str, Callable[[], object]] = {
        "item": value.item,
        "tolist": value.tolist,
        "np.asarray": partial(np.asarray, value),
        "mx.eval": partial(mx.eval, value),
    }
    for name, read in reads.items():
        yield f"{name} of a computed array", partial(_seconds_per_call, read, READS_PER_ROUND)
    del unevaluated


def _slow_gather(waits: bool) -> float:
    ids = mx.argsort(mx.random.uniform(shape=(2**18,)))
    result = mi.take(ids, ids)
    start = time.perf_counter()
    (mx.eval if waits else mx.async_eval)(result)
    seconds = time.perf_counter() - start
    mx.eval(result)
    return seconds


def _decoding(model: Any, tokens: int) -> float:
    from mlx_lm.generate import generate_step

    with mi.patch():
        steps = generate_step(mx.array([1]), model, sampler=mi.make_sampler(0.8, top_p=0.9))
        next(steps)
        seconds = _seconds_per_call(partial(next, steps), tokens)
    mi.check()
    return seconds


def _models() -> Iterator[tuple[str, Callable[[], float]]]:
    import mlx_lm

    model = mlx_lm.load(MODEL)[0]
    model.set_dtype(mx.float32)
    yield "a token of SmolLM2-135M", partial(_decoding, model, 3)
    # As on a fast GPU, the host's work on the graph then sets the pace.
    narrow = {"hidden_size": 18, "intermediate_size": 16, "vocab_size": 64, "head_dim": 2}
    twin = type(model)(type(model.args).from_dict(vars(model.args) | narrow))
    yield "a token of its graph with tiny matrices", partial(_decoding, twin, 20)


def report(with_models: bool) -> None:
    print(f"{'microseconds':<44}{'guarded':>12}{'unguarded':>12}{'ratio':>8}")
    gathers = [
        ("async_eval of a gather behind a sort", partial(_slow_gather, False)),
        ("eval of the same", partial(_slow_gather, True)),
    ]
    for cases in (_reads(), gathers, _models() if with_models else []):
        for name, seconds_of in cases:
            guarded, plain = with_and_without_guards(seconds_of)
            print(f"{name:<44}{guarded * 1e6:>12.2f}{plain * 1e6:>12.2f}{guarded / plain:>8.2f}")
