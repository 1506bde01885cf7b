"""The kernels keep to what Apple's GPUs are fast at: no computed lanes, and 32-bit arithmetic."""

import math

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from mlx_indexing import _ext
from mlx_indexing._metal_sources import library_source
from tests.support.marks import METAL_TOOLING
from tools.emulator.samples import dispatch, reads, run, sample_source, writes
from tools.stand_ins import Emulated, PlanExecutor, standing_in
from tools.workloads import workloads

pytestmark = METAL_TOOLING


def counts_of(call):
    with standing_in(Emulated()) as gpu:
        mi.eval(call())
    return gpu.total_counts()


class TestTheCounters:
    def test_simd_calls_count_once_for_each_simdgroup(self):
        arrays = [np.ones(256, np.uint32), np.zeros((18, 256), np.uint32)]
        counts = run(sample_source("language"), [dispatch("simd", [reads(0), writes(1)])], arrays)
        assert (counts.computed_shuffles, counts.fixed_shuffles, counts.simd_folds) == (8, 40, 72)

    @pytest.mark.parametrize(
        ("expression", "divisions", "products"),
        [
            ("a / b + a % b + ulong(a) / 3 + ulong(a) % ulong(b)", 4, 0),
            ("a * b + ulong(a) * 3 + uint(a) * b", 0, 3),
            ("a / 8 + a % 8 + 8 * a + uint(a) / uint(b) + int(a) * int(b)", 0, 0),
            ("ulong(uint(a)) * uint(b) + long(int(a)) * 3", 0, 0),
        ],
    )
    def test_arithmetic_counts_if_it_needs_64_bits(self, expression, divisions, products):
        source = f"""#include <metal_stdlib>
        kernel void f(const device long* in [[buffer(0)]], device long* out [[buffer(1)]]) {{
          long a = in[0], b = in[1];
          *out = {expression};
        }}"""
        arrays = [np.array([7, 3]), np.zeros(1, np.int64)]
        counts = run(source, [dispatch("f", [reads(0), writes(1)], threads=32)], arrays)
        assert (counts.wide_divisions, counts.wide_multiplications) == (
            32 * divisions,
            32 * products,
        )


def test_no_library_names_the_shuffle_from_a_computed_lane():
    for library in _ext.metal_libraries():
        assert "simd_shuffle(" not in library_source(library), library


def test_no_workload_shuffles_from_a_computed_lane_or_divides_in_64_bits():
    for workload in workloads(2**14):
        with standing_in(Emulated()) as gpu:
            workload.verify(*workload.run())
        counts = gpu.total_counts()
        assert (counts.computed_shuffles, counts.wide_divisions) == (0, 0), workload.name


def test_sums_of_integers_take_the_hardwares_prefix_sums():
    mask = mx.arange(10_000) % 3 == 0
    counts = counts_of(lambda: mi.nonzero(mask, size=4000))
    assert counts.simd_folds > counts.fixed_shuffles


def mamba(x):
    projection = mx.ones((*x.shape[:2], 16))
    return mi.selective_scan(x, x, -mx.ones((x.shape[2], 16)), projection, projection)


@pytest.mark.parametrize(
    ("shape", "call", "per_element"),
    [
        # The one product is that of the index, which may lead anywhere.
        ((32, 32, 32), lambda x: mi.take_along_axis(x.T, mx.zeros(x.shape, mx.int32), 1), 1),
        ((8, 4096), lambda x: mi.cumsum(x, 1), 0.5),
        ((512, 64), lambda x: mi.cumsum(x, 0), 0.7),
        ((2, 16384), lambda x: mi.top_k(x, 50), 0.4),
        ((1, 128, 128), mamba, 7),
    ],
    ids=["take_along_axis", "cumsum", "cumsum of columns", "top_k", "selective_scan"],
)
def test_64_bit_products_are_few(shape, call, per_element):
    x = mx.random.uniform(shape=shape, key=mx.random.key(0))
    assert counts_of(lambda: call(x)).wide_multiplications <= per_element * x.size


LOCATE = """
kernel void probe(const device long* positions [[buffer(0)]], device long* out [[buffer(1)]],
                  constant CompactArgs& args [[buffer(2)]],
                  uint tid [[thread_index_in_threadgroup]]) {
  out[tid] = location_of(args.entries, kMask, positions[tid]);
}
"""


@pytest.mark.parametrize(
    ("shape", "strides", "is_narrow"),
    [
        ((3, 5, 7), (1, 300, 20), True),
        ((2, 2**30 - 1), (7, 1), True),
        ((2**30 - 1, 2), (1, 7), True),
        ((46_340, 46_341), (1, 46_340), True),
        ((1290, 1291, 1289), (3, 1_000_003, 1009), True),
        ((2, 2), (1, 2**31 - 2), True),
        ((2, 2), (1, 2**31 - 1), False),
        ((2, 2**30), (7, 1), False),
        ((70_001, 5, 70_003), (1, 2**33, 70_001), False),
    ],
    ids=str,
)
@pytest.mark.parametrize("direction", [1, -1])
def test_locations_are_right_on_both_sides_of_2_to_the_31(shape, strides, is_narrow, direction):
    with standing_in(PlanExecutor()) as gpu:
        # The plan is not run, so nothing reads beyond the one element.
        mask = mx.as_strided(mx.array([True]), shape, strides)
        mx.eval(mi.masked_count(mask[(slice(None, None, direction),) * len(shape)]))
    arguments = gpu.plans[0]["dispatches"][0]["bindings"][2]
    size = math.prod(shape)
    positions = np.random.default_rng(0).integers(0, size, 256)
    # The ends of lines are where a quotient would be off by one.
    positions[:128] -= positions[:128] % shape[-1]
    positions[:64] = (positions[:64] - 1) % size
    positions[:2] = 0, size - 1
    found = np.zeros(256, np.int64)
    probe = dispatch("probe", [reads(0), writes(1), arguments])
    counts = run(library_source("compact") + LOCATE, [probe], [positions, found])
    wanted = direction * np.array(strides) @ np.unravel_index(positions, shape)
    np.testing.assert_array_equal(found, wanted)
    assert (counts.wide_multiplications == 0) == is_narrow


@pytest.fixture(scope="module")
def far_apart():
    """Nine short rows over 4 GiB. No kernel writes that memory, so it takes only a few pages."""
    with standing_in(PlanExecutor()):
        rows = mi.where(mx.broadcast_to(mx.array(True), (9, 2**27)), 1.0, 0.0)[:, :40]
        mx.eval(rows)
    np.asarray(rows)[:] = np.random.default_rng(0).integers(0, 99, rows.shape)
    assert np.asarray(rows).strides[0] * (len(rows) - 1) >= 2**32
    yield rows
    del rows
    mx.clear_cache()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: mi.take(x, [8, 0, 5], 0),
        lambda x: mi.take(x, [39, 0], 1),
        lambda x: mi.where(x, x, -1),
        lambda x: mi.cumsum(x, 0),
        lambda x: mi.cumsum(x, 1),
        lambda x: mi.argsort(x, 0),
        lambda x: mi.top_k(x, 3)[0],
        lambda x: mi.segment_reduce(x, [0, 2, 9]),
        lambda x: mi.masked_select(x, mx.ones(x.shape, mx.bool_), size=360),
        lambda x: mamba(x[None])[0],
    ],
)
def test_rows_more_than_2_to_the_31_bytes_apart(far_apart, call):
    with standing_in(Emulated()):
        near, far = (np.array(call(x)) for x in (mx.array(np.array(far_apart)), far_apart))
    np.testing.assert_array_equal(far, near)
