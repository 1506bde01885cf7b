"""The CPU kernels' thresholds, read from csrc/cpu/tuning.h under their C++ names."""

import re
from pathlib import Path
from types import SimpleNamespace

HEADER = Path(__file__).parents[2] / "csrc/cpu/tuning.h"

# The lanes of 4-byte elements at the vector levels, for thresholds that count vectors.
LANES = (4, 8, 16)


def _read_constants():
    constants = {}
    for name, value in re.findall(r"inline constexpr \w+ (\w+) =([^;]+);", HEADER.read_text()):
        constants[name] = eval(value.strip().replace("/", "//"), {}, constants)
    return SimpleNamespace(**constants)


tuning = _read_constants()


def around(*thresholds):
    """Each threshold with its neighbours, which reaches both sides whether it is `<` or `<=`."""
    return sorted({threshold + step for threshold in thresholds for step in (-1, 0, 1)})
