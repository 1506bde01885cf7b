"""Kept apart so that the rest of this package needs no pytest."""

import platform
import sys

import pytest

METAL_TOOLING = [
    pytest.mark.metal,
    pytest.mark.skipif(
        (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs Linux on x86-64"
    ),
]
