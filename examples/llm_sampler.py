"""Writes text with a language model, sampling through this package.

Several prompts run as one batch. A sampling option takes one value for all of them, or one for
each, separated by commas: "A poem" "A joke" --temperature 0.3,1.1 --seed 1,2
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm import load, sample_utils
from mlx_lm.models.cache import make_prompt_cache

import mlx_indexing as mi

PENALTY_WINDOW = 64
TIMED_STEPS = 16


@dataclass
class Settings:
    """One prompt's settings, with the command's defaults."""

    temperature: float = 0.7
    top_k: int = 0
    top_p: float = 0.9
    min_p: float = 0.0
    repetition_penalty: float = 1.1
    seed: int = 0


class BatchSampler:
    """Draws a token for each row by that row's settings and seed, in one call."""

    def __init__(self, rows: list[Settings]) -> None:
        def column(name: str) -> mx.array:
            return mx.array([getattr(row, name) for row in rows])

        self.filters: dict[str, Any] = {
            name: column(name) for name in ("temperature", "top_k", "top_p", "min_p")
        }
        self.penalty = column("repetition_penalty")
        self.seeds = [row.seed for row in rows]

    def __call__(self, logits: mx.array, history: mx.array, step: int) -> mx.array:
        # A key is two words: here the row's seed and the step.
        keys = mx.array([[seed, step] for seed in self.seeds], mx.uint32)
        logits = mi.apply_penalties(logits, history, repetition=self.penalty)
        tokens: mx.array = mi.sample(logits, key=keys, **self.filters)
        return tokens


def mlx_lm_sampler(rows: list[Settings]) -> Callable[[mx.array, mx.array, int], mx.array]:
    """The same job as mlx-lm's batch generation does it: one row at a time."""
    samplers = [
        sample_utils.make_sampler(r.temperature, r.top_p, r.min_p, 1, r.top_k) for r in rows
    ]
    penalties = [
        sample_utils.make_repetition_penalty(r.repetition_penalty, PENALTY_WINDOW) for r in rows
    ]

    def sample(logits: mx.array, history: mx.array, step: int) -> mx.array:
        tokens = []
        for i, (penalise, sampler) in enumerate(zip(penalties, samplers, strict=True)):
            row = penalise(history[i], logits[i : i + 1])
            tokens.append(sampler(row - mx.logsumexp(row, keepdims=True)))
        return mx.concatenate(tokens)

    return sample


def encode(tokenizer: Any, prompt: str) -> list[int]:
    if not tokenizer.has_chat_template:
        return list(tokenizer.encode(prompt)) or [tokenizer.eos_token_id]
    messages = [{"role": "user", "content": prompt}]
    return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True))


def prefill(model: Any, prompts: list[list[int]]) -> tuple[mx.array, list[Any]]:
    """Each prompt's next-token logits, and one cache for the batch."""
    caches = [make_prompt_cache(model) for _ in prompts]
    logits = [model(mx.array([p]), cache=c)[:, -1] for p, c in zip(prompts, caches, strict=True)]
    if len(prompts) == 1:
        return logits[0], caches[0]
    return mx.concatenate(logits), [layer[0].merge(layer) for layer in zip(*caches, strict=True)]


def generate(
    model: Any, prompts: list[list[int]], sampler: BatchSampler, max_tokens: int
) -> Iterator[tuple[list[int], tuple[mx.array, mx.array, int]]]:
    """Yields each step's tokens, and what the sampler was given to draw them."""
    history = mx.array([([-1] * PENALTY_WINDOW + p)[-PENALTY_WINDOW:] for p in prompts])
    logits, cache = prefill(model, prompts)
    for step in range(max_tokens):
        tokens = sampler(logits, history, step)
        mi.eval(tokens)
        yield np.array(tokens).tolist(), (logits, history, step)
        history = mx.concatenate([history[:, 1:], tokens[:, None].astype(mx.int32)], 1)
        logits = model(tokens[:, None], cache=cache)[:, -1]


def milliseconds_per_step(sampler: Callable[..., mx.array], steps: list[Any]) -> float:
    seconds = []
    for arguments in [steps[0], *steps]:
        start = time.perf_counter()
        mi.eval(sampler(*arguments))
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:]) * 1e3


def parse_arguments() -> tuple[argparse.Namespace, list[Settings]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="+", metavar="prompt")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--max-tokens", type=int, default=64, help="default 64")
    parser.add_argument(
        "--dtype",
        choices=["float32", "float16", "bfloat16"],
        help="for the model; default its own on a GPU, and on a CPU float32, which is faster there",
    )
    flags = {option.name: "--" + option.name.replace("_", "-") for option in fields(Settings)}
    defaults = vars(Settings())
    for name, flag in flags.items():
        parser.add_argument(flag, default=str(defaults[name]), help="default %(default)s")
    args = parser.parse_args()
    if args.max_tokens < 1:
        parser.error("--max-tokens must be positive")

    columns = []
    for name, flag in flags.items():
        try:
            values = [type(defaults[name])(text) for text in getattr(args, name).split(",")]
        except ValueError as error:
            parser.error(f"{flag}: {error}")
        if len(values) not in (1, len(args.prompts)):
            parser.error(f"{flag} has {len(values)} values for {len(args.prompts)} prompts")
        if not all(0 <= value <= (1 if name.endswith("_p") else 2**31 - 1) for value in values):
            parser.error(f"{flag} is out of range: {getattr(args, name)}")
        columns.append(values * (len(args.prompts) // len(values)))
    return args, [Settings(*row) for row in zip(*columns, strict=True)]


def main() -> None:
    args, rows = parse_arguments()
    try:
        model, tokenizer, *_ = load(args.model)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load the model {args.model}: {error}")
    if args.dtype or mx.default_device().type == mx.cpu:
        model.set_dtype(getattr(mx, args.dtype or "float32"))
    prompts = [encode(tokenizer, prompt) for prompt in args.prompts]

    # The first prompt's text is streamed, and the others follow it.
    sampler, stream = BatchSampler(rows), tokenizer.detokenizer
    written: list[list[int]] = [[] for _ in prompts]
    running = set(range(len(prompts)))
    steps: list[tuple[mx.array, mx.array, int]] = []
    times = []
    print(f"> {args.prompts[0]}")
    for tokens, sampler_inputs in generate(model, prompts, sampler, args.max_tokens):
        times.append(time.perf_counter())
        if len(steps) < TIMED_STEPS:
            steps.append(sampler_inputs)
        running = {row for row in running if tokens[row] not in tokenizer.eos_token_ids}
        for row in running:
            written[row].append(tokens[row])
        if 0 in running:
            stream.add_token(tokens[0])
            print(stream.last_segment, end="", flush=True)
        if not running:
            break
    stream.finalize()
    print(stream.last_segment)
    for prompt, text in zip(args.prompts[1:], written[1:], strict=True):
        print(f"\n> {prompt}\n{tokenizer.decode(text)}")

    # The first token of each row comes from reading the prompt, which is not counted.
    decoded = sum(len(text[1:]) for text in written)
    rate = f", {decoded / (times[-1] - times[0]):.1f} tokens a second" if decoded else ""
    print(f"\n{sum(map(len, written))} tokens{rate}")
    for settings in rows:
        # mlx-lm refuses a top-k that keeps everything.
        settings.top_k *= settings.top_k < steps[0][0].shape[-1]
    ours, stock = (
        milliseconds_per_step(each, steps) / len(rows) for each in (sampler, mlx_lm_sampler(rows))
    )
    print(f"Sampler: {ours:.3f} ms a token; mlx-lm's takes {stock:.3f} ms ({stock / ours:.1f}x)")


if __name__ == "__main__":
    main()
