"""What a server pays after the model, stock and patched: `bench --serving`."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

import mlx_indexing as mi

from .guards import MODEL
from .measure import median_seconds

REQUESTS, VOCABULARY, PROMPT_TOKENS, TOP_LOGPROBS = 32, 151_936, 20, 5
SECONDS = 0.5
# The requests take these in turn.
FILTERS = ({"top_p": 0.9}, {"top_k": 40, "top_p": 0.95}, {"min_p": 0.05}, {"top_p": 0.8})
PENALTIES: tuple[dict[str, Any], ...] = (
    {},
    {"repetition_penalty": 1.1},
    {"logit_bias": {7: 2.0}, "frequency_penalty": 0.2},
)

# A title, and the seconds of the usual way and of ours.
Comparison = tuple[str, float, float]


class FreeModel:
    """Gives the same logits at every step."""

    def __init__(self, logits: mx.array) -> None:
        self.logits = logits

    def make_cache(self) -> list[Any]:
        return []

    def __call__(self, tokens: mx.array, cache: Any) -> mx.array:
        return self.logits[: len(tokens), None]


def _requests(count: int, has_penalties: bool) -> dict[str, list[Any]]:
    """Each has settings of its own. The samplers are mlx-lm's, or ours while it is patched."""
    stock = importlib.import_module("mlx_lm.sample_utils")
    samplers, processors = [], []
    for i in range(count):
        samplers.append(stock.make_sampler(0.6 + i / 64, **FILTERS[i % len(FILTERS)]))
        chosen = PENALTIES[i % len(PENALTIES)] if has_penalties else {}
        processors.append(stock.make_logits_processors(**chosen))
    return {"samplers": samplers, "logits_processors": processors}


def _step_seconds(model: Any, count: int, has_penalties: bool, is_patched: bool) -> float:
    with mi.patch(mlx_lm=True) if is_patched else nullcontext():
        generate = importlib.import_module("mlx_lm.generate")
        batch = generate.BatchGenerator(model, max_tokens=10**6, prefill_batch_size=count)
        prompts = [list(range(i, i + PROMPT_TOKENS)) for i in range(count)]
        batch.insert(prompts, **_requests(count, has_penalties))

        def step() -> None:
            # The server reads each token's log-probability, whether or not it was asked to.
            for response in batch.next_generated():
                response.logprobs[response.token].item()

        step()
        return median_seconds(step, SECONDS, 5)


def _steps(title: str, model: Any, count: int, has_penalties: bool) -> Comparison:
    seconds = partial(_step_seconds, model, count, has_penalties)
    return title, seconds(is_patched=False), seconds(is_patched=True)


def _seconds(call: Callable[[], Any]) -> float:
    return median_seconds(lambda: mx.eval(call()), SECONDS, 5)


def _without_a_model(seed: int) -> Iterator[Comparison]:
    rng = np.random.default_rng(seed)
    logits = mx.array(3 * rng.standard_normal((REQUESTS, VOCABULARY), np.float32), mx.bfloat16)
    words = mx.array(rng.integers(2**32, size=(REQUESTS, VOCABULARY // 32), dtype=np.uint32))
    yield _steps("a step, own filters", FreeModel(logits), REQUESTS, has_penalties=False)
    yield _steps("a step, own filters and penalties", FreeModel(logits), REQUESTS, True)
    draw = partial(mi.sample, logits, temperature=0.8, top_p=0.9)
    yield "no mask, against allowed=", _seconds(draw), _seconds(partial(draw, allowed=words))
    yield (
        "top_k and logsumexp, against top_logprobs",
        _seconds(lambda: (mi.top_k(logits, TOP_LOGPROBS), mx.logsumexp(logits, -1))),
        _seconds(lambda: mi.top_logprobs(logits, TOP_LOGPROBS)),
    )


def _with_a_model() -> Iterator[Comparison]:
    model = importlib.import_module("mlx_lm").load(MODEL)[0]
    model.set_dtype(mx.float32)  # MLX multiplies bfloat16 matrices slowly on a CPU
    for count in (1, REQUESTS):
        yield _steps(f"a step of SmolLM2-135M, batch of {count}", model, count, has_penalties=True)


def report(seed: int, with_model: bool = True) -> None:
    print(f"{REQUESTS} requests over {VOCABULARY:,} bfloat16 logits, unless a model is named")
    print(f"{'milliseconds':<44}{'usual':>10}{'ours':>10}{'ratio':>8}")
    for comparisons in (_without_a_model(seed), _with_a_model() if with_model else ()):
        for title, usual, ours in comparisons:
            print(
                f"{title:<44}{usual * 1e3:>10.2f}{ours * 1e3:>10.2f}{usual / ours:>8.2f}",
                flush=True,
            )
