"""Runs one model on this package's ops and on stock MLX, checks that they agree, times both."""

import argparse
import statistics
import time
from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx.utils import tree_flatten

import mlx_indexing as mi

TOLERANCE = 1e-3


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def _flat_gradient(model: nn.Module, loss: Callable[[], mx.array]) -> tuple[mx.array, mx.array]:
    value, gradients = nn.value_and_grad(model, loss)()
    return value, mx.concatenate([g.flatten() for _, g in dict(tree_flatten(gradients)).items()])


def check_agreement(
    model: nn.Module, ours: Callable[[], mx.array], stock: Callable[[], mx.array]
) -> None:
    pairs = zip(_flat_gradient(model, ours), _flat_gradient(model, stock), strict=True)
    errors = mx.stack([mx.abs(a - b).max() / mx.abs(b).max() for a, b in pairs])
    error = float(errors.max())
    if not error <= TOLERANCE:
        raise SystemExit(f"The loss or gradients differ from stock MLX's by {error:.1e}")
    print(f"The loss and gradients match stock MLX's to {error:.1e}")


def train(name: str, model: nn.Module, loss: Callable[[], mx.array], steps: int) -> float:
    """Trains `model` and returns the median seconds of a step."""
    optimizer = optim.Adam(learning_rate=0.01)
    loss_and_gradients = nn.value_and_grad(model, loss)
    losses, seconds = [], []
    for _ in range(steps):
        start = time.perf_counter()
        value, gradients = loss_and_gradients()
        optimizer.update(model, gradients)
        mi.eval(value, model.parameters(), optimizer.state)
        seconds.append(time.perf_counter() - start)
        losses.append(float(value))
    median = statistics.median(seconds)
    print(f"{name:<13} loss {losses[0]:.4f} -> {losses[-1]:.4f}, {median * 1e3:.1f} ms a step")
    return median


def compare(
    model: nn.Module, ours: Callable[[], mx.array], stock: Callable[[], mx.array], steps: int
) -> None:
    """Trains from the same weights with each loss function. Leaves the weights that ours gave."""
    initial = model.parameters()
    mx.eval(initial)
    check_agreement(model, ours, stock)
    stock_seconds = train("stock MLX", model, stock, steps)
    model.update(initial)
    our_seconds = train("mlx_indexing", model, ours, steps)
    print(f"Speed-up per step: {stock_seconds / our_seconds:.1f}x")
