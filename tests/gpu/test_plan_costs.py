"""What the launch plans cost."""

import math

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support.marks import METAL_TOOLING
from tools.emulator import counts
from tools.stand_ins import Emulated, PlanExecutor, standing_in
from tools.workloads import recipes

pytestmark = METAL_TOOLING


def most_scratch(executor):
    return max(sum(plan["scratch"]) for plan in executor.plans)


def run_counted(op, *arrays, **options):
    """Returns the result, the sum of the counts, and the most scratch bytes that one plan takes."""
    mx.eval(arrays)
    with standing_in(Emulated()) as emulated:
        result = op(*arrays, **options)
        mi.eval(result)
    return result, emulated.total_counts(), most_scratch(emulated)


@pytest.mark.parametrize("op", [mi.sort, mi.argsort])
def test_rows_that_fit_a_threadgroup_are_sorted_in_one_dispatch(op):
    _, total, scratch = run_counted(op, logits(2, 2048, mx.float32))
    assert (total.dispatches, scratch) == (1, 0)
    assert run_counted(op, logits(2, 2049, mx.float32))[1].dispatches > 1


def logits(rows, vocabulary, dtype):
    values = np.random.default_rng(0).standard_normal((rows, vocabulary), np.float32)
    return mx.array(3 * values).astype(dtype)


@pytest.mark.parametrize(
    ("options", "for_bfloat16", "for_float32"),
    [
        ({}, 4, 4),
        ({"min_p": 0.1}, 4, 4),
        ({"top_k": 50}, 4, 4),
        ({"top_k": 300}, 7, 9),
        ({"top_k": [50, 50]}, 7, 9),
        ({"top_k": 50, "temperature": [1, 0]}, 7, 9),
        ({"top_p": 0.9}, 7, 9),
        ({"top_k": 50, "top_p": 0.9, "min_p": 0.1}, 6, 6),
        ({"top_k": 50, "top_p": 0.9, "order": "transformers"}, 5, 5),
        ({"top_k": 50, "top_p": 0.9, "min_tokens_to_keep": 3}, 7, 7),
        ({"top_k": 300, "top_p": 0.9}, 10, 14),
        ({"top_k": 300, "top_p": 0.9, "min_tokens_to_keep": 3}, 13, 19),
    ],
    ids=str,
)
def test_dispatches_of_a_sampling_step(options, for_bfloat16, for_float32):
    for dtype, expected in ((mx.bfloat16, for_bfloat16), (mx.float32, for_float32)):
        _, cost, _ = run_counted(mi.sample, logits(2, 20_000, dtype), **options)
        assert cost.dispatches == expected


@pytest.mark.parametrize("order", ["mlx_lm", "transformers"])
@pytest.mark.parametrize("least", [1, 7, 300])
@pytest.mark.parametrize("temperature", [0.7, 0, 1e-60])
def test_a_known_top_k_draws_as_one_per_row_does(order, least, temperature):
    x, keys = logits(4, 9000, mx.float32), mx.random.split(mx.random.key(1), 4)
    mx.eval(x, keys)
    options = {
        "top_p": 0.8,
        "order": order,
        "min_tokens_to_keep": least,
        "temperature": temperature,
    }
    known, per_row = (
        run_counted(mi.sample, x, top_k=k, key=keys, return_logprobs=True, **options)[0]
        for k in (5, [5] * 4)
    )
    for ours, expected in zip(known, per_row, strict=True):
        np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize(("rows", "vocabulary"), [(1, 151_936), (3, 32_000), (1, 300_000)])
def test_sampler_scratch_is_below_one_copy_of_the_logits(rows, vocabulary):
    x = logits(rows, vocabulary, mx.bfloat16)
    _, cost, scratch = run_counted(mi.sample, x, top_k=50, top_p=0.9, min_tokens_to_keep=3)
    assert scratch < x.nbytes
    assert cost.threadgroups > 8 * cost.dispatches, "a row must spread over many threadgroups"


@pytest.mark.parametrize(("order", "reads"), [("transformers", 1), ("mlx_lm", 2)])
def test_a_small_top_k_spares_the_later_reads(order, reads):
    x = logits(1, 151_936, mx.float32)
    _, cost, _ = run_counted(mi.sample, x, top_k=50, top_p=0.9, order=order)
    assert cost.bytes_read < (reads + 0.1) * x.nbytes


def test_a_mask_adds_no_dispatch_or_scratch():
    x, words = logits(2, 20_000, mx.bfloat16), mx.full((2, 625), 0x1234567)
    (_, plain, scratch), (_, masked, masked_scratch) = (
        run_counted(mi.sample, x, top_p=0.9, allowed=allowed) for allowed in (None, words)
    )
    assert (masked.dispatches, masked_scratch) == (plain.dispatches, scratch)


@pytest.mark.parametrize(("n", "dispatches"), [(0, 2), (20, 3)])
def test_top_logprobs_reads_its_rows_once(n, dispatches):
    x = logits(1, 151_936, mx.float32)
    _, cost, scratch = run_counted(mi.top_logprobs, x, n, tokens=[7])
    assert cost.dispatches == dispatches
    assert cost.bytes_read < 1.1 * x.nbytes
    assert scratch < x.nbytes / 10


def test_verifying_a_draft_needs_no_copy_of_the_logits():
    x = logits(2, 151_936, mx.bfloat16)
    assert run_counted(mi.verify_draft, x, [7], x[1:], top_p=0.9)[2] < x.nbytes


def test_segment_scratch_stops_growing():
    def scratch(rows):
        with standing_in(PlanExecutor()) as gpu:
            mx.eval(mi.segment_reduce(mx.broadcast_to(mx.array(0.0), (rows, 64)), [0, rows]))
        return most_scratch(gpu)

    assert 0 < scratch(2**30) <= scratch(2**20) < 16 * 2**20


@pytest.mark.parametrize(("length", "most_reads"), [(20, 4), (1000, 3.6)])
def test_a_segment_softmax_reads_its_data_twice_and_keeps_no_copy(length, most_reads):
    x = logits(20_000, 4, mx.float32)
    _, cost, scratch = run_counted(mi.segment_softmax, x, mx.arange(0, len(x) + 1, length))
    # The rest is searches of the offsets, which a cache serves.
    assert 2 * x.nbytes < cost.bytes_read < most_reads * x.nbytes
    assert scratch < x.nbytes / 4


@pytest.mark.parametrize("shape", [(2**22,), (2**19, 8)], ids=str)
@pytest.mark.parametrize("groups", [1, 1000, 2**15])
def test_groups_are_not_sorted_and_need_no_scratch_for_each_entry(shape, groups):
    x, ids = mx.zeros(shape, mx.bfloat16), mx.zeros(shape[0], mx.int32)
    calls = (
        (4, lambda: mi.group_reduce(x, ids, groups, "max", return_indices=True)),
        (4, lambda: mi.group_reduce(x, ids, groups, "logsumexp")),
        (5, lambda: mi.group_softmax(x, ids, groups)),
        (5, lambda: mx.vjp(lambda x: mi.group_softmax(x, ids, groups), [x], [x])),
    )
    for most_dispatches, call in calls:
        with standing_in(PlanExecutor()) as gpu:
            mx.eval(call())
        assert max(len(plan["dispatches"]) for plan in gpu.plans) <= most_dispatches
        assert most_scratch(gpu) < x.nbytes / 2


def selective_scan_plans(batch, time, channels, state):
    """The forward and the backward plan, and the bytes of the forward pass's inputs and outputs."""
    signal, projection = (batch, time, channels), (batch, time, state)
    shapes = signal, signal, (channels, state), projection, projection, (channels,)
    arrays = [mx.broadcast_to(mx.array(0, mx.bfloat16), shape) for shape in shapes]
    with standing_in(PlanExecutor()) as gpu:
        outputs = mi.selective_scan(*arrays)
        mx.eval(outputs)
        mx.eval(mx.vjp(mi.selective_scan, arrays, outputs)[1])
    return *gpu.plans, sum(array.nbytes for array in (*arrays, *outputs))


@pytest.mark.parametrize("batch", [1, 64])
def test_one_token_of_a_selective_scan_is_one_dispatch(batch):
    forward, _, _ = selective_scan_plans(batch, 1, 1536, 16)
    assert (len(forward["dispatches"]), forward["scratch"]) == (1, [])


def test_one_sequence_of_a_selective_scan_fills_the_gpu():
    *plans, _ = selective_scan_plans(1, 1024, 1536, 16)
    assert [len(plan["dispatches"]) for plan in plans] == [3, 9]
    for plan in plans:
        for dispatch in plan["dispatches"]:
            if dispatch["kernel"] in ("fold_spans", "scan_spans", "unwind_spans"):
                assert math.prod(dispatch["groups"]) >= 372


@pytest.mark.parametrize("state", [4, 16, 128, 256])
@pytest.mark.parametrize(
    ("batch", "time", "channels"), [(1, 1024, 1536), (32, 300, 512), (1, 50_000, 8)]
)
def test_the_scratch_of_a_selective_scan_stays_near_its_operands(batch, time, channels, state):
    forward, backward, size = selective_scan_plans(batch, time, channels, state)
    assert sum(forward["scratch"]) < size
    # The backward pass has the gradients besides, which makes twice the operands.
    assert sum(backward["scratch"]) < 2 * (2 * size)


def test_the_counts_command_has_a_row_for_each_workload(capsys):
    size = 2**12
    counts.main(size)
    rows = capsys.readouterr().out.splitlines()[2:]
    assert len(rows) == len(recipes(size))
    assert "| select, float32 | 1 | 4 | 36 | 36 | 16 | 16 | 0 | 0 | 5 |" in rows
