"""Assembles the Metal sources into the self-contained libraries that MLX compiles on first use."""

import functools
import re
from pathlib import Path

_PACKAGE = Path(__file__).parent
_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)

# A wheel holds the kernels, with shared/ among them. An editable install reads the checkout's.
if (_PACKAGE / "metal_kernels").is_dir():
    KERNELS = _PACKAGE / "metal_kernels"
    SHARED = KERNELS / "shared"
else:
    KERNELS = _PACKAGE.parent / "metal_kernels"
    SHARED = _PACKAGE.parent / "csrc" / "shared"


def _expand(file: str, seen: set[str]) -> str:
    if file in seen:
        return ""
    seen.add(file)
    folder = SHARED.parent if file.startswith("shared/") else KERNELS
    text = (folder / file).read_text("ascii").replace("#pragma once\n", "")
    return _INCLUDE.sub(lambda include: _expand(include[1], seen), text)


@functools.cache
def library_source(name: str) -> str:
    """The source of a library of csrc/gpu/libraries.h, whose name is "file" or "file:variant"."""
    file, _, variant = name.partition(":")
    return f"#define MI_VARIANT {variant}\n" + _expand(f"{file}.metal", set())
