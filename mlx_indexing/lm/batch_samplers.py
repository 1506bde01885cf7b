"""Draws for a batch whose rows each have their own sampler, in as few calls as they allow."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_indexing.lm.logprobs import Draws, log_softmax
from mlx_indexing.lm.sampler import GREEDY, Randomness, Sampler, Settings, Xtc, draw
from mlx_indexing.ops._sampler_arguments import NO_TOKEN, random_keys
from mlx_indexing.ops.gather import take
from mlx_indexing.ops.masks import masked_fill

AnySampler = Callable[[mx.array], mx.array]


def _column(values: Sequence[Any]) -> Any:
    """One value if all rows agree, because the sampler has less to do when it knows that."""
    return values[0] if len(set(values)) == 1 else mx.array(list(values))


def _merged(given: Sequence[Any], random: Callable[[], mx.array]) -> mx.array | None:
    """What seeded rows have drawn on the host, and `random()` for the rows that have None."""
    is_given = np.array([value is not None for value in given])
    if not is_given.any():
        return None
    filler = next(value for value in given if value is not None)
    values = mx.array(np.array([filler if value is None else value for value in given]))
    if is_given.all():
        return values
    return mx.where(mx.array(is_given.reshape(-1, *[1] * (values.ndim - 1))), values, random())


def _fused(samplers: Sequence[Sampler]) -> AnySampler:
    """One sampler for rows that agree in all that cannot be set for each row."""
    each = [sampler.settings for sampler in samplers]
    xtcs = [row.xtc for row in each if row.xtc]
    xtc = None
    if xtcs:
        probabilities, thresholds, spared = zip(*xtcs, strict=True)
        xtc = Xtc(_column(probabilities), _column(thresholds), spared[0])
    settings = Settings(
        temperature=_column([row.temperature for row in each]),
        top_k=_column([row.top_k for row in each]),
        top_p=_column([row.top_p for row in each]),
        min_p=_column([row.min_p for row in each]),
        min_tokens_to_keep=each[0].min_tokens_to_keep,
        xtc=xtc,
    )
    rows = (len(samplers),)

    def sampler(logits: mx.array) -> mx.array:
        keys, tosses = zip(*(row.next_randomness(logits, ()) for row in samplers), strict=True)
        randomness = Randomness(
            key=_merged(keys, lambda: random_keys(rows, None).view(mx.uint32)),
            toss=_merged(tosses, lambda: mx.random.uniform(shape=rows)),
        )
        return draw(logits, settings, randomness, "fill")

    return sampler


def _foreign(sampler: AnySampler) -> AnySampler:
    """It never sees a row that cannot be sampled: an error would spoil the whole batch's tokens."""

    def guarded(logits: mx.array) -> mx.array:
        likeliest = Draws(GREEDY(logits, "fill"))
        logprobs = masked_fill(log_softmax(logits), likeliest.failed[:, None], 0)
        return masked_fill(sampler(logprobs).astype(mx.uint32), likeliest.failed, NO_TOKEN)

    return guarded


def _group_of(sampler: AnySampler) -> Hashable:
    if not isinstance(sampler, Sampler):
        return id(sampler)
    xtc = sampler.settings.xtc
    return sampler.settings.min_tokens_to_keep, xtc.spared if xtc else None


class BatchSamplers:
    """Gives uint32 tokens, with NO_TOKEN where a row cannot be sampled."""

    def __init__(self, samplers: Sequence[AnySampler]) -> None:
        groups: dict[Hashable, list[int]] = {}
        for row, sampler in enumerate(samplers):
            groups.setdefault(_group_of(sampler), []).append(row)
        self._groups: list[tuple[mx.array, AnySampler]] = []
        for rows in groups.values():
            ours = [sampler for row in rows if isinstance(sampler := samplers[row], Sampler)]
            joint = _fused(ours) if ours else _foreign(samplers[rows[0]])
            self._groups.append((mx.array(rows), joint))
        self._places = mx.array(np.argsort(np.concatenate(list(groups.values()))))

    def __call__(self, logits: mx.array) -> mx.array:
        if len(self._groups) == 1:
            ((_, sampler),) = self._groups
            return sampler(logits)
        drawn = [sampler(take(logits, rows, axis=0)) for rows, sampler in self._groups]
        return take(mx.concatenate(drawn), self._places)
