"""Writes docs/api.md from the docstrings: `python -m tools.make_api_page`."""

import importlib
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx_indexing as mi

PAGE = Path(__file__).parents[1] / "docs" / "api.md"

INTRODUCTION = """\
# API

<!-- Written by tools/make_api_page.py. Change the docstrings, which run as tests. -->

The examples assume `import mlx.core as mx` and `import mlx_indexing as mi`. Every op returns new
lazy arrays and takes `stream=`. Arguments may be MLX arrays, NumPy arrays, lists or Python numbers.
A name that `mlx.core` also has accepts the same calls. [Bounds and numerics](guarantees.md)
explains `mode`, `wrap_negative`, `fill_value` and `size`.
"""

# A title, the modules of the family, and its picture.
FAMILIES = (
    (
        "Gather",
        ("ops.gather",),
        """\
a        [ A  B  C  D ]
indices  [ 2  0  2 ]            out[i] = a[indices[i]]
out      [ C  A  C ]""",
    ),
    (
        "Scatter",
        ("ops.scatter", "ops.slices"),
        """\
values   [ 1  2  3 ]
indices  [ 2  0  2 ]            out[indices[i]] += values[i]
out      [ 2  .  4  . ]""",
    ),
    (
        "Masks, order and ranges",
        ("ops.masks", "ops.ordering", "ops.search", "ops.ranges"),
        """\
a        [ A  B  C  D ]
mask     [ 1  0  0  1 ]         where: [ A  y  y  D ]    nonzero: [ 0  3 ]
out      [ A  D ]""",
    ),
    (
        "Scan",
        ("ops.scan", "ops.recurrences"),
        """\
a        [ 1  2  3  4  5 ]
resets   [ 0  0  0  1  0 ]      out[t] = out[t - 1] + a[t]
out      [ 1  3  6  4  9 ]""",
    ),
    (
        "Segments",
        ("ops.segments",),
        """\
data     [ 1  2  3 | | 4  5 ]
offsets  [ 0       3 3      5 ]    out[i] = sum(data[offsets[i]:offsets[i + 1]])
out      [ 6        0  9 ]""",
    ),
    (
        "Groups",
        ("ops.groups",),
        """\
data     [ 1  2  3  4 ]
ids      [ 2  0  2  0 ]         out[g] = sum(data[ids == g])
out      [ 6  0  4 ]""",
    ),
    (
        "Sampling",
        ("ops.sampling", "lm.sampler", "lm.processors"),
        """\
probability  .40  .30  .20 | .06  .04
top_p=0.8     A    B    C  |  -    -     one of A, B and C is drawn""",
    ),
    (
        "Inside models",
        ("ops.indexing", "patching.routing", "nn"),
        """\
a[key], mx.take, mx.cumsum, ...  --- mi.patch() --->  mi.getitem, mi.take, mi.cumsum, ...""",
    ),
    (
        "Faults and threads",
        ("runtime",),
        """\
lazy bad index  -->  the kernel gives 0  -->  item, mx.eval, NumPy, ... raise IndexError""",
    ),
)


def _argument(line: re.Match[str]) -> str:
    names = ", ".join(f"`{name}`" for name in line[1].split(", "))
    return f"- {names}:"


def _markdown(docstring: str) -> str:
    """Makes a list of the arguments, and fences the examples, which always come last."""
    text, prompt, examples = docstring.partition(">>> ")
    text = re.sub(r"Returns:\n    (.)", lambda first: "Returns " + first[1].lower(), text)
    text = re.sub(r"(?m)^    (\w[\w, ]*):", _argument, text.replace("Args:\n", ""))
    text = re.sub(r"(?m)^    ", "", text).replace("\n    ", "\n  ")
    return f"{text}```pycon\n{prompt}{examples}\n```"


def _entry(name: str, function: Callable[..., Any]) -> str:
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()
    ]
    text = _markdown(inspect.getdoc(function) or "")
    return f"### {name}\n\n`{name}{inspect.Signature(parameters)}`\n\n{text}\n"


def public_names() -> dict[str, Callable[..., Any]]:
    functions = {name: getattr(mi, name) for name in mi.__all__ if name != "nn"}
    layers = (mi.nn.Embedding, mi.nn.EmbeddingBag)
    return functions | {f"nn.{layer.__name__}": layer for layer in layers}


def page() -> str:
    public = public_names()
    parts = [INTRODUCTION]
    for title, modules, picture in FAMILIES:
        parts.append(f"## {title}\n\n```text\n{picture}\n```\n")
        for module in (importlib.import_module(f"mlx_indexing.{name}") for name in modules):
            parts.append(f"{inspect.getdoc(module)}\n")
            members = [item for item in public.items() if item[1].__module__ == module.__name__]
            parts += [
                _entry(*item)
                for item in sorted(members, key=lambda item: inspect.getsourcelines(item[1])[1])
            ]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
