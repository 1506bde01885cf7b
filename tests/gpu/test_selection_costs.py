"""What it costs the Metal kernels to pick a router's experts, or the likeliest tokens."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support.marks import METAL_TOOLING
from tools.stand_ins import Emulated, PlanExecutor, standing_in

pytestmark = METAL_TOOLING

# The experts of a layer, and how many of them take each token.
ROUTERS = {
    "Mixtral": (8, 2),
    "gpt-oss-20b": (32, 4),
    "Qwen1.5-MoE": (60, 4),
    "Qwen3-30B": (128, 8),
    "GLM-4.5": (160, 8),
    "DeepSeek-V3": (256, 8),
    "Kimi K2": (384, 8),
    "Qwen3-Next": (512, 10),
}
FLOATS = pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32], ids=str)
VOCABULARY = 151_936


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def emulated(op, x, *args, **options):
    """The result, and the sum of the counts."""
    mx.eval(x)
    with standing_in(Emulated()) as gpu:
        mi.eval(result := op(x, *args, **options))
    return result, gpu.total_counts()


def kernels_of(op, x, *args, **options):
    with standing_in(PlanExecutor()) as gpu:
        mx.eval(op(x, *args, **options))
    assert not any(plan["scratch"] for plan in gpu.plans)
    return [dispatch["kernel"] for plan in gpu.plans for dispatch in plan["dispatches"]]


@FLOATS
@pytest.mark.parametrize("router", ROUTERS)
class TestARouter:
    @pytest.mark.parametrize("tokens", [1, 16_384])
    def test_partitions_and_topk_are_one_merge_sort(self, router, dtype, tokens):
        experts, k = ROUTERS[router]
        gates = mx.broadcast_to(mx.array(0, dtype), (1, tokens, experts))
        for op in (mi.argpartition, mi.partition):
            for kth in (k - 1, -k):
                assert kernels_of(op, gates, kth) == ["sort_short_rows"]
        assert kernels_of(mi.topk, gates, k) == ["sort_short_rows"]

    def test_it_picks_as_mlx_does_in_one_read(self, router, dtype):
        experts, k = ROUTERS[router]
        gates = mx.array(normal(1, 37, experts).round(1)).astype(dtype)
        for kth, picks in ((k - 1, slice(k)), (-k, slice(-k, None))):
            order, counts = emulated(mi.argpartition, gates, kth)
            wanted = mx.argpartition(gates, kth)
            np.testing.assert_array_equal(np.sort(order[..., picks]), np.sort(wanted[..., picks]))
            assert counts.bytes_read == gates.nbytes


def test_groups_of_experts_are_picked_along_another_axis_in_one_dispatch():
    scores = mx.array(normal(1, 37, 8, 1))
    assert kernels_of(mi.argpartition, scores, 3, axis=-2) == ["sort_short_rows"]
    order, _ = emulated(mi.argpartition, scores, 3, axis=-2)
    np.testing.assert_array_equal(order, mx.argsort(scores, axis=-2))


@pytest.mark.parametrize(("length", "dispatches"), [(2048, 1), (2049, 2)])
def test_topk_sorts_only_what_one_dispatch_can(length, dispatches):
    x = mx.array(normal(length, 3).round(1))
    values, counts = emulated(mi.topk, x, 5, 0)
    assert counts.dispatches == dispatches
    np.testing.assert_array_equal(values, mi.topk(x, 5, 0))


def logits(kind):
    """Top-p of 0.9 keeps 5% of the broad ones, and a few of the peaked ones, as a model's are."""
    broad = 3 * normal(1, VOCABULARY)
    if kind == "peaked":
        broad[0, :: VOCABULARY // 30] = np.linspace(16, 23, 31)
    return broad * (kind != "equal")


@pytest.mark.parametrize(
    ("kind", "dtype", "reads"),
    [
        ("peaked", mx.bfloat16, 3),
        ("peaked", mx.float32, 3),
        ("broad", mx.bfloat16, 4.6),
        ("broad", mx.float32, 5.5),
        ("equal", mx.float32, 6.7),
    ],
    ids=str,
)
def test_top_p_reads_its_row_a_few_times(kind, dtype, reads):
    x, key = mx.array(logits(kind)).astype(dtype), mx.random.key(0)
    token, counts = emulated(mi.sample, x, top_p=0.9, key=key)
    assert counts.bytes_read < reads * x.nbytes
    weights = np.exp(np.array(x.astype(mx.float32), np.float64)[0])
    assert weights[weights > weights[token.item()]].sum() < 0.9 * weights.sum()


@FLOATS
def test_a_top_k_of_1000_reads_its_row_a_few_times(dtype):
    x = mx.array(logits("broad")).astype(dtype)
    (_, indices), counts = emulated(mi.top_k, x, 1000)
    assert counts.bytes_read < 3.5 * x.nbytes
    assert counts.dispatches <= 9
    wanted = np.argsort(-np.array(x.astype(mx.float32)), kind="stable")[:, :1000]
    np.testing.assert_array_equal(indices, wanted)
