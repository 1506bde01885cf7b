"""Marks that several test files share."""

import platform
import sys

import pytest

METAL_TOOLING = [
    pytest.mark.metal,
    pytest.mark.skipif(
        (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs Linux on x86-64"
    ),
]
