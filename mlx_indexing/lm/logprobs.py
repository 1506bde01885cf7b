"""The log-probabilities of a batched step, of which only the drawn tokens' are computed."""

import functools
from typing import Any

import mlx.core as mx

from mlx_indexing.lm.sampler import unsampleable_error
from mlx_indexing.ops._sampler_arguments import NO_TOKEN
from mlx_indexing.ops.sampling import top_logprobs


def log_softmax(logits: mx.array) -> mx.array:
    wide = logits.astype(mx.float32)
    return wide - mx.logsumexp(wide, axis=-1, keepdims=True)


class Draws:
    """One token for each row. A row that has failed has token 0, which any model can take."""

    def __init__(self, drawn: mx.array) -> None:
        self.failed = mx.equal(drawn, mx.array(NO_TOKEN, mx.uint32))
        self.tokens = mx.where(self.failed, 0, drawn)

    @functools.cached_property
    def failures(self) -> Any:
        return self.failed.tolist()


class ScoredDraws(Draws):
    def __init__(self, drawn: mx.array, logits: mx.array) -> None:
        super().__init__(drawn)
        self.logprobs, _ = top_logprobs(logits, 0, tokens=self.tokens)

    @functools.cached_property
    def scores(self) -> list[tuple[int, float]]:
        """Each row's token and its log-probability."""
        columns: Any = self.tokens.tolist(), self.logprobs.tolist()
        return [(token, logprob) for token, (logprob,) in zip(*columns, strict=True)]


class RowLogprobs(mx.array):
    """A row's whole log-softmax, still lazy. Reading just the drawn token's does not compute it."""

    is_changed = False  # in place

    def __init__(
        self, logits: mx.array, draws: ScoredDraws, row: int, refusal: Exception | None
    ) -> None:
        super().__init__(log_softmax(logits))
        self.logits, self._draws, self._row, self._refusal = logits, draws, row, refusal

    @property
    def error(self) -> Exception | None:
        """Why the row has no token, if it has none."""
        return self._refusal or (unsampleable_error() if self._draws.failures[self._row] else None)

    def __getitem__(self, key: Any) -> mx.array:
        if type(key) is int and not self.is_changed:
            token, logprob = self._draws.scores[self._row]
            if key == token:
                return mx.array(logprob)
        return super().__getitem__(key)

    def __reduce__(self) -> Any:
        return mx.array, (mx.array(self),)


def _noting_the_change(name: str) -> Any:
    def update(self: RowLogprobs, *arguments: Any) -> Any:
        self.is_changed = True
        return getattr(mx.array, name)(self, *arguments)

    return update


for _name in (
    "setitem",
    "iadd",
    "isub",
    "imul",
    "itruediv",
    "ifloordiv",
    "imod",
    "ipow",
    "imatmul",
):
    setattr(RowLogprobs, f"__{_name}__", _noting_the_change(f"__{_name}__"))
