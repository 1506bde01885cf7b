"""The sets of kernels that the op tests run on, all through the public API."""

import contextlib
import functools
import json
import shutil

import mlx.core as mx
import pytest

from mlx_indexing import _ext
from tests.msl.marks import METAL_TOOLING
from tests.native.build import neon_runner, thread_sanitizer_runner
from tests.native.remote import Remote

BACKENDS = [
    *(pytest.param(level) for level in _ext.simd_levels()),
    pytest.param("emulator", marks=METAL_TOOLING),
    *([pytest.param("gpu")] if mx.metal.is_available() else []),
    *([pytest.param("neon", marks=pytest.mark.neon)] if "neon" not in _ext.simd_levels() else []),
    pytest.param("tsan", marks=[pytest.mark.tsan, pytest.mark.slow]),
]


def has_float64(name):
    # A stand-in gets only the jobs that a GPU could do.
    return name not in ("emulator", "gpu", "neon", "tsan")


def is_slow(name):
    return name in ("emulator", "neon")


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


@functools.cache
def _remote(name):
    if name == "tsan":
        # ThreadSanitizer needs its own address layout.
        halt = "TSAN_OPTIONS=halt_on_error=1"
        return Remote("env", halt, "setarch", "-R", thread_sanitizer_runner())
    if not shutil.which("qemu-aarch64"):
        pytest.skip("needs qemu-aarch64, from the qemu-user package")
    return Remote("qemu-aarch64", neon_runner())


def use(name):
    if name in ("neon", "tsan") and name not in _ext.simd_levels():
        return standing_in(_remote(name))
    if name == "gpu":
        return mx.stream(mx.gpu)
    if name == "emulator":
        return standing_in(Emulated())
    return _at_level(name)
