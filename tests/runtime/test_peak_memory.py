"""Buffer reuse and temporaries on the CPU, as MLX's allocator counts them."""

import gc
import sys

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support.process import PRELUDE, output_of
from tests.table.checks import leaves

pytestmark = pytest.mark.resources

ROWS, WIDTH = 4096, 128
SHAPE = (ROWS, WIDTH)
# Gives a script `peak()`: the most bytes that its process has held.
WITH_PEAK = (
    PRELUDE
    + """
def peak():
    with open("/proc/self/status") as lines:
        return 1024 * next(int(line.split()[1]) for line in lines if "VmHWM" in line)
"""
)


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with mx.stream(mx.cpu):
        yield


class Inputs:
    def __init__(self, dtype=mx.float32):
        rng = np.random.default_rng(0)
        self.values = mx.array(rng.random(SHAPE, np.float32)).astype(dtype)
        self.mask = mx.array(rng.random(SHAPE) < 0.5)
        self.rows = mx.array(rng.integers(ROWS, size=ROWS, dtype=np.int32))
        self.columns = mx.array(rng.integers(WIDTH, size=SHAPE, dtype=np.int32))
        self.offsets = mx.arange(0, ROWS + 1, 64)
        self.few_rows, self.few_values = self.rows[:16], self.values[:16]
        mx.eval(vars(self))

    def fresh(self):
        x = self.values + 1
        mx.eval(x)
        return x


def peak_of(build):
    """The most bytes in use, beyond those at the start, while `build()` is made and evaluated."""
    gc.collect()
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    result = build()
    mi.eval(result)
    return max(mx.get_peak_memory() - before, 0), sum(x.nbytes for x in leaves(result))


IN_PLACE = {
    "index_put": lambda x, s: mi.index_put(x, s.few_rows, s.few_values),
    "index_add": lambda x, s: mi.index_add(x, s.few_rows, s.few_values),
    "index_reduce": lambda x, s: mi.index_reduce(x, s.few_rows, s.few_values, reduce="max"),
    "put_along_axis": lambda x, s: mi.put_along_axis(x, s.columns, s.values, axis=1),
    "scatter_reduce": lambda x, s: mi.scatter_reduce(x, s.columns[:16], s.few_values),
    "scatter_nd": lambda x, s: mi.scatter_nd(x, (s.few_rows,), s.few_values),
    "slice_assign": lambda x, s: mi.slice_assign(x, s.few_values, 5),
    "slice_assign by row": lambda x, s: mi.slice_assign(x, s.values[:, :1], s.columns[:, 0], 1),
    "where": lambda x, s: mi.where(s.mask, x, s.values),
    "where, second": lambda x, s: mi.where(s.mask, 0, x),
    "masked_fill": lambda x, s: mi.masked_fill(x, s.mask, 0),
    "cumsum": lambda x, s: mi.cumsum(x),
    "cumprod": lambda x, s: mi.cumprod(x, 0),
    "cummax": lambda x, s: mi.cummax(x, 1, reverse=True),
    "cummin": lambda x, s: mi.cummin(x, 1, inclusive=False),
    "logcumsumexp": lambda x, s: mi.logcumsumexp(x, 1, resets=s.mask),
    "linear_scan": lambda x, s: mi.linear_scan(s.values, x),
}
OTHERS = {
    "take": lambda x, s: mi.take(x, s.rows, 0),
    "take, flat": lambda x, s: mi.take(x, s.columns),
    "take, transposed": lambda x, s: mi.take(x.T, s.few_rows, 1),
    "take_along_axis": lambda x, s: mi.take_along_axis(x, s.columns),
    "take_along_axis, broadcast": lambda x, s: mi.take_along_axis(x, s.rows[:, None], 0),
    "index_select": lambda x, s: mi.index_select(x[::2], s.columns[0], 1),
    "embedding": lambda x, s: mi.embedding(x, s.rows, padding_idx=0),
    "gather_2d": lambda x, s: mi.gather_2d(x, s.rows[:, None], s.columns),
    "gather_blocks": lambda x, s: mi.gather_blocks(x, SHAPE, [[(1, ROWS - 1, 0)], [(0, WIDTH, 0)]]),
    "embedding_bag": lambda x, s: mi.embedding_bag(x, s.rows, s.offsets),
    "embedding_bag, weighted": lambda x, s: mi.embedding_bag(x, s.rows, s.offsets, "mean", x[:, 0]),
    "index_add, into few": lambda x, s: mi.index_add(x[:WIDTH], s.columns[:, 0], x),
    "index_add, a scalar": lambda x, s: mi.index_add(x[:WIDTH], s.columns[:, 0], 1),
    "where, transposed": lambda x, s: mi.where(s.mask.T, x.T, s.values.T),
    "where, broadcast": lambda x, s: mi.where(s.mask[0], x, s.values[:, :1]),
    "masked_select": lambda x, s: mi.masked_select(x, s.mask),
    "nonzero": lambda x, s: mi.nonzero(x, size=8),
    "top_k": lambda x, s: mi.top_k(x.reshape(4, -1), 8),
    "arange": lambda x, s: mi.arange(x.size, dtype=x.dtype),
    "cumsum, transposed": lambda x, s: mi.cumsum(x.T, 1),
    "segment_reduce": lambda x, s: mi.segment_reduce(x, s.offsets),
    "segment_reduce, masked": lambda x, s: mi.segment_reduce(x, s.offsets, "mean", mask=s.mask),
    "segment_reduce, winners": lambda x, s: mi.segment_reduce(
        x, s.offsets, "min", return_indices=True
    ),
    "group_reduce": lambda x, s: mi.group_reduce(x, s.columns[:, 0], WIDTH),
    "group_reduce, mean": lambda x, s: mi.group_reduce(x, s.columns[:, 0], WIDTH, "mean"),
}
both_widths = pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)


@both_widths
@pytest.mark.parametrize("name", IN_PLACE)
def test_an_input_that_nobody_holds_is_reused(name, dtype):
    inputs = Inputs(dtype)
    handed_over = [inputs.fresh()]
    peak, _ = peak_of(lambda: IN_PLACE[name](handed_over.pop(), inputs))
    assert peak < inputs.values.nbytes / 2


@both_widths
@pytest.mark.parametrize("name", IN_PLACE | OTHERS)
def test_no_temporary_is_as_large_as_the_input(name, dtype):
    inputs = Inputs(dtype)
    x = inputs.fresh()
    peak, output = peak_of(lambda: (IN_PLACE | OTHERS)[name](x, inputs))
    assert peak - output < x.nbytes / 2


def test_embedding_bag_gathers_nothing_in_its_backward_pass():
    inputs = Inputs()
    table, ids = inputs.values[:WIDTH], inputs.columns[:, 0]
    peak, _ = peak_of(
        lambda: mx.grad(lambda t: mi.embedding_bag(t, ids, inputs.offsets).sum())(table)
    )
    assert peak < inputs.values.nbytes / 2


def test_weights_by_head_gather_nothing_in_either_pass():
    inputs = Inputs()
    table, ids = inputs.values[:WIDTH].reshape(WIDTH, 4, -1), inputs.columns[:, 0]
    gradient = mx.value_and_grad(
        lambda t, w: mi.embedding_bag(t, ids, inputs.offsets, weights=w).sum(), (0, 1)
    )
    peak, _ = peak_of(lambda: gradient(table, inputs.values[:, :4])[1])
    assert peak < inputs.values.nbytes / 2


def test_the_gradient_of_a_bag_is_not_refused_for_rows_that_it_never_stores():
    table, ids = mx.zeros((4, 2, 2**15)), mx.zeros(2**27, mx.int32)
    gradient = mx.grad(lambda t, w: mi.embedding_bag(t, ids, [0, 9], weights=w).sum(), (0, 1))
    assert gradient(table, mx.zeros((len(ids), 2)))[0].shape == table.shape


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("shape", [(2**23,), (2**20, 8)], ids=str)
def test_groups_need_no_memory_for_each_entry(shape):
    """The kernels' tables are not MLX's memory, so this reads the peak of a whole process."""
    script = f"""
        mx.set_default_device(mx.cpu)
        mx.set_cache_limit(0)
        mi.set_num_threads(8)
        rng, groups = np.random.default_rng(0), {shape[0] // 32}
        held = rng.random({shape}, np.float32), rng.integers(groups, size={shape[0]}, dtype="i")
        held[0][0] = 1000
        x, ids = map(mx.array, held)
        before = peak()
        for reduce in ("sum", "mean", "max", "logsumexp"):
            mx.eval(mi.group_reduce(x, ids, groups, reduce, return_indices=reduce == "max"))
        print((peak() - before) / x.nbytes)
        mx.eval(mi.group_softmax(x, ids, groups))
        print((peak() - before) / x.nbytes)
        mx.eval(mx.vjp(lambda x: mi.group_softmax(x, ids, groups), [x], [x]))
        print((peak() - before) / x.nbytes)
    """
    # A fixed threshold makes malloc give freed tables back.
    printed = output_of(script, WITH_PEAK, MALLOC_MMAP_THRESHOLD_="65536")
    reduced, softmax, both_passes = map(float, printed.split())
    # Each figure includes the results: a little, one array like the data, and two.
    assert reduced < 0.6
    assert 0.9 < softmax < 1.6
    assert both_passes < 2.6


def test_the_backward_pass_of_linear_scan_needs_linear_memory():
    gradient = mx.grad(lambda a, b: mi.linear_scan(a, b).sum(), (0, 1))
    for length in (1 << 12, 1 << 18):
        a, b = mx.array(np.full((2, 4, length), 0.5, np.float32))
        mx.eval(a, b)
        assert peak_of(lambda: gradient(a, b))[0] < 8 * a.nbytes  # noqa: B023


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("dtype", "state"), [("float32", 16), ("bfloat16", 128)])
def test_a_selective_scan_never_holds_all_its_states(dtype, state):
    """By the process's own peak, since MLX does not count a kernel's working memory."""
    script = f"""
        signal, projection, rates = (1, 2048, 1536), (1, 2048, {state}), (1536, {state})
        start = peak()
        shapes = signal, signal, rates, projection, projection
        inputs = [mx.contiguous(mx.full(shape, -0.01, mx.{dtype})) for shape in shapes]
        held = [*inputs, *mi.selective_scan(*inputs)]
        mx.eval(held)
        print((peak() - start) / sum(a.nbytes for a in held))
        held += mx.vjp(mi.selective_scan, inputs, held[-2:])[1]
        mx.eval(held)
        print((peak() - start) / sum(a.nbytes for a in held))
    """
    forward, backward = map(float, output_of(script, WITH_PEAK).split())
    assert 0.9 < forward < 1.5
    assert 0.9 < backward < 2.5


@both_widths
@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("settings", [{}, {"top_p": 0.95}, {"top_k": 50, "min_p": 0.01}], ids=str)
def test_the_sampler_needs_less_than_a_copy_of_the_logits(dtype, batch, settings):
    logits = mx.random.normal((batch, 152_064), key=mx.random.key(0)).astype(dtype)
    mx.eval(logits)
    assert peak_of(lambda: mi.sample(logits, **settings))[0] < logits.nbytes


@both_widths
def test_the_serving_ops_need_less_than_one_row_of_logits(dtype):
    logits = mx.random.normal((2, 4, 152_064), key=mx.random.key(0)).astype(dtype)
    allowed, draft = mx.full((2, 4, 152_064 // 32), 0x1234567), mx.zeros((2, 3), mx.int32)
    mx.eval(logits, allowed, draft)
    for call in (
        lambda: mi.sample(logits, top_p=0.9, allowed=allowed),
        lambda: mi.top_logprobs(logits, 20, tokens=0),
        lambda: mi.verify_draft(logits, draft, logits[:, 1:], top_p=0.9, allowed=allowed),
    ):
        assert peak_of(call)[0] < logits[0, 0].nbytes
