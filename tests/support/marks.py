"""Marks that several test files share."""

import importlib.metadata
import platform
import sys

import pytest

from build_support.mlx_target import NEWEST, release_of

# Such an MLX lacks some ops and forms of calls, and crashes on others, so it is a poorer witness.
IS_OLDER_MLX = release_of(importlib.metadata.version("mlx")) < release_of(NEWEST)
NEEDS_NEWEST_KERNELS = pytest.mark.skipif(IS_OLDER_MLX, reason="reads the newest MLX's own kernels")

METAL_TOOLING = [
    pytest.mark.metal,
    pytest.mark.skipif(
        (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs Linux on x86-64"
    ),
]
