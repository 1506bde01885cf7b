"""Loads the extension, once it is certain to match the installed MLX."""

import inspect
import os
import traceback
import warnings
from itertools import takewhile

import mlx.core as mx

from mlx_indexing._cpu_quota import cpu_quota
from mlx_indexing._metal_sources import library_source
from mlx_indexing._mlx_check import check_mlx, rebuild_command

SIMD_LEVELS = ("baseline", "neon", "avx2", "avx512")

INSTALLED_MLX = check_mlx(mx.__version__)  # type: ignore[attr-defined]

import mlx_indexing._ext as ext  # noqa: E402

__all__ = ["ext"]


def _warn_the_caller(message: str) -> None:
    """Points the warning at the first line outside this package."""
    frames = traceback.walk_stack(inspect.currentframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    ours = takewhile(lambda package: package == __package__, packages)
    warnings.warn(message, RuntimeWarning, stacklevel=len(list(ours)) + 1)


ext.set_host(library_source, _warn_the_caller)
ext.set_thread_count(min(ext.thread_count(), cpu_quota() or ext.thread_count()))


def _cap_simd_level(cap: str) -> None:
    if cap not in SIMD_LEVELS:
        raise ImportError(f"MLX_INDEXING_SIMD must be one of {SIMD_LEVELS}, but is {cap!r}")
    if not ext.simd_levels():
        raise ImportError(
            "mlx_indexing was built on a CPU with AVX2, which this one lacks. To build it for any "
            f"CPU, run\n    CMAKE_ARGS=-DMI_X86_LEVELS=all {rebuild_command()}"
        )
    lowest, *higher = ext.simd_levels()
    allowed = [level for level in higher if SIMD_LEVELS.index(level) <= SIMD_LEVELS.index(cap)]
    ext.set_simd_level([lowest, *allowed][-1])


_cap_simd_level(os.environ.get("MLX_INDEXING_SIMD") or SIMD_LEVELS[-1])
