"""The benchmark's chart."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .measure import Result
from .report import ranked, summarise


def draw_chart(results: Sequence[Result], caption: str, path: Path) -> None:
    """For each op, a bar at its mean speed-up and a dot for each case."""
    summary = summarise(results)
    ops = summary["ops"]
    figure = Figure(figsize=(10, 1.6 + 0.24 * len(ops)), layout="constrained")
    panels = {"vs_fastest": "the fastest peer in each case", "vs_mlx": "stock MLX"}
    for axes, (key, rival) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        axes.barh(list(ops), [(means[key] or 1) - 1 for means in ops.values()], left=1, alpha=0.55)
        for result in ranked(results):
            if speedup := result.speedup("mlx" if key == "vs_mlx" else result.fastest_peer):
                axes.plot(speedup, result.op, "k.", markersize=3)
        overall = summary["overall"][key]
        axes.set_title(f"Speed-up over {rival}" + (f": {overall:.1f}x" if overall else ""))
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.grid(axis="x", which="both", alpha=0.2)
        axes.set_ylim(len(ops), -1)
    figure.supxlabel(f"Bars are geometric means and dots are cases. {caption}", fontsize="small")
    # Text kept as text makes an SVG several times smaller.
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
