"""MLX's own scan and sort kernels work on Apple GPUs, so they must work in the emulator.

They are read from the installed wheel. The code here stands in for the few helpers that they take
from MLX's other headers, and gives each template an entry point.
"""

import re

import numpy as np
import pytest

from tests.support.marks import METAL_TOOLING, NEEDS_NEWEST_KERNELS
from tools.emulator import Violation
from tools.emulator.samples import dispatch, inline, reads, run, writes
from tools.msl.build import package_directory

pytestmark = METAL_TOOLING

KERNELS = package_directory("mlx") / "include/mlx/backend/metal/kernels"
HELPERS = """
#include <metal_stdlib>
using namespace metal;
struct complex64_t {
  float real, imag;
  constexpr complex64_t(float re, float im) : real(re), imag(im) {}
};
struct LogAddExp {
  template <typename U> U operator()(U, U);
};
template <typename U> struct Limits {
  static constexpr constant U max = numeric_limits<U>::max();
};
template <typename A, typename B> A ceildiv(A a, B b) { return (a + b - 1) / b; }
template <typename I, typename... Rest> I elem_to_loc(I, Rest...);
bool simd_shuffle_and_fill_up(bool, bool, int);
"""
ENTRIES = {
    "scan.h": """
kernel void rows(const device T* in [[buffer(0)]], device T* out [[buffer(1)]],
                 constant size_t& size [[buffer(2)]], POSITIONS) {
  contiguous_scan<T, T, CumSum<T>, 4, INCLUSIVE, REVERSE>(
      in, out, size, group, groups, tid, threads, lane, simdgroup);
}
kernel void columns(const device T* in [[buffer(0)]], device T* out [[buffer(1)]],
                    constant size_t& size [[buffer(2)]], constant long* n [[buffer(3)]],
                    POSITIONS) {
  strided_scan<T, T, CumSum<T>, 4, INCLUSIVE, REVERSE>(
      in, out, size, n[0], n[1], n[2], group, groups, tid, lane, simdgroup);
}""",
    "sort.h": """
kernel void argsort(const device T* in [[buffer(0)]], device uint* out [[buffer(1)]],
                    constant int* n [[buffer(2)]], POSITIONS) {
  block_sort<T, uint, true, 256, 4>(in, out, n[0], n[1], n[1], n[0], n[0], group, tid);
}""",
}
POSITIONS = """uint3 group [[threadgroup_position_in_grid]], uint3 groups [[threadgroups_per_grid]],
    uint3 tid [[thread_position_in_threadgroup]], uint3 threads [[threads_per_threadgroup]],
    uint lane [[thread_index_in_simdgroup]], uint simdgroup [[simdgroup_index_in_threadgroup]]"""
TYPES = {np.int32: "int", np.float32: "float"}


def mlx_source(header, dtype, inclusive=True, reverse=False):
    text = re.sub(r'#include ".*"|\[\[kernel\b.*?\]\]', "", (KERNELS / header).read_text())
    settings = f"using T = {TYPES[dtype]};\n#define INCLUSIVE {inclusive:d}\n"
    settings += f"#define REVERSE {reverse:d}\n"
    return HELPERS + text + settings + ENTRIES[header].replace("POSITIONS", POSITIONS)


def small_integers(shape, dtype):
    return np.random.default_rng(0).integers(-99, 99, shape).astype(dtype)


def scan_rows(source, values):
    out = np.zeros_like(values)
    bindings = [reads(0), writes(1), inline(np.uint64(values.shape[1]))]
    # With fewer threads the kernel reads, and then ignores, threadgroup memory that it never wrote.
    run(source, [dispatch("rows", bindings, (1, len(values)), threads=1024)], [values, out])
    return out


def cumsum(values, axis, inclusive, reverse):
    if reverse:
        return np.flip(cumsum(np.flip(values, axis), axis, inclusive, False), axis)
    return values.cumsum(axis) - (0 if inclusive else values)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("inclusive", [True, False])
@pytest.mark.parametrize("reverse", [False, True])
@NEEDS_NEWEST_KERNELS
def test_mlx_scans(dtype, inclusive, reverse):
    source = mlx_source("scan.h", dtype, inclusive, reverse)
    for length in (1, 33, 4096, 9001):
        values = small_integers((3, length), dtype)
        expected = cumsum(values, 1, inclusive, reverse)
        np.testing.assert_array_equal(scan_rows(source, values), expected)
    for length, width in ((1, 1), (70, 45), (32, 64)):
        values = small_integers((length, width), dtype)
        out, blocks = np.zeros_like(values), -(-width // 32)
        sizes = [inline(np.uint64(length)), inline(np.array([width, blocks, values.size]))]
        run(
            source, [dispatch("columns", [reads(0), writes(1), *sizes], (1, blocks))], [values, out]
        )
        np.testing.assert_array_equal(out, cumsum(values, 0, inclusive, reverse))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("length", [1, 100, 1024])
def test_mlx_argsort(dtype, length):
    values, out = small_integers((3, length), dtype), np.zeros((3, length), np.uint32)
    bindings = [reads(0), writes(1), inline(np.array([length, 1], np.int32))]
    run(mlx_source("sort.h", dtype), [dispatch("argsort", bindings, (1, 3))], [values, out])
    np.testing.assert_array_equal(out, values.argsort(1, kind="stable"))


@pytest.mark.parametrize("barrier", range(5))
@NEEDS_NEWEST_KERNELS
def test_mlx_row_scan_needs_each_of_its_barriers(barrier):
    source = mlx_source("scan.h", np.int32)
    call = list(re.finditer(r"threadgroup_barrier\(.*\)", source))[barrier]
    with pytest.raises(Violation, match=r"race|never written"):
        scan_rows(
            source[: call.start()] + source[call.end() :], small_integers((1, 9001), np.int32)
        )
