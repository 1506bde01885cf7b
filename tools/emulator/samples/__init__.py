"""Small, correct Metal libraries, and helpers that run a kernel on NumPy arrays."""

from pathlib import Path

import numpy as np

from tools.emulator import Emulator

SAMPLE_LIBRARIES = ("language", "reduce:float", "reduce:uint")


def sample_source(library):
    file, _, variant = library.partition(":")
    return f"#define VARIANT {variant}\n" + (Path(__file__).parent / f"{file}.metal").read_text()


def operand(array, buffer_offset=0):
    low, high = np.lib.array_utils.byte_bounds(array)
    address = array.ctypes.data
    return address, low - address, high - address, buffer_offset


def reads(slot, offset=0):
    return {"slot": slot, "offset": offset, "write": False}


def writes(slot, offset=0):
    return {"slot": slot, "offset": offset, "write": True}


def inline(value):
    return {"bytes": value.tobytes().hex()}


def dispatch(kernel, bindings, groups=(1, 1), threads=256):
    return {
        "library": "sample",
        "kernel": kernel,
        "groups": list(groups),
        "threads": threads,
        "bindings": bindings,
    }


def run(source, dispatches, operands, scratch=(), seed=0):
    """`operands` are arrays, or what `operand` makes of them."""
    plan = {"scratch": list(scratch), "dispatches": dispatches}
    bounds = [item if isinstance(item, tuple) else operand(item) for item in operands]
    return Emulator(lambda _: source, seed).run(plan, bounds)
