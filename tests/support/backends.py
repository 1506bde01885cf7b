"""The sets of kernels that the op tests run on, all through the public API."""

import contextlib
import functools
import shutil

import mlx.core as mx
import pytest

from mlx_indexing import _ext
from tests.support.marks import METAL_TOOLING
from tools.cuda.copying import Copying
from tools.cuda.devices import CudaDevice, has_gpu
from tools.native.build import neon_runner, thread_sanitizer_runner
from tools.native.remote import Remote
from tools.stand_ins import Emulated, standing_in

BACKENDS = [
    *(pytest.param(level) for level in _ext.simd_levels()),
    pytest.param("emulator", marks=METAL_TOOLING),
    *([pytest.param("gpu")] if mx.metal.is_available() else []),
    *([pytest.param("cuda", marks=pytest.mark.cuda)] if has_gpu() else []),
    *([pytest.param("neon", marks=pytest.mark.neon)] if "neon" not in _ext.simd_levels() else []),
    pytest.param("tsan", marks=[pytest.mark.tsan, pytest.mark.slow]),
]


def has_float64(name):
    return name not in ("emulator", "gpu", "cuda")


def is_slow(name):
    return name in ("emulator", "neon")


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


@functools.cache
def _cuda_device():
    return CudaDevice()


def use(name):
    if name in ("neon", "tsan") and name not in _ext.simd_levels():
        return standing_in(_remote(name))
    if name == "gpu":
        return mx.stream(mx.gpu)
    if name == "cuda":
        return standing_in(Copying(_cuda_device()))
    if name == "emulator":
        return standing_in(Emulated())
    return _at_level(name)
