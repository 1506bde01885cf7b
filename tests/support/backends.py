"""The sets of kernels that the op tests run on, all through the public API."""

import contextlib
import functools
import json
import shutil

import mlx.core as mx
import pytest

from mlx_indexing import _ext
from tools.msl.marks import METAL_TOOLING
from tools.native.build import neon_runner, thread_sanitizer_runner
from tools.native.remote import Remote

BACKENDS = [
    *(pytest.param(level) for level in _ext.simd_levels()),
    pytest.param("emulator", marks=METAL_TOOLING),
    *([pytest.param("gpu")] if mx.metal.is_available() else []),
    *([pytest.param("neon", marks=pytest.mark.neon)] if "neon" not in _ext.simd_levels() else []),
    pytest.param("tsan", marks=[pytest.mark.tsan, pytest.mark.slow]),
]


# MLX's CPU buffers start 8 bytes past a multiple of 16, and Metal's on one.
TO_METAL_ALIGNMENT = -8


def has_float64(name):
    return name not in ("emulator", "gpu")


def is_slow(name):
    return name in ("emulator", "neon")


@functools.cache
def emulator():
    from tools.emulator import Emulator

    return Emulator()


class Emulated:
    """Takes the place of the Metal adapter, and keeps what each plan cost."""

    def __init__(self, displacement=TO_METAL_ALIGNMENT):
        self.displacement = displacement
        self.built = []
        self.plans = []
        self.counts = []

    def build(self, library, kernel):
        """Returns the compiler's message if it rejects the kernel."""
        emulator().compile(library)
        self.built.append((library, kernel))

    def run(self, plan, memory, done):
        plan = json.loads(plan)
        assert {(step["library"], step["kernel"]) for step in plan["dispatches"]} <= {*self.built}
        # The emulator takes each buffer to be aligned, so a misaligned one starts a little way in.
        operands = [
            (address, low, high, offset + (address - offset + self.displacement) % 16)
            for address, low, high, offset in memory
        ]
        self.plans.append(plan)
        self.counts.append(emulator().run(plan, operands))
        self.complete(done)

    def complete(self, handler):
        if handler:
            handler()


@contextlib.contextmanager
def standing_in(executor):
    """Sends every job of a CPU stream to `executor`."""
    if isinstance(executor, Remote):
        _ext._testing.send_jobs_to(executor)
    else:
        _ext._testing.send_plans_to(executor, executor.displacement)
    try:
        with mx.stream(mx.cpu):
            yield executor
    finally:
        _ext._testing.use_cpu_kernels()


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
