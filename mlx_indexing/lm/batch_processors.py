"""Applies every row's own bias and penalties to a batch, in a fixed number of ops."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_indexing._arguments import DROP
from mlx_indexing.lm.processors import LogitBias, Penalty, Processor
from mlx_indexing.ops._index_maps import elements_map
from mlx_indexing.ops._sampler_arguments import FREQUENCY, PRESENCE, REPETITION, Setting
from mlx_indexing.ops.sampling import penalize
from mlx_indexing.ops.scatter import scatter

_PENALTIES = (REPETITION, PRESENCE, FREQUENCY)
_PADDING = -1


def _padded(rows: Sequence[Any], padding: int, dtype: type) -> mx.array:
    """Rows of any lengths as a matrix, each ending in its last column."""
    matrix: Any = np.full((len(rows), max(map(len, rows))), padding, dtype)
    for line, row in zip(matrix, rows, strict=True):
        line[len(line) - len(row) :] = row
    return mx.array(matrix)


class _Row:
    """A row's processors. Those that lead in `make_logits_processors`' order can be batched."""

    def __init__(self, processors: Sequence[Processor], vocabulary: int) -> None:
        errors = (each.error_for(vocabulary) for each in processors if isinstance(each, LogitBias))
        self.error = next(filter(None, errors), None)
        self.others = [] if self.error else list(processors)
        self.bias: LogitBias | None = None
        self.penalties: dict[Setting, Penalty] = {}
        if self.others and isinstance(first := self.others[0], LogitBias):
            self.bias = first
            del self.others[0]
        for kind in _PENALTIES:
            if self.others and isinstance(first := self.others[0], Penalty) and first.kind == kind:
                self.penalties[kind] = first
                del self.others[0]

    @property
    def context(self) -> int:
        return max((penalty.context for penalty in self.penalties.values()), default=0)


class BatchProcessors:
    """Lasts while a batch keeps its rows. It follows their histories, so call it at every step."""

    def __init__(
        self,
        processors: Sequence[Sequence[Processor]],
        histories: Sequence[Sequence[int]],
        vocabulary: int,
    ) -> None:
        self.rows = [_Row(row, vocabulary) for row in processors]
        self._bias = None
        biases = [row.bias for row in self.rows]
        if any(biases):
            self._bias = (
                _padded([bias.ids if bias else () for bias in biases], _PADDING, np.int32),
                _padded([bias.values if bias else () for bias in biases], 0, np.float32),
            )
        # For each kind in use, a column of the rows' values and one of their context sizes.
        self._penalties: dict[Setting, tuple[mx.array, mx.array]] = {}
        for kind in _PENALTIES:
            if any(kind in row.penalties for row in self.rows):
                chosen = [row.penalties.get(kind, Penalty(kind, kind.off, 0)) for row in self.rows]
                self._penalties[kind] = (
                    mx.array([[penalty.value] for penalty in chosen]),
                    mx.array([[penalty.context] for penalty in chosen]),
                )
        self._context = max(row.context for row in self.rows)
        latest = [
            history[-row.context :] if row.context else ()
            for row, history in zip(self.rows, histories, strict=True)
        ]
        self._history = _padded(latest, _PADDING, np.int32)

    def __call__(self, logits: mx.array, newest: mx.array) -> mx.array:
        """`newest` has the token that each row has gained since the last call."""
        if self._bias is not None:
            op, (ids, values) = "logit_bias", self._bias
            logits = logits.astype(mx.float32)
            index_map = elements_map(op, logits, logits, -1)
            logits = scatter(op, logits, [ids], values, index_map, DROP, None, reduce="sum")
        if not self._penalties:
            return logits
        history = mx.concatenate([self._history, newest.astype(mx.int32)[:, None]], axis=1)
        self._history = history = history[:, -min(self._context, history.shape[1]) :]
        ages = mx.arange(history.shape[1], 0, -1)
        # Each window is a suffix, so a token's last occurrence is in every window that has it.
        by_position = {
            kind: mx.where(ages <= contexts, values, kind.off)
            for kind, (values, contexts) in self._penalties.items()
        }
        return penalize(
            "apply_penalties",
            logits,
            history,
            factor=by_position.get(REPETITION),
            once=by_position.get(PRESENCE),
            each=by_position.get(FREQUENCY),
            stream=None,
        )
