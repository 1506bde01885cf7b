"""What an op costs the host, whose pace a GPU waits for while it decodes: `bench --host`."""

import statistics
import time
import timeit
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import mlx.core as mx

import mlx_indexing as mi
from mlx_indexing._native import ext

_STAND_INS: Any = vars(ext)["_testing"]

ROUNDS, CALLS_PER_ROUND = 25, 200
# Each call in MLX's names, and in ours. The view shows what MLX spends on evaluating any op.
CALLS = {
    "mx.take(table, ids, 0)": "mi.take(table, ids, 0)",
    "table[ids]": "mi.embedding(table, ids)",
    "x[:, ids]": "mi.getitem(x, (slice(None), ids))",
    "table[ids, ids]": "mi.gather_2d(table, ids, ids)",
    "x[..., -8:]": None,
    "mx.take_along_axis(x, picks, axis=-1)": "mi.take_along_axis(x, picks, axis=-1)",
    "mx.put_along_axis(x, picks, few, axis=-1)": "mi.put_along_axis(x, picks, few, axis=-1)",
    "y = table[...]; y[ids] = rows": "y = mi.index_put(table[...], ids, rows)",
    "y = x[...]; y[:, ids] = few": "y = mi.setitem(x[...], (slice(None), ids), few)",
    "y = x[...]; y[..., 3:11] = few": "y = mi.slice_assign(x[...], few, 3, axis=1)",
    "table.at[ids].add(rows)": "mi.index_add(table, ids, rows)",
    "mx.argpartition(x, kth=-8, axis=-1)": "mi.argpartition(x, kth=-8, axis=-1)",
    "mx.argsort(ids)": "mi.argsort(ids)",
    "mx.topk(x, 8)": "mi.topk(x, 8)",
    "mx.cumsum(x, axis=-1)": "mi.cumsum(x, axis=-1)",
    "mx.repeat(x, 4, axis=0)": "mi.repeat(x, 4, axis=0)",
    "mx.where(mask, x, 0.0)": "mi.where(mask, x, 0.0)",
    "mx.arange(8)": "mi.arange(8)",
}


def _names() -> dict[str, Any]:
    """The indices are lazy, as in a model, so that the call cannot check them."""
    shapes = {"table": (64, 32), "rows": (8, 32), "x": (4, 128), "few": (4, 8)}
    floats = {name: mx.ones(shape, mx.bfloat16) for name, shape in shapes.items()}
    mask, ids, picks = floats["x"] > 0, mx.zeros(8, mx.uint32), mx.zeros((4, 8), mx.uint32)
    mx.eval(floats, mask, ids, picks)
    return {"mx": mx, "mi": mi, "mask": mask, "ids": ids + 1, "picks": picks + 1, **floats}


@contextmanager
def _planning_only() -> Iterator[None]:
    """CPU streams plan our jobs as a GPU's do, and then run nothing."""
    _STAND_INS.discard_plans()
    try:
        yield
    finally:
        _STAND_INS.use_cpu_kernels()


def _building(statement: str) -> float:
    return timeit.timeit(statement, number=CALLS_PER_ROUND, globals=_names()) / CALLS_PER_ROUND


def _evaluating(statement: str) -> float:
    names = _names()
    call = compile(statement.removeprefix("y = "), "<call>", "eval")
    results = [eval(call, names) for _ in range(CALLS_PER_ROUND)]
    mx.eval(names["ids"], names["picks"])
    start = time.perf_counter()
    mx.eval(results)
    return (time.perf_counter() - start) / CALLS_PER_ROUND


def _round(stock: str, ours: str | None) -> dict[str, float]:
    seconds = {"stock": _building(stock)}
    for path, context in (("CPU", nullcontext()), ("GPU", _planning_only())):
        with context:
            with mi.patch():
                seconds[f"patched, {path}"] = _building(stock)
            if ours:
                seconds[f"mi, {path}"] = _building(ours)
    with _planning_only():
        seconds["mi, GPU, eval"] = _evaluating(ours or stock)
    return seconds


def report() -> None:
    columns = ("stock", "patched, CPU", "patched, GPU", "mi, CPU", "mi, GPU", "mi, GPU, eval")
    print(f"{'microseconds to build':<42}" + "".join(f"{name:>15}" for name in columns))
    extra: dict[str, list[float]] = {name: [] for name in columns[1:-1]}
    with mx.stream(mx.cpu):
        for stock, ours in CALLS.items():
            # The contestants take turns, so that a noisy machine disturbs them alike.
            rounds = [_round(stock, ours) for _ in range(ROUNDS)]
            least = {name: min(x[name] for x in rounds) * 1e6 for name in rounds[0]}
            cells = (f"{least[name]:.2f}" if name in least else "" for name in columns)
            print(f"{stock:<42}" + "".join(f"{cell:>15}" for cell in cells), flush=True)
            for name in extra.keys() & least.keys():
                extra[name].append(least[name] - least["stock"])
    means = (statistics.mean(differences) for differences in extra.values())
    print(f"{'mean beyond stock':<57}" + "".join(f"{mean:>15.2f}" for mean in means))
