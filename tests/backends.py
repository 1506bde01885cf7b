"""The sets of kernels that the op tests run on, all through the public API."""

import contextlib
import functools
import json

import mlx.core as mx
import pytest

from mlx_indexing import _ext
from tests.msl.marks import METAL_TOOLING

BACKENDS = [
    *(pytest.param(level) for level in _ext.simd_levels()),
    pytest.param("emulator", marks=METAL_TOOLING),
    *([pytest.param("gpu")] if mx.metal.is_available() else []),
]


def has_float64(name):
    return name not in ("emulator", "gpu")


def is_slow(name):
    return name in ("emulator", "qemu")


@functools.cache
def emulator():
    from tests.emulator import Emulator

    return Emulator()


class Emulated:
    """Takes the place of the Metal adapter, and keeps what each plan cost."""

    def __init__(self):
        self.compiled = set()
        self.plans = []
        self.counts = []

    def compile(self, library):
        emulator().compile(library)
        self.compiled.add(library)

    def run(self, job, plan, operands):
        plan = json.loads(plan)
        undeclared = {dispatch["library"] for dispatch in plan["dispatches"]} - self.compiled
        assert not undeclared, f"gpu::libraries leaves out {undeclared}"
        self.plans.append(plan)
        self.counts.append(emulator().run(plan, operands))


@contextlib.contextmanager
def standing_in(executor):
    """Sends every job of a CPU stream to `executor`."""
    _ext.set_stand_in(executor)
    try:
        with mx.stream(mx.cpu):
            yield executor
    finally:
        _ext.set_stand_in(None)


@contextlib.contextmanager
def _at_level(name):
    level = _ext.simd_level()
    _ext.set_simd_level(name)
    try:
        with mx.stream(mx.cpu):
            yield
    finally:
        _ext.set_simd_level(level)


def use(name):
    if name == "gpu":
        return mx.stream(mx.gpu)
    if name == "emulator":
        return standing_in(Emulated())
    return _at_level(name)
