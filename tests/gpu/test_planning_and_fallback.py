"""Which jobs a GPU takes, what it builds for them, and what happens when it cannot."""

import json
import warnings
from contextlib import contextmanager

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from mlx_indexing import _ext
from tests.support.arrays import lazy
from tests.support.marks import METAL_TOOLING
from tools.stand_ins import Emulated, PlanExecutor, standing_in

# A 70B model, on a batch of 8,192 tokens or 64 requests. These arrays stay lazy and take no memory.
VOCABULARY, HIDDEN, TOKENS, REQUESTS, EXPERTS, KV_HEADS, HEAD = 151_936, 8192, 8192, 64, 256, 8, 128
CONTEXT = 32_768


def floats(*shape):
    return mx.zeros(shape, mx.bfloat16)


def ids(*shape):
    return mx.zeros(shape, mx.int32)


def flags(*shape):
    return mx.zeros(shape, mx.bool_)


TABLE, STATES, LOGITS = (VOCABULARY, HIDDEN), (TOKENS, HIDDEN), (TOKENS, VOCABULARY)
STEP, CACHE = (REQUESTS, VOCABULARY), (REQUESTS, KV_HEADS, CONTEXT, HEAD)

# Each is the shape of its first argument, and a function of that argument.
LARGE_CALLS = {
    "take": (TABLE, lambda x: mi.take(x, ids(TOKENS), 0)),
    "take, from a cache": (CACHE, lambda x: mi.take(x, ids(CONTEXT // 2), 2)),
    "take_along_axis": (LOGITS, lambda x: mi.take_along_axis(x, ids(TOKENS, 1))),
    "index_select": (STATES, lambda x: mi.index_select(x, ids(8 * TOKENS))),
    "embedding": (TABLE, lambda x: mi.embedding(x, ids(4, TOKENS // 4), 0)),
    "gather_nd": (CACHE, lambda x: mi.gather_nd(x, ids(TOKENS, 3))),
    "gather_2d": (LOGITS, lambda x: mi.gather_2d(x, ids(TOKENS), ids(TOKENS))),
    "gather_blocks": (STATES, lambda x: mi.gather_blocks(x, STATES, [[(1, 8000, 0)]] * 2)),
    "getitem": (LOGITS, lambda x: mi.getitem(x, (ids(TOKENS), ids(TOKENS)))),
    "setitem": (CACHE, lambda x: mi.setitem(x, np.s_[:, :, ids(7)], floats(HEAD))),
    "put_along_axis": (STEP, lambda x: mi.put_along_axis(x, ids(*STEP), x, -1)),
    "scatter_reduce": (STEP, lambda x: mi.scatter_reduce(x, ids(*STEP), x, 1, "max")),
    "index_put": (TABLE, lambda x: mi.index_put(x, ids(TOKENS), floats(*STATES))),
    "index_add": (TABLE, lambda x: mi.index_add(x, ids(7), floats(7, HIDDEN))),
    "index_add, a graph": ((100_000, 64), lambda x: mi.index_add(x[:10_000], ids(100_000), x)),
    "index_reduce": (STATES, lambda x: mi.index_reduce(x, ids(TOKENS), x, reduce="prod")),
    "index_reduce, mean": (STATES, lambda x: mi.index_reduce(x, ids(TOKENS), x, reduce="mean")),
    "scatter_nd": (LOGITS, lambda x: mi.scatter_nd(x, ids(TOKENS, 2), floats(TOKENS), "sum")),
    "slice_assign": (CACHE, lambda x: mi.slice_assign(x, x[:, :, :1], ids(REQUESTS), 2)),
    "bincount": ((2**20,), lambda x: mi.bincount(ids(2**20), x, length=5000)),
    "where": (LOGITS, lambda x: mi.where(flags(*LOGITS), x, 0)),
    "masked_fill": (LOGITS, lambda x: mi.masked_fill(x, flags(VOCABULARY), 0)),
    "masked_count": (LOGITS, lambda x: mi.masked_count(x, 0) + mi.masked_count(x)),
    "masked_select": (STATES, lambda x: mi.masked_select(x, flags(*STATES), size=2**20)),
    "masked_scatter": (STATES, lambda x: mi.masked_scatter(x, flags(TOKENS, 1), x)),
    "nonzero": (LOGITS, lambda x: mi.nonzero(x, size=2**20)),
    "argwhere": (LOGITS, lambda x: mi.argwhere(x, size=2**20)),
    "arange": ((), lambda x: mi.arange(2**30)),
    "repeat": ((1, KV_HEADS, CONTEXT, HEAD), lambda x: mi.repeat(x, 8, 1)),
    "repeat, by counts": (STATES, lambda x: mi.repeat(x, ids(TOKENS), 0, size=8 * TOKENS)),
    "top_k": (LOGITS, lambda x: mi.top_k(x, 1000)),
    "topk": (LOGITS, lambda x: mi.topk(x, 50)),
    "argpartition": (STEP, lambda x: mi.argpartition(x, -1000)),
    "argpartition, a router": ((TOKENS, EXPERTS), lambda x: mi.argpartition(x, -8)),
    "unique": (STATES, lambda x: mi.unique(x, 2**16, True, True, True)),
    "unique_consecutive": (STATES, lambda x: mi.unique_consecutive(x, size=2**16)),
    "sort": (LOGITS, mi.sort),
    "sort, a router": ((TOKENS, EXPERTS), mi.sort),
    "isin": (STEP, lambda x: mi.isin(x, x[0])),
    "searchsorted": (STEP, lambda x: mi.searchsorted(x, x)),
    "group_by": ((), lambda x: mi.group_by(ids(8 * TOKENS), VOCABULARY)),
    **{
        scan: (STATES, lambda x, scan=scan: getattr(mi, scan)(x, 0) + getattr(mi, scan)(x, 1))
        for scan in ("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp")
    },
    "linear_scan": ((*STATES, 16), lambda x: mi.linear_scan(x, x, 0)),
    "selective_scan": (
        (1, TOKENS, 2 * HIDDEN),
        lambda x: mi.selective_scan(x, x, floats(2 * HIDDEN, 16), x[..., :16], x[..., :16]),
    ),
    "segment_reduce": (STATES, lambda x: mi.segment_reduce(x, ids(EXPERTS + 1), "max")),
    "segment_softmax": (STATES, lambda x: mi.segment_softmax(x, ids(EXPERTS + 1))),
    "embedding_bag": (TABLE, lambda x: mi.embedding_bag(x, ids(TOKENS), ids(EXPERTS), "mean")),
    "embedding_bag, by head": (
        (2**20, KV_HEADS),
        lambda w: mi.embedding_bag(
            floats(2**16, KV_HEADS, HEAD), ids(2**20), ids(2**16), weights=w
        ),
    ),
    "group_reduce": (
        STATES,
        lambda x: mi.group_reduce(x, ids(TOKENS), EXPERTS, "max", return_indices=True),
    ),
    "group_softmax": ((2**27, KV_HEADS), lambda x: mi.group_softmax(x, ids(2**27), 2**22)),
    "sample": (STEP, lambda x: mi.sample(x, top_k=500, top_p=0.9, min_p=0.1)),
    "sample, masked": (STEP, lambda x: mi.sample(x, allowed=ids(REQUESTS, VOCABULARY // 32))),
    "top_logprobs": (LOGITS, lambda x: mi.top_logprobs(x, 20, tokens=ids(TOKENS))),
    "verify_draft": (
        (REQUESTS, 5, VOCABULARY),
        lambda x: mi.verify_draft(x, ids(REQUESTS, 4), x[:, 1:], top_p=0.9),
    ),
    "filter_logits": (STEP, lambda x: mi.filter_logits(x, top_p=0.9)),
    "apply_penalties": (
        STEP,
        lambda x: mi.apply_penalties(x, ids(REQUESTS, CONTEXT), repetition=2, frequency=1),
    ),
}


def libraries_planned(name):
    """Those of a large call and its derivatives. Falling back to the CPU is an error."""
    shape, call = LARGE_CALLS[name]

    def first_output(x):
        result = call(x)
        return result[0] if isinstance(result, tuple) else result

    with standing_in(PlanExecutor()) as gpu:
        x = floats(*shape)
        if mx.issubdtype((y := first_output(x)).dtype, mx.floating):
            mx.vjp(first_output, [x], [y])
            mx.jvp(first_output, [x], [x])
    return {library for library, _ in gpu.built}


@pytest.mark.parametrize("name", LARGE_CALLS)
def test_a_70b_model_stays_on_the_gpu(name):
    assert libraries_planned(name)


def test_every_metal_file_has_a_large_call():
    """The limits are the kernels', so an op that is composed of others needs no call of its own."""

    def files(libraries):
        return {library.partition(":")[0] for library in libraries}

    planned = set().union(*map(libraries_planned, LARGE_CALLS))
    assert files(planned) == files(_ext.metal_libraries())


@contextmanager
def falling_back():
    """Gives the warnings, of which there must be exactly one."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught
    assert [warning.category for warning in caught] == [RuntimeWarning]
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: mi.cumsum(floats(*[2] * 13), 3), "at most 12 dimensions"),
        (lambda: mi.index_add(flags(9), ids(2**16, 2**16), True), "fewer than 2^31 rows"),
        (lambda: mi.selective_scan(floats(1, 1, 1), 1, 1, *floats(2, 1, 1, 257)), "at most 256"),
    ],
)
def test_a_job_past_a_limit_warns_once_with_the_reason(call, reason):
    with standing_in(PlanExecutor()), falling_back() as caught:
        call(), call()
    assert reason in str(caught[0].message)


def test_a_fall_back_fails_every_test_that_meets_it():
    with standing_in(PlanExecutor()):
        for _ in range(2):
            with pytest.raises(RuntimeWarning, match=r"^\[cumsum\] falls back to the CPU"):
                mi.cumsum(floats(*[2] * 13), 3)


def test_a_build_of_mlx_without_metal_warns_once():
    with standing_in(PlanExecutor()), falling_back() as caught:
        _ext._testing.pose_as_cuda_build()
        assert mi.take(mi.cumsum([1, 2]), [1]).tolist() == [3]
    assert "no CUDA kernels" in str(caught[0].message)


class Rejecting(Emulated):
    MESSAGE = "program_source:7:3: error: no such thing"

    def __init__(self, rejected):
        super().__init__()
        self.rejected = rejected

    def build(self, library, kernel):
        return self.MESSAGE if self.rejected in library else super().build(library, kernel)


class TestInTheEmulator:
    pytestmark = METAL_TOOLING

    def test_only_the_kernels_that_run_are_built_and_each_once(self):
        with standing_in(Emulated()) as gpu:
            for _ in range(2):
                assert mi.take(mx.arange(5), [3]).tolist() == [3]
        assert gpu.built == [("gather", "move_by_index")]

    def test_a_rejected_library_falls_back_with_the_compilers_message(self):
        x = np.arange(100, dtype=np.float32)
        with standing_in(Rejecting("scan")) as gpu, falling_back() as caught:
            for _ in range(3):
                assert np.array_equal(mi.cumsum(mx.array(x)), x.cumsum())
            assert not gpu.plans
            # The other libraries stay in use, also on what the CPU kernel made.
            assert mi.take(mi.cumsum(mx.array(x)), mx.array([4])).tolist() == [10]
            assert len(gpu.plans) == 1
        assert "scan:Sum<float>" in str(caught[0].message)
        assert Rejecting.MESSAGE in str(caught[0].message)

    def test_a_rejection_that_the_layout_brings_to_light_fails_one_call(self):
        def column_sums():
            return mi.segment_reduce(mx.ones((3, 9))[:, 1:], lazy([0, 3])).tolist()

        with standing_in(Rejecting("Sum<float>")), falling_back():
            with pytest.raises(RuntimeError, match=r"(?s)^\[segment_reduce\].*no such thing"):
                column_sums()
            assert column_sums() == [[3] * 8]

    def test_independent_ops_write_to_no_common_buffer(self):
        """MLX would put a barrier between their dispatches."""
        written = []

        class Watching(Emulated):
            def run(self, plan, memory, done):
                (dispatch,) = json.loads(plan)["dispatches"]
                outputs = [binding for binding in dispatch["bindings"] if binding.get("write")]
                written.extend(memory[binding["slot"]][0] for binding in outputs)
                super().run(plan, memory, done)

            def complete(self, handler):
                # As on a GPU, both ops are in flight at once.
                handlers.append(handler)

        handlers = []
        with standing_in(Watching()):
            mx.eval([mi.take(mx.arange(5), lazy([n])) for n in (1, 2)])
        assert len(set(written)) == len(written) == 4
