"""Makes mlx-lm's speculative decoding accept drafts by rejection sampling.

Its loop accepts a draft token if the sampler gives the same one for the target model. So the loop
stays, and gets a sampler that remembers the draft and answers with `verify_draft`'s tokens.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import mlx.core as mx

from mlx_indexing.lm.logprobs import Draws
from mlx_indexing.lm.replacements import Replacements
from mlx_indexing.lm.sampler import Sampler, unsampleable_error
from mlx_indexing.ops._sampler_arguments import NO_TOKEN
from mlx_indexing.ops.sampling import verify_draft


class _Announcing:
    """A model that says when it is called."""

    def __init__(self, model: Any, announce: Callable[[], None]) -> None:
        self._model, self._announce = model, announce

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._announce()
        return self._model(*args, **kwargs)


class _VerifyingSampler:
    """A row that cannot be sampled is an error only if its token is reached."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._is_drafting = False
        self._unverified: list[tuple[mx.array, mx.array]] = []  # tokens and their logits
        self._unreached: list[tuple[Draws, int]] = []  # the target's rows

    def start_draft(self) -> None:
        self._is_drafting = True

    def start_target(self) -> None:
        self._is_drafting = False
        self._unreached.clear()

    def __call__(self, logits: mx.array) -> mx.array:
        if self._is_drafting:
            tokens = Draws(self._sampler(logits, "fill")).tokens
            self._unverified.append((tokens, logits))
            return tokens
        draws = Draws(self._verify(logits))
        mx.async_eval(draws.failed)
        self._unreached += [(draws, row) for row in range(len(logits))]
        return draws.tokens

    def _verify(self, logits: mx.array) -> mx.array:
        """The loop brings all the target's rows at once, or one by one if it has processors."""
        count, settings = len(logits), self._sampler.settings
        draft, self._unverified = self._unverified[:count], self._unverified[count:]
        if not draft or settings.xtc:
            return self._sampler(logits, "fill")
        if len(draft) == count:
            logits = mx.concatenate([logits, logits[-1:]])  # for a token that goes unused
        draft_tokens, draft_logits = (mx.concatenate(list(x)) for x in zip(*draft, strict=True))
        tokens, _ = verify_draft(
            logits,
            draft_tokens,
            draft_logits,
            key=self._sampler.next_randomness(logits, ()).key,
            mode="fill",
            fill_value=NO_TOKEN,
            **settings.filters(),
        )
        return tokens[:count]

    def check_next_token(self) -> None:
        draws, row = self._unreached.pop(0)
        if draws.failures[row]:
            raise unsampleable_error()


def replacements(generate: ModuleType) -> Replacements:
    stock = generate.speculative_generate_step

    @functools.wraps(stock)
    def steps(prompt: mx.array, model: Any, draft_model: Any, *args: Any, **options: Any) -> Any:
        if not isinstance(options.get("sampler"), Sampler):
            return stock(prompt, model, draft_model, *args, **options)
        sampler = options["sampler"] = _VerifyingSampler(options["sampler"])
        target = _Announcing(model, sampler.start_target)
        draft = _Announcing(draft_model, sampler.start_draft)
        return _checked(stock(prompt, target, draft, *args, **options), sampler)

    return {(generate, "speculative_generate_step"): steps}


def _checked(steps: Any, sampler: _VerifyingSampler) -> Iterator[Any]:
    # Closing the loop rewinds its caches.
    with contextlib.closing(steps):
        for step in steps:
            sampler.check_next_token()
            yield step
