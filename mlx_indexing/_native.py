"""Loads the extension, once it is certain to match the installed MLX."""

import inspect
import os
import traceback
import warnings
from itertools import takewhile

import mlx.core as mx

from mlx_indexing._metal_sources import library_source

BUILT_FOR_MLX = "0.32.5"
INSTALLED_MLX: str = mx.__version__  # type: ignore[attr-defined]
SIMD_LEVELS = ("baseline", "neon", "avx2", "avx512")

# MLX's ABI changes between patch releases. A mismatch loads, and then hangs or corrupts memory.
if INSTALLED_MLX != BUILT_FOR_MLX:
    raise ImportError(
        f"mlx_indexing needs MLX {BUILT_FOR_MLX}, but MLX {INSTALLED_MLX} is installed. "
        f"Run `pip install mlx=={BUILT_FOR_MLX}` (on Linux also mlx-cpu=={BUILT_FOR_MLX}), "
        "or reinstall an mlx_indexing that was built for your MLX."
    )

import mlx_indexing._ext as ext  # noqa: E402

__all__ = ["ext"]


def _warn_the_caller(message: str) -> None:
    """Points the warning at the first line outside this package."""
    frames = traceback.walk_stack(inspect.currentframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    ours = takewhile(lambda package: package == __package__, packages)
    warnings.warn(message, RuntimeWarning, stacklevel=len(list(ours)) + 1)


ext.set_host(library_source, _warn_the_caller)


def _cap_simd_level(cap: str) -> None:
    if cap not in SIMD_LEVELS:
        raise ImportError(f"MLX_INDEXING_SIMD must be one of {SIMD_LEVELS}, but is {cap!r}")
    lowest, *higher = ext.simd_levels()
    allowed = [level for level in higher if SIMD_LEVELS.index(level) <= SIMD_LEVELS.index(cap)]
    ext.set_simd_level([lowest, *allowed][-1])


_cap_simd_level(os.environ.get("MLX_INDEXING_SIMD") or SIMD_LEVELS[-1])
