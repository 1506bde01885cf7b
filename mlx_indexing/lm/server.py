"""Makes mlx-lm's server batch seeded requests, and fail only the request that is at fault."""

import dataclasses
import functools
import json
from collections.abc import Iterator
from http import HTTPStatus
from types import ModuleType
from typing import Any

import mlx.core as mx

from mlx_indexing.lm.batch import has_failed
from mlx_indexing.lm.logprobs import RowLogprobs
from mlx_indexing.lm.processors import make_logits_processors
from mlx_indexing.lm.replacements import Replacements
from mlx_indexing.lm.sampler import make_sampler
from mlx_indexing.ops.ordering import top_k
from mlx_indexing.ops.sampling import top_logprobs


class _RequestError(Exception):
    """Generation has failed for one request, for the reason in `__cause__`."""


def _sampler_for(sampling: Any, seed: int | None, spared: list[int]) -> Any:
    return make_sampler(
        temp=sampling.temperature,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        top_k=sampling.top_k,
        xtc_probability=sampling.xtc_probability,
        xtc_threshold=sampling.xtc_threshold,
        xtc_special_tokens=spared,
        seed=seed,
    )


def _seeded_sampler(args: Any, tokenizer: Any) -> Any:
    spared = [*tokenizer.encode("\n"), *tokenizer.eos_token_ids]
    return _sampler_for(args.sampling, args.seed, spared)


def _likeliest_tokens(logprobs: mx.array, count: int, tokenizer: Any) -> tuple[Any, ...]:
    if count <= 0:
        return ()
    count = min(count, logprobs.size)
    is_lazy = isinstance(logprobs, RowLogprobs)
    best = top_logprobs(logprobs.logits, count) if is_lazy else top_k(logprobs, count)  # type: ignore[attr-defined]
    columns: Any = [column.tolist() for column in best]
    values, ids = columns
    entries = zip(ids, tokenizer.convert_ids_to_tokens(ids), values, strict=True)
    return tuple({"id": i, "token": text, "logprob": value} for i, text, value in entries)


def _check_settings(handler: Any, server: ModuleType) -> None:
    """Refuses in the request's own thread what would raise in the one that generates for all."""
    _sampler_for(handler, handler.seed, [])
    names = [field.name for field in dataclasses.fields(server.LogitsProcessorArguments)]
    make_logits_processors(**{name: getattr(handler, name) for name in names})
    stop = handler.body.get("stop") or []
    if not isinstance(stop, str | list) or not all(isinstance(word, str) for word in stop):
        raise ValueError("stop must be a string or a list of strings")
    "".join(stop).encode()  # refuses half of a surrogate pair


def _until_failure(responses: Iterator[Any]) -> Iterator[Any]:
    try:
        for response in responses:
            if has_failed(response):
                raise response.finish_reason
            yield response
    except OSError:
        raise  # the client has gone
    except Exception as error:
        raise _RequestError from error


def _send_error(handler: Any, error: BaseException | None) -> None:
    body = json.dumps({"error": str(error)})
    if handler.stream:
        handler.wfile.write(f"data: {body}\n\ndata: [DONE]\n\n".encode())
        return
    # A status of 200 is waiting there, unsent.
    handler._headers_buffer = []
    is_bad_id = isinstance(error, IndexError)
    handler._set_completion_headers(
        HTTPStatus.BAD_REQUEST if is_bad_id else HTTPStatus.INTERNAL_SERVER_ERROR
    )
    handler.end_headers()
    handler.wfile.write(body.encode())


def replacements(server: ModuleType) -> Replacements:
    generator, handler = server.ResponseGenerator, server.APIHandler
    stock_is_batchable, stock_tokenize = generator._is_batchable, generator._tokenize
    stock_generate, stock_complete = generator.generate, handler.handle_completion
    stock_validate = handler.validate_model_parameters

    def is_batchable(self: Any, args: Any) -> Any:
        return stock_is_batchable(self, dataclasses.replace(args, seed=None))

    class BatchGenerator(server.BatchGenerator):  # type: ignore[name-defined,misc]
        passes_failures_on = True

    class LRUPromptCache(server.LRUPromptCache):  # type: ignore[name-defined,misc]
        def fetch_nearest_cache(self, model: Any, tokens: list[int]) -> Any:
            """Leaves at least one token to process, or else there would be no logits."""
            cache, rest = super().fetch_nearest_cache(model, tokens)
            if rest:
                return cache, rest
            cache, rest = super().fetch_nearest_cache(model, tokens[:-1])
            return cache, rest + tokens[-1:]

    def tokenize(self: Any, tokenizer: Any, request: Any, args: Any) -> Any:
        """Only an error in here is the request's own. Any later one ends the thread for all."""
        prompt, *rest = stock_tokenize(self, tokenizer, request, args)
        if not prompt:
            raise ValueError("the prompt is empty")
        if not isinstance(prompt[0], int):
            raise ValueError("the prompt must be one string")
        self._make_state_machine(self.model_provider.model_key, tokenizer, args.stop_words)
        return prompt, *rest

    @functools.wraps(stock_generate)
    def generate(self: Any, request: Any, args: Any, *more: Any, **options: Any) -> Any:
        if args.seed is not None:
            args = dataclasses.replace(args, seed=args.seed % 2**64)
        context, responses = stock_generate(self, request, args, *more, **options)
        return context, _until_failure(responses)

    @functools.wraps(stock_validate)
    def validate(self: Any) -> None:
        try:
            stock_validate(self)
            _check_settings(self, server)
        except (TypeError, IndexError, OverflowError) as error:
            # The server answers only a ValueError with a status of 400.
            raise ValueError(f"a sampling setting or logit_bias is invalid: {error}") from error

    @functools.wraps(stock_complete)
    def complete(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            stock_complete(self, *args, **kwargs)
        except _RequestError as failure:
            _send_error(self, failure.__cause__)

    return {
        (server, "_make_sampler"): _seeded_sampler,
        (server, "_format_top_logprobs"): _likeliest_tokens,
        (server, "BatchGenerator"): BatchGenerator,
        (server, "LRUPromptCache"): LRUPromptCache,
        (generator, "_is_batchable"): is_batchable,
        (generator, "_tokenize"): tokenize,
        (generator, "generate"): generate,
        (handler, "validate_model_parameters"): validate,
        (handler, "handle_completion"): complete,
    }
