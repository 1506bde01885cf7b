"""Trains a mixture of experts that routes tokens with top_k and group_by."""

import argparse

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from comparison import compare, positive

import mlx_indexing as mi

DIMS, ACTIVE = 32, 4


class Mixture(nn.Module):
    """Each token goes to its ACTIVE best experts. An expert is one matrix."""

    def __init__(self, experts: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.router = nn.Linear(DIMS, experts, bias=False)
        self.experts = mx.random.normal((experts, DIMS, DIMS), scale=DIMS**-0.5)

    def run_experts(self, rows: mx.array, offsets: mx.array) -> mx.array:
        """Expert e multiplies rows offsets[e]:offsets[e + 1]."""
        groups = mx.split(rows, np.array(offsets)[1:-1].tolist())
        pairs = zip(groups, mx.unstack(self.experts), strict=True)
        return mx.concatenate([group @ weight for group, weight in pairs])

    def __call__(self, x: mx.array) -> mx.array:
        scores, chosen = mi.top_k(self.router(x), ACTIVE)
        order, offsets = mi.group_by(chosen.flatten(), len(self.experts))
        tokens = order // ACTIVE
        gates = mi.take(mx.softmax(scores, axis=-1), order)
        outputs = self.run_experts(mi.take(x, tokens, 0), offsets)
        return mi.index_add(mx.zeros_like(x), tokens, gates[:, None] * outputs)

    def stock(self, x: mx.array) -> mx.array:
        logits = self.router(x)
        chosen = mx.argpartition(mx.stop_gradient(logits), -ACTIVE)[:, -ACTIVE:]
        order = mx.argsort(chosen.flatten())
        offsets = mx.zeros(len(self.experts) + 1, mx.int32).at[chosen + 1].add(1).cumsum()
        tokens = order // ACTIVE
        gates = mx.softmax(mx.take_along_axis(logits, chosen, -1), axis=-1).flatten()[order]
        outputs = self.run_experts(x[tokens], offsets)
        return mx.zeros_like(x).at[tokens].add(gates[:, None] * outputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=positive, default=8192)
    parser.add_argument("--experts", type=positive, default=64)
    parser.add_argument("--steps", type=positive, default=30)
    args = parser.parse_args()
    if args.experts < ACTIVE:
        parser.error(f"--experts must be at least {ACTIVE}")

    # Tokens come in clusters, and each cluster has its own linear map to learn.
    mx.random.seed(0)
    cluster = mx.random.randint(0, 16, (args.tokens,))
    x = mx.random.normal((16, DIMS))[cluster] + mx.random.normal((args.tokens, DIMS))
    y = (x[:, None] @ mx.random.normal((16, DIMS, DIMS), scale=DIMS**-0.5)[cluster])[:, 0]
    mx.eval(x, y)

    model = Mixture(args.experts)
    compare(
        model,
        lambda: nn.losses.mse_loss(model(x), y),
        lambda: nn.losses.mse_loss(model.stock(x), y),
        args.steps,
    )


if __name__ == "__main__":
    main()
