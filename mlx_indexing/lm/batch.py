"""mlx-lm's batched step, and how a request that fails in it leaves the others running."""

import functools
from types import ModuleType
from typing import Any

import mlx.core as mx

from mlx_indexing.lm.batch_processors import BatchProcessors
from mlx_indexing.lm.batch_samplers import AnySampler, BatchSamplers
from mlx_indexing.lm.logprobs import RowLogprobs, ScoredDraws
from mlx_indexing.lm.replacements import Replacements
from mlx_indexing.lm.sampler import GREEDY, Sampler


def _settings_of(batch: Any) -> tuple[Any, ...]:
    unset = [None] * len(batch.uids)
    return (
        list(batch.uids),
        [batch.fallback_sampler if each is None else each for each in batch.samplers or unset],
        [list(each or ()) for each in batch.logits_processors or unset],
    )


class _Tail:
    """All that follows the model in a step. It lasts until the batch's rows or settings change."""

    def __init__(self, batch: Any, vocabulary: int, stock_greedy: AnySampler) -> None:
        self.settings = _settings_of(batch)
        _, samplers, processors = self.settings
        self._process = BatchProcessors(processors, batch.tokens, vocabulary)
        self._errors = [
            row.error or (sampler.error_for(vocabulary) if isinstance(sampler, Sampler) else None)
            for row, sampler in zip(self._process.rows, samplers, strict=True)
        ]
        self._draw = BatchSamplers(
            [
                GREEDY if error or sampler is stock_greedy else sampler
                for sampler, error in zip(samplers, self._errors, strict=True)
            ]
        )

    def start(self, batch: Any, logits: mx.array, inputs: mx.array) -> None:
        """Sets the batch's next tokens and log-probabilities, and starts to compute them."""
        rows, contexts = self._process.rows, []
        logits = self._process(logits, inputs)
        if any(row.others for row in rows):
            # Always in float32, or else a row's dtype would depend on its neighbours' penalties.
            lines = list(mx.split(logits.astype(mx.float32), len(rows)))
            for i, row in enumerate(rows):
                if row.others:
                    contexts.append(batch._token_context[i].update_and_fetch(inputs[i : i + 1]))
                for processor in row.others:
                    lines[i] = processor(contexts[-1], lines[i])
            logits = mx.concatenate(lines)
        draws = ScoredDraws(self._draw(logits), logits)
        mx.async_eval(draws.tokens, draws.failed, draws.logprobs, contexts)
        batch._next_tokens = draws.tokens
        batch._next_logprobs = [
            RowLogprobs(logits[i], draws, i, error) for i, error in enumerate(self._errors)
        ]


def _error_of(logprobs: mx.array) -> Exception | None:
    return logprobs.error if isinstance(logprobs, RowLogprobs) else None


def has_failed(response: Any) -> bool:
    """A failed request's last response has its error as the `finish_reason`."""
    return isinstance(response.finish_reason, Exception)


def replacements(generate: ModuleType) -> Replacements:
    stock_next, stock_advance = generate.GenerationBatch.next, generate.BatchGenerator._next

    def step(batch: Any) -> tuple[list[int], list[mx.array]]:
        inputs = batch._current_tokens = batch._next_tokens
        logprobs = batch._current_logprobs = batch._next_logprobs
        logits = batch.model(inputs[:, None], cache=batch.prompt_cache)[:, -1, :]
        if not hasattr(batch, "_tail") or batch._tail.settings != _settings_of(batch):
            batch._tail = _Tail(batch, logits.shape[-1], generate.greedy_sampler)
        batch._tail.start(batch, logits, inputs)
        tokens = inputs.tolist()
        for history, token in zip(batch.tokens, tokens, strict=True):
            history.append(token)
        for row, line in enumerate(logprobs):
            if _error_of(line):
                batch.max_tokens[row] = 0  # so that mlx-lm's own `next` retires the row
        return tokens, logprobs

    @functools.wraps(stock_next)
    def next_responses(batch: Any) -> Any:
        responses = stock_next(batch)
        for response in responses:
            if response.finish_reason and (error := _error_of(response.logprobs)):
                error.add_note(f"The request with uid {response.uid} has left the batch.")
                error.uid = response.uid  # type: ignore[attr-defined]
                response.finish_reason = error
        return responses

    def advance(generator: Any) -> Any:
        """Raises each failure once, but only after the other rows' tokens are handed over."""
        if getattr(generator, "passes_failures_on", False):
            return stock_advance(generator)
        failures = vars(generator).setdefault("_failures", [])
        if not failures:
            prompts, responses = stock_advance(generator)
            failures += [response.finish_reason for response in responses if has_failed(response)]
            responses = [response for response in responses if not has_failed(response)]
            if prompts or responses or not failures:
                return prompts, responses
        raise failures.pop(0)

    return {
        (generate.GenerationBatch, "_step"): step,
        (generate.GenerationBatch, "next"): next_responses,
        (generate.BatchGenerator, "_next"): advance,
    }
