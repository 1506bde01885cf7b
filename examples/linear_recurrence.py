"""Trains a gated linear recurrence on packed sequences to recall each one's last marked symbol."""

import argparse
from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn
from comparison import compare, positive

import mlx_indexing as mi

SYMBOLS, DIMS = 8, 32

Recurrence = Callable[[mx.array, mx.array, mx.array], mx.array]


def make_batch(rows: int, length: int) -> tuple[mx.array, mx.array, mx.array]:
    """Tokens, the flags that start a sequence, and targets.

    Token 0 is a blank. The target is the sequence's latest other token, or 0 before the first.
    """
    shape, time = (rows, length), mx.arange(length)
    tokens = mx.random.randint(1, SYMBOLS, shape) * mx.random.bernoulli(0.1, shape)
    starts = mx.random.bernoulli(1 / 50, shape)
    latest = mi.cummax(mi.where((tokens > 0) | starts, time, 0), axis=1)
    batch = tokens, starts, mi.take_along_axis(tokens, latest, 1)
    mi.eval(batch)
    return batch


def recur(decay: mx.array, update: mx.array, starts: mx.array) -> mx.array:
    return mi.linear_scan(decay, update, axis=1, resets=starts[..., None])


def recur_stock(decay: mx.array, update: mx.array, starts: mx.array) -> mx.array:
    decay = mx.where(starts[..., None], 0, decay)
    state, states = mx.zeros_like(update[:, 0]), []
    for a, b in zip(mx.unstack(decay, axis=1), mx.unstack(update, axis=1), strict=True):
        state = a * state + b
        states.append(state)
    return mx.stack(states, 1)


class Network(nn.Module):
    """h[t] = (1 - z[t]) * h[t - 1] + z[t] * c[t], where z and c depend on token t alone."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.gates = mx.random.normal((SYMBOLS, DIMS))
        self.candidates = mx.random.normal((SYMBOLS, DIMS))
        self.classifier = nn.Linear(DIMS, SYMBOLS)

    def __call__(
        self,
        tokens: mx.array,
        starts: mx.array,
        lookup: Callable[[mx.array, mx.array], mx.array],
        recurrence: Recurrence,
    ) -> mx.array:
        gates = mx.sigmoid(self.gates)
        decay, update = lookup(1 - gates, tokens), lookup(gates * self.candidates, tokens)
        logits: mx.array = self.classifier(recurrence(decay, update, starts))
        return logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=positive, default=8)
    parser.add_argument("--length", type=positive, default=1024, help="tokens packed in a row")
    parser.add_argument("--steps", type=positive, default=100)
    args = parser.parse_args()

    mx.random.seed(0)
    model = Network()
    tokens, starts, targets = make_batch(args.rows, args.length)

    def loss(logits: mx.array) -> mx.array:
        return nn.losses.cross_entropy(logits, targets, reduction="mean")

    compare(
        model,
        lambda: loss(model(tokens, starts, mi.embedding, recur)),
        lambda: loss(model(tokens, starts, lambda table, ids: table[ids], recur_stock)),
        args.steps,
    )
    tokens, starts, targets = make_batch(args.rows, args.length)
    correct = mx.equal(model(tokens, starts, mi.embedding, recur).argmax(-1), targets)
    print(f"Accuracy on fresh sequences: {float(correct.mean()):.1%}")


if __name__ == "__main__":
    main()
