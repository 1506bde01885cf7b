"""Compiles Metal libraries with nvcc. Needs no GPU."""

import functools
import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from tools.msl import translate as msl
from tools.msl.build import BUILD, cached, digest, parallel_map, run_tool

PRELUDE = Path(__file__).with_name("prelude.h")
CACHE = BUILD / "cuda"
NVCC = shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")

_FLAGS = [
    *("-std=c++17", "-lineinfo", "-ftz=true", "-fmad=false", "--expt-relaxed-constexpr"),
    # Otherwise a helper that is not marked `inline` is a warning, and its calls are dropped.
    "-Werror=cross-execution-space-call",
    "-diag-suppress=177,550",  # Unused declarations are normal in shared headers.
]
# nvcc takes about a second to start, so libraries made from one file are compiled together.
_LIBRARIES_PER_UNIT = 4 if (os.cpu_count() or 1) > 4 else 12
_REWRITES = [
    (r"#\s*include\s*<metal_\w+>", ""),
    (r"\bconstant constexpr\b(?=[^;=(]*\[)", "__device__ constexpr"),
    (r"\bconstant\b(?= constexpr)|(?<=constexpr )constant\b", ""),
    (r"\b(const constant|constant const|constant)\b", "const"),
    (r"\b(device|thread|threadgroup)\b", ""),
    (r"clang loop unroll\(full\)", "unroll"),
    (r"\binline\b", "__device__ inline"),
    # Metal has no double, so its literals are floats.
    (r"(?<![\w.])((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)(?![\w.])", r"\1f"),
]


class Compiled(NamedTuple):
    path: Path
    kernels: dict


def _namespace(library):
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', library).strip('_')}_{digest(library)[:4]}"


def symbol(library, kernel):
    return f"{_namespace(library)}_{kernel}"


def _parameter(buffer):
    if buffer.is_reference:
        plain = re.sub(r"\b(const|constant)\b", "", buffer.pointee)
        return f"const __grid_constant__ {plain} {buffer.name}"
    return f"{buffer.type} {buffer.name}"


def _to_cuda(library, source):
    def open_kernel(kernel):
        parameters = ", ".join([*map(_parameter, kernel.buffers), "MslSlab slab_"])
        return f'extern "C" __global__ void {symbol(library, kernel.name)}({parameters}) {{'

    text = msl.translate(source, open_kernel, "__shared__ {} {}{};".format)
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    macros = dict.fromkeys(re.findall(r"#\s*define\s+(\w+)", text))
    undefine = "".join(f"#undef {macro}\n" for macro in macros)
    return f"namespace metal::{_namespace(library)} {{\n{text}\n}}\n{undefine}"


@functools.cache
def _toolchain_digest():
    return digest(run_tool(NVCC, "--version").stdout, PRELUDE.read_text(), *_FLAGS)


def compile_unit(sources, architecture="sm_90", output="cubin"):
    """Compiles `{library: source}` to one file. The .cu stays beside it, for line information."""
    text = "".join(_to_cuda(*item) for item in sources.items())
    stem = f"{digest(_toolchain_digest(), text)}-{architecture}"
    unit = cached(CACHE / f"{stem}.cu", lambda path: path.write_text(text))
    command = [NVCC, *_FLAGS, f"-arch={architecture}", f"-{output}", "-include", PRELUDE, unit]
    return cached(CACHE / f"{stem}.{output}", lambda path: run_tool(*command, "-o", path))


def split_into_units(libraries):
    by_file = {}
    for library in dict.fromkeys(libraries):
        by_file.setdefault(library.partition(":")[0], []).append(library)
    return [
        variants[start : start + _LIBRARIES_PER_UNIT]
        for variants in by_file.values()
        for start in range(0, len(variants), _LIBRARIES_PER_UNIT)
    ]


def compile_libraries(libraries, source_of, architecture="sm_90"):
    """Returns `{library: Compiled}`."""

    def compile_together(unit):
        sources = {library: source_of(library) for library in unit}
        path = compile_unit(sources, architecture)
        return {name: Compiled(path, msl.find_kernels(text)) for name, text in sources.items()}

    units = parallel_map(compile_together, split_into_units(libraries))
    return {library: compiled for unit in units for library, compiled in unit.items()}
