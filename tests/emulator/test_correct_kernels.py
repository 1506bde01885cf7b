"""The emulator gives correct kernels their right answers."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_indexing import _ext
from mlx_indexing._metal_sources import SHARED, library_source
from tests.support.marks import METAL_TOOLING
from tools.emulator import Emulator
from tools.emulator.samples import dispatch, inline, operand, reads, run, sample_source, writes
from tools.msl.translate import strip_comments

pytestmark = METAL_TOOLING

LANGUAGE = sample_source("language")
HEADER = "#include <metal_stdlib>\nusing namespace metal;\n"
PORTABLE = (SHARED / "portable.h").read_text().replace("#pragma once\n", "")


def apply(kernel, values, out, source=LANGUAGE, groups=(1, 1)):
    run(source, [dispatch(kernel, [reads(0), writes(1)], groups)], [values, out])
    return out


def test_every_shipped_library_compiles():
    emulator = Emulator()
    emulator.compile_all(_ext.metal_libraries())
    assert all(emulator.compile(library).entries for library in _ext.metal_libraries())


def test_two_passes_through_scratch():
    values, total = np.arange(5000, dtype=np.uint32), np.zeros(1, np.uint32)
    passes = [
        dispatch("sum", [reads(0), writes(2), inline(np.uint32(5000))], (10, 1)),
        dispatch("sum", [reads(2), writes(1), inline(np.uint32(10))]),
    ]
    counts = run(sample_source("reduce:uint"), passes, [values, total], scratch=[40])
    assert total == values.sum()
    assert (counts.dispatches, counts.threadgroups) == (2, 11)
    assert (counts.bytes_read, counts.bytes_written) == (20040, 44)


def test_atomics():
    values = np.random.default_rng(0).integers(0, 256, 1000).astype(np.float32)
    bins = np.zeros(256, np.uint32)
    histogram = dispatch("histogram", [reads(0), writes(1), inline(np.uint32(1000))], (4, 1))
    run(sample_source("reduce:float"), [histogram], [values, bins])
    np.testing.assert_array_equal(bins, np.bincount(values.astype(int), minlength=256))


def test_wide_moves_need_no_alignment_on_the_host():
    size = 6 * 256 * 16
    memory = np.random.default_rng(0).integers(0, 256, 2 * size + 16, np.uint8)
    start = (8 - memory.ctypes.data) % 16
    values, out = memory[start : start + 2 * size].reshape(2, size)
    np.testing.assert_array_equal(apply("copy_wide", values, out, groups=(2, 3)), values)


def test_an_output_may_alias_an_input():
    values = np.arange(1024, dtype=np.uint32)
    np.testing.assert_array_equal(apply("copy_wide", values, values), np.arange(1024))


def test_structs_and_a_reversed_view():
    values, out = np.arange(256)[::-1], np.zeros(256, np.int64)
    bindings = [reads(0), writes(1), inline(np.array([0, -1, 200]))]
    run(LANGUAGE, [dispatch("structs", bindings)], [operand(values, 255 * 8), out])
    np.testing.assert_array_equal(out, np.where(np.arange(256) < 200, 2 * values[::-1], 0) + 1)


def test_simd_and_integer_functions():
    x = np.random.default_rng(0).integers(1, 1000, (8, 32))
    lane = np.arange(32)
    expected = [
        x[:, ::-1],
        x[:, np.where(lane >= 3, lane - 3, lane)],
        x[:, np.where(lane < 29, lane + 3, lane)],
        x[:, lane ^ 5] + (lane ^ 5),
        x[:, 7:8],
        *(f.reduce(x, 1, keepdims=True) for f in (np.add, np.minimum, np.maximum, np.bitwise_or)),
        (x < 20).any(1, keepdims=True),
        (x > 20).all(1, keepdims=True),
        x.cumsum(1),
        x.cumsum(1) - x,
        (x % 2 << lane).sum(1, keepdims=True),
        np.bitwise_count(x),
        32 - np.frexp(x)[1],
        np.log2(x & -x),
        abs(x - 500).clip(10, 400),
    ]
    out = apply("simd", x.astype(np.uint32), np.zeros((18, 8, 32), np.uint32))
    np.testing.assert_array_equal(out, np.broadcast_arrays(*expected))


def test_math_functions():
    x = np.linspace(0.1, 9, 256, dtype=np.float32)
    expected = [
        *(f(x) for f in (np.exp, np.log, np.sin, np.cos)),
        *(np.arctan2(x, 2), np.sqrt(x), np.floor(x), 2 * x, x * x + np.tile([0.5, 2], 128)),
        *(x + np.maximum(x, 1), np.full(256, 2), x * np.arange(256)),
    ]
    np.testing.assert_allclose(apply("math", x, np.zeros((12, 256), np.float32)), expected, 1e-6)


def test_16_bit_floats_round_to_nearest_even():
    x = np.random.default_rng(0).normal(size=256).astype(np.float32)
    x[:5] = 1 + 2.0**-8, 1 + 3 * 2.0**-8, 1 + 2.0**-11, 1e-6, np.inf
    halves, brains = np.zeros(256, np.float16), np.zeros(256, np.uint16)
    run(LANGUAGE, [dispatch("narrow", [reads(0), writes(1), writes(2)])], [x, halves, brains])
    np.testing.assert_array_equal(halves, x.astype(np.float16))
    np.testing.assert_array_equal(brains, mx.array(x).astype(mx.bfloat16).view(mx.uint16))


def test_moving_a_bfloat_keeps_its_bits():
    bits = np.arange(2**16, dtype=np.uint16)
    out = apply("choose", bits, np.zeros_like(bits), groups=(256, 1))
    np.testing.assert_array_equal(out, bits | 1)


def test_subnormals_flush_in_kernels_only():
    source = f"""{HEADER}
    kernel void f(const device float* in [[buffer(0)]], device float* out [[buffer(1)]],
                  uint tid [[thread_index_in_threadgroup]]) {{
      if (tid > 0) return;
      out[0] = in[0] * 1e10f;
      out[1] = in[0] != 0.0f;
      out[2] = in[1] * 1e-10f;
    }}"""
    values = np.array([1e-40, 1e-30], np.float32)
    assert apply("f", values, np.ones(3, np.float32), source).view(np.uint32).tolist() == [0, 0, 0]
    assert values[0] * np.float32(1e10) > 0


@pytest.mark.parametrize(
    ("prelude", "expected"), [(HEADER, 2.0**-24), (PORTABLE, 0.0)], ids=["plain", "shipped"]
)
def test_products_are_fused_unless_the_shipped_prelude_says_not_to(prelude, expected):
    source = f"""{prelude}
    kernel void f(const device float* in [[buffer(0)]], device float* out [[buffer(1)]]) {{
      out[0] = in[0] * in[0] - in[1];
    }}"""
    values = np.array([1 + 2.0**-12, 1 + 2.0**-11], np.float32)
    assert apply("f", values, np.ones(1, np.float32), source) == expected


def test_every_shipped_library_starts_with_that_prelude():
    for library in _ext.metal_libraries():
        before, prelude, _ = library_source(library).partition(PORTABLE)
        assert prelude
        assert "{" not in strip_comments(before)


def test_order_is_shuffled_by_the_seed():
    source = f"""{HEADER}
    kernel void f(device atomic_uint* next [[buffer(0)]], device uint* out [[buffer(1)]],
                  uint i [[thread_position_in_grid]]) {{
      out[2 * i] = atomic_fetch_add_explicit(next, 1, memory_order_relaxed);
      out[2 * i + 1] = atomic_fetch_add_explicit(next, 1, memory_order_relaxed);
    }}"""

    def tickets(seed):
        out = np.zeros((16, 8, 32, 2), np.uint32)
        launch = dispatch("f", [writes(0), writes(1)], (16, 1))
        run(source, [launch], [np.zeros(1, np.uint32), out], seed=seed)
        return out.astype(int)

    first = tickets(1)
    np.testing.assert_array_equal(np.sort(first, None), np.arange(first.size))
    np.testing.assert_array_equal(first, tickets(1))
    assert (first != tickets(2)).any()
    for threadgroups_simdgroups_or_lanes in range(3):
        assert (np.diff(first, axis=threadgroups_simdgroups_or_lanes) < 0).any()
    assert (np.diff(first) > 1).mean() > 0.9, "other threads run between a thread's atomics"
