"""The benchmark's table, summary and JSON."""

import os
import platform
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from importlib.metadata import version
from operator import itemgetter
from pathlib import Path
from typing import Any

import mlx.core as mx

import mlx_indexing as mi
from mlx_indexing import _ext

from .case import ELEMENTS
from .measure import Result

WORST_CASES = 5
# A peer within this factor of a plain copy's time cannot be beaten by that factor.
NEAR_COPY = 2.5
# A peer that takes less than this many times the fixed cost of `mx.eval` is out of any op's reach.
NEAR_EVAL = 2


def environment(peers: Sequence[str]) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "cpu": model[1] if model else platform.processor(),
        "cores": os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "device": mx.default_device().type.name,
        "threads": mi.get_num_threads(),
        "simd": _ext.simd_level(),
        **{name: version(name) for name in ("mlx", *peers)},
    }


def _mean(ratios: Iterable[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio is not None]
    return statistics.geometric_mean(known) if known else None


def _means(results: Sequence[Result]) -> dict[str, Any]:
    return {
        "cases": len(results),
        "vs_fastest": _mean(r.speedup(r.fastest_peer) for r in results),
        "vs_mlx": _mean(r.speedup("mlx") for r in results),
        "slower": sum((r.speedup(r.fastest_peer) or 1) < 1 for r in results),
    }


def _describe(result: Result) -> str:
    return f"{result.op} {result.size} {result.variant}".rstrip()


def ranked(results: Sequence[Result]) -> list[Result]:
    """The cases that count towards the means: checked against a peer, and not tiny."""
    return [r for r in results if r.size != "tiny" and r.speedup(r.fastest_peer)]


def _is_near_copy(result: Result) -> bool:
    peer = result.seconds[result.fastest_peer or ""]
    return peer < NEAR_COPY * (result.copy_seconds or 0)


def _is_near_eval(result: Result) -> bool:
    peer = result.seconds[result.fastest_peer or ""]
    return peer < NEAR_EVAL * (result.eval_seconds or 0)


def _worst_first(results: Iterable[Result], peer: str | None = None) -> list[dict[str, Any]]:
    """The speed-ups over `peer`, or else over each case's fastest."""
    rows = [
        {"case": _describe(r), "peer": name, "speedup": speedup}
        for r in results
        if (speedup := r.speedup(name := peer or r.fastest_peer))
    ]
    return sorted(rows, key=itemgetter("speedup"))


def _slower(results: Iterable[Result], peer: str | None = None) -> list[dict[str, Any]]:
    return [row for row in _worst_first(results, peer) if row["speedup"] < 1]


def summarise(results: Sequence[Result]) -> dict[str, Any]:
    """Geometric means of the speed-ups. Tiny calls stand apart, as a cost over stock MLX."""
    sized = ranked(results)
    evals = [r.eval_seconds for r in sized if r.eval_seconds]
    tiny = {
        _describe(r): 1 / speedup
        for r in results
        if r.size == "tiny" and (speedup := r.speedup("mlx"))
    }
    return {
        "ops": {
            op: _means([r for r in sized if r.op == op])
            for op in dict.fromkeys(r.op for r in sized)
        },
        "sizes": {
            size: _means([r for r in sized if r.size == size])
            for size in ELEMENTS
            if any(r.size == size for r in sized)
        },
        "peers": {
            "peer near copy": _means([r for r in sized if _is_near_copy(r)]),
            "peer far from it": _means([r for r in sized if not _is_near_copy(r)]),
        },
        "backward": _means([r for r in sized if "backward" in r.variant.split()]),
        "overall": _means(sized),
        "worst": _worst_first(sized)[:WORST_CASES],
        "eval_seconds": statistics.median(evals) if evals else None,
        "slower_than_mlx": _slower(sized, "mlx"),
        "slower_than_peer": _slower(r for r in sized if not _is_near_eval(r)),
        "tiny_cost": tiny,
        "failures": {_describe(r): r.failure for r in results if r.failure},
    }


def as_json(results: Sequence[Result], settings: dict[str, Any]) -> dict[str, Any]:
    cases = [
        {**asdict(r), "vs_fastest": r.speedup(r.fastest_peer), "vs_mlx": r.speedup("mlx")}
        for r in results
    ]
    return {"settings": settings, "summary": summarise(results), "cases": cases}


def _number(value: float | None, unit: str = "") -> str:
    if value is None:
        return "-"
    return f"{value:.0f}{unit}" if value >= 100 else f"{value:#.3g}{unit}"


def _line(label: Sequence[str], cells: Iterable[str], note: str) -> str:
    count, op, size, shape = label
    return f"{count:>7} {op:<16} {size:<5} {shape:<14}{''.join(f'{c:>9}' for c in cells)}  {note}"


def table_header(peers: Sequence[str]) -> str:
    legend = (
        "Median milliseconds per call. *: that peer's result differs from ours. "
        "error: it raised (see --json)."
    )
    columns = ["ours", *peers, "vs best", "vs mlx", "GB/s", "copy"]
    return f"{legend}\n\n{_line(['', 'op', 'size', 'shape'], columns, 'variant')}"


def table_row(result: Result, peers: Sequence[str], progress: str) -> str:
    def milliseconds(name: str) -> str:
        if name not in result.seconds:
            return "error" if name in result.peer_errors else "-"
        return _number(result.seconds[name] * 1e3, "*" if name in result.differing else "")

    def rate(seconds: float | None) -> str:
        return _number(result.bytes / seconds / 1e9 if seconds and result.bytes else None)

    cells = [
        *map(milliseconds, ["ours", *peers]),
        _number(result.speedup(result.fastest_peer), "x"),
        _number(result.speedup("mlx"), "x"),
        rate(result.seconds.get("ours")),
        rate(result.copy_seconds),
    ]
    shape = "x".join(map(str, result.shapes[0])) if result.shapes else ""
    note = result.variant
    if result.failure:
        note += f" FAILED: {result.failure}"
    elif not result.seconds:
        note += " (not through this interface)"
    elif result.fastest_peer is None:
        note += " (no peer, so unchecked)"
    return _line([progress, result.op, result.size, shape], cells, note.strip()).rstrip()


def summary_text(results: Sequence[Result]) -> str:
    summary = summarise(results)
    lines = []
    if summary["ops"]:
        lines += [
            "",
            f"{'Geometric means':<18}{'cases':>6}{'vs best':>10}{'vs mlx':>10}{'slower':>8}",
        ]
        groups = summary["ops"] | summary["sizes"] | summary["peers"]
        groups |= {name: summary[name] for name in ("backward", "overall")}
        for name, means in groups.items():
            best, stock = _number(means["vs_fastest"], "x"), _number(means["vs_mlx"], "x")
            lines.append(f"{name:<18}{means['cases']:>6}{best:>10}{stock:>10}{means['slower']:>8}")
        fixed_cost = _number(summary["eval_seconds"] and summary["eval_seconds"] * 1e3, " ms")
        lists = {
            "Worst cases": "worst",
            "Slower than stock MLX": "slower_than_mlx",
            f"Slower than a peer that takes at least {NEAR_EVAL} times the fixed cost of mx.eval "
            f"(about {fixed_cost})": "slower_than_peer",
        }
        for title, key in lists.items():
            lines += ["", f"{title}: {len(summary[key])}"]
            lines += [
                f"{_number(row['speedup'], 'x'):>8} {row['peer']:<6} {row['case']}"
                for row in summary[key]
            ]
    if tiny := summary["tiny_cost"]:
        dearest = max(tiny, key=tiny.get)
        lines += [
            "",
            f"A tiny call costs {_number(_mean(tiny.values()), 'x')} its stock twin, "
            f"and at most {_number(tiny[dearest], 'x')} ({dearest})",
        ]
    if summary["failures"]:
        lines += ["", *(f"FAILED {case}: {why}" for case, why in summary["failures"].items())]
    return "\n".join(lines)
