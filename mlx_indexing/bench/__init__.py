"""Times every op beside stock MLX and whichever of PyTorch, NumPy and JAX are installed."""

import argparse
import importlib.util
import json
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from . import (
    gather_cases,
    group_cases,
    guards,
    host,
    mask_cases,
    model_cases,
    ordering_cases,
    recurrence_cases,
    recurrent_layers,
    sampling_cases,
    scan_cases,
    scatter_cases,
    serving,
)
from .case import ELEMENTS, INTERFACES
from .libraries import INSTALLED_PEERS, on_gpu
from .measure import measure, steady_allocator
from .report import as_json, environment, summary_text, table_header, table_row

FAMILIES = (
    gather_cases,
    scatter_cases,
    mask_cases,
    ordering_cases,
    scan_cases,
    group_cases,
    recurrence_cases,
    sampling_cases,
    model_cases,
)
CASES = [case for family in FAMILIES for case in family.CASES]
OPS = list(dict.fromkeys(case.op for case in CASES))


def _some_of(known: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return names

    return parse


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m mlx_indexing bench", description=__doc__)
    add = parser.add_argument
    add("ops", nargs="*", metavar="op", type=_some_of(OPS), help=f"default all: {', '.join(OPS)}")
    add(
        "--sizes",
        type=_some_of(list(ELEMENTS)),
        default=["tiny", "small", "cache", "large"],
        help="comma-separated: tiny (1,000 calls, against stock MLX only), small (1 MB), "
        "cache (8 MB), large (48 MB), huge (1 GB); default all but huge",
    )
    add(
        "--peers",
        type=_some_of(INSTALLED_PEERS),
        help=f"comma-separated, of {', '.join(INSTALLED_PEERS)}; default all, "
        "or mlx and torch on a GPU",
    )
    add("--match", default="", metavar="TEXT", help="only variants whose label holds TEXT")
    add(
        "--through",
        choices=INTERFACES,
        default="mi",
        help="how our side is called: as mi.* (default), as stock MLX's expression under the "
        "patch, or inside mx.compile; the peers stay as they are",
    )
    add("--seed", type=int, default=0, help="draws the shapes and the data; default 0")
    add("--seconds", type=float, default=0.05, help="per contestant and case; default 0.05")
    add("--device", choices=["cpu", "gpu"], help="default MLX's")
    add("--cache-limit", type=int, metavar="MB", help="for mx.set_cache_limit; default MLX's")
    add("--json", type=Path, metavar="PATH", help="also write every figure to PATH")
    add("--chart", type=Path, metavar="PATH", help="also draw a chart, as .svg or .png")
    add("--guards", action="store_true", help="instead, time reads with and without fault guards")
    add(
        "--host",
        action="store_true",
        help="instead, time building ops, and planning them for a GPU",
    )
    add("--serving", action="store_true", help="instead, time mlx-lm's step, stock and patched")
    add("--recurrent", action="store_true", help="instead, time mlx-lm's recurrent layers")
    return parser


def _check(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Refuses now what would otherwise fail after minutes of measuring."""
    if args.seed < 0 or (args.cache_limit or 0) < 0:
        parser.error("--seed and --cache-limit cannot be negative")
    if args.device == "gpu" and not mx.is_available(mx.Device(mx.gpu)):
        parser.error("this build of MLX has no GPU")
    if args.chart and args.chart.suffix not in (".svg", ".png"):
        parser.error(f"--chart needs a name that ends in .svg or .png, not {args.chart}")
    if args.chart and importlib.util.find_spec("matplotlib") is None:
        parser.error("--chart needs matplotlib: pip install matplotlib")
    if (args.serving or args.recurrent) and importlib.util.find_spec("mlx_lm") is None:
        parser.error("--serving and --recurrent need mlx-lm: pip install mlx-lm")
    for path in (args.json, args.chart):
        if path and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"cannot write {path}")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the benchmark. Returns 1 if one of our ops raised or gave a wrong result."""
    parser = _parser()
    args = parser.parse_args(argv)
    _check(parser, args)
    ops = [op for group in args.ops for op in group] or OPS
    chosen = [c for c in CASES if c.op in ops and c.size in args.sizes]
    chosen = [replace(c, interface=args.through) for c in chosen if args.match in str(c.variant)]
    if not chosen:
        parser.error("no case has these ops, sizes and variants")
    steady_allocator()
    if args.device:
        mx.set_default_device(getattr(mx, args.device))
    if args.cache_limit is not None:
        mx.set_cache_limit(args.cache_limit * 2**20)
    if args.guards:
        guards.report(with_models=importlib.util.find_spec("mlx_lm") is not None)
        return 0
    if args.host:
        host.report()
        return 0
    if args.serving:
        serving.report(args.seed)
        return 0
    if args.recurrent:
        recurrent_layers.report()
        return 0
    peers = args.peers or [p for p in INSTALLED_PEERS if p in ("mlx", "torch") or not on_gpu()]

    settings = {**environment(peers), "seed": args.seed, "cache_limit_mb": args.cache_limit}
    settings["through"] = args.through
    print(", ".join(f"{name} {value}" for name, value in settings.items() if value is not None))
    print(table_header(peers))
    results = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch|mlx_indexing.bench", category=UserWarning)
        for number, case in enumerate(chosen, 1):
            results.append(measure(case, peers, args.seed, args.seconds))
            print(table_row(results[-1], peers, f"{number}/{len(chosen)}"), flush=True)
    print(summary_text(results))

    if args.json:
        args.json.write_text(json.dumps(as_json(results, settings), indent=1) + "\n")
    if args.chart:
        from .chart import draw_chart

        caption = f"{settings['cpu']}, {settings['threads']} threads, on the {settings['device']}."
        draw_chart(results, caption, args.chart)
    return int(any(result.failure for result in results))
