"""The benchmark's table, summary and JSON."""

import os
import platform
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from importlib.metadata import version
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


def summarise(results: Sequence[Result]) -> dict[str, Any]:
    """Geometric means of the speed-ups. Tiny calls stand apart, as a cost over stock MLX."""
    sized = ranked(results)
    worst = sorted(sized, key=lambda r: r.speedup(r.fastest_peer) or 0)[:WORST_CASES]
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
        "overall": _means(sized),
        "worst": [
            {"case": _describe(r), "peer": r.fastest_peer, "speedup": r.speedup(r.fastest_peer)}
            for r in worst
        ],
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
        groups = (
            summary["ops"] | summary["sizes"] | summary["peers"] | {"overall": summary["overall"]}
        )
        for name, means in groups.items():
            best, stock = _number(means["vs_fastest"], "x"), _number(means["vs_mlx"], "x")
            lines.append(f"{name:<18}{means['cases']:>6}{best:>10}{stock:>10}{means['slower']:>8}")
        lines += ["", "Worst cases"]
        lines += [
            f"{_number(worst['speedup'], 'x'):>8} {worst['peer']:<6} {worst['case']}"
            for worst in summary["worst"]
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
