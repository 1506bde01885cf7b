"""The Metal sources, assembled into the self-contained libraries that MLX compiles on first use.

A library is named "file" or "file:variant". This module needs no MLX.
"""

import functools
import re
from pathlib import Path

_FOLDER = Path(__file__).parent
_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)

_INEXACT = ("float", "Complex")
_REDUCTIONS = (
    *(f"{op}<{value}>" for op in ("Sum", "Prod") for value in (*_INEXACT, "uint", "ulong")),
    *(
        f"{op}<{value}>"
        for op in ("Min", "Max")
        for value in (*_INEXACT, "int", "uint", "long", "ulong")
    ),
)
_SCANS = (
    *_REDUCTIONS,
    *(f"{op}<{value}>" for op in ("Affine", "LogAddExp") for value in _INEXACT),
)

LIBRARIES = (
    *("gather", "elementwise", "compact", "sample"),
    *(f"{file}:{key}" for file in ("sort", "top_k") for key in ("uint", "ulong")),
    *(f"{file}:{op}" for file in ("reduce", "scatter") for op in (*_REDUCTIONS, "Sum<Floats>")),
    *(f"scan:{op}" for op in _SCANS),
)


def _expand(path: Path, seen: set[Path]) -> str:
    if path in seen:
        return ""
    seen.add(path)
    text = path.read_text("ascii").replace("#pragma once\n", "")
    return _INCLUDE.sub(lambda include: _expand(path.parent / include[1], seen), text)


@functools.cache
def library_source(name: str) -> str:
    file, _, variant = name.partition(":")
    return f"#define MI_VARIANT {variant}\n" + _expand(_FOLDER / f"{file}.metal", set())
