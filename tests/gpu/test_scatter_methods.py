"""The ways in which a GPU scatters: which one a job gets, what it costs, and what it gives."""

import math

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support.backends import BACKENDS, use
from tools.stand_ins import PlanExecutor, standing_in

TOKENS, VOCABULARY, HIDDEN, EXPERTS = 4096, 151_936, 4096, 256
NODES, EDGES = 2_449_029, 61_859_140  # ogbn-products


@pytest.fixture(params=[each for each in BACKENDS if each.values[0] in ("emulator", "gpu", "cuda")])
def gpu(request):
    return request.param


def plans_of(call):
    with standing_in(PlanExecutor()) as executor:
        mx.eval(call())
    return executor.plans


def kernels_of(call):
    return [dispatch["kernel"] for plan in plans_of(call) for dispatch in plan["dispatches"]]


def untouched(*shape, dtype=mx.bfloat16):
    """A row-major array whose memory nothing has written, so that it costs none."""
    one = mx.array(0, mx.int32)
    with standing_in(PlanExecutor()):
        array = mi.where(mx.broadcast_to(one, shape), one.astype(dtype), one.astype(dtype))
        mx.eval(array)
    return array


def ids(*shape):
    return mx.contiguous(untouched(*shape, dtype=mx.int32))


def gradient_of(op, shape, indices, *args):
    x, indices = untouched(*shape), ids(*indices)
    cotangent = untouched(*op(x, indices, *args).shape)
    return lambda: mx.vjp(lambda x: op(x, indices, *args), [x], [cotangent])[1]


def scatter_of(op, shape, indices, updates, dtype=mx.bfloat16, **options):
    arrays = untouched(*shape, dtype=dtype), ids(*indices), untouched(*updates, dtype=dtype)
    return lambda: op(*arrays, **options)


def put(shape, picks):
    return scatter_of(mi.put_along_axis, shape, (shape[0], picks), (shape[0], picks), axis=1)


def fold(slots, count, *row, reduce="sum", dtype=mx.float32, **options):
    shapes = (slots, *row), (count,), (count, *row)
    return scatter_of(mi.index_reduce, *shapes, dtype, reduce=reduce, **options)


def picks_gradient(shape, picks):
    return gradient_of(mi.take_along_axis, shape, (shape[0], picks), 1)


def bincount(count, length):
    values = ids(count)
    return lambda: mi.bincount(values, length=length)


# The most dispatches, with the copy of the array that the updates go into.
TARGETS = {
    "cross-entropy's gradient": (2, lambda: picks_gradient((TOKENS, VOCABULARY), 1)),
    "a router's gradient": (2, lambda: picks_gradient((TOKENS, EXPERTS), 8)),
    "a router's gradient, 22 picks": (2, lambda: picks_gradient((TOKENS, 512), 22)),
    "the gradient of 64 logits a row": (2, lambda: picks_gradient((TOKENS, VOCABULARY), 64)),
    "a few entries a row": (2, lambda: put((TOKENS, EXPERTS), 8)),
    "a few entries of a vocabulary": (2, lambda: put((32, VOCABULARY), 20)),
    "a whole vocabulary": (3, lambda: put((1, VOCABULARY), VOCABULARY)),
    "a batch of vocabularies": (3, lambda: put((32, VOCABULARY), VOCABULARY)),
    "bincount of experts": (2, lambda: bincount(8 * TOKENS, EXPERTS)),
    "bincount of nodes": (2, lambda: bincount(EDGES, NODES)),
    "int32 sum": (2, lambda: fold(NODES, EDGES, dtype=mx.int32)),
    "int64 sum": (2, lambda: fold(NODES, EDGES, dtype=mx.int64)),
    "uint8 sum": (3, lambda: fold(NODES, EDGES, dtype=mx.uint8)),
    "int32 sum, without the array": (
        3,
        lambda: fold(NODES, EDGES, dtype=mx.int32, include_self=False),
    ),
    "int32 maximum": (3, lambda: fold(NODES, EDGES, reduce="max", dtype=mx.int32)),
    "int64 maximum": (4, lambda: fold(NODES, EDGES, reduce="max", dtype=mx.int64)),
    "float minimum": (3, lambda: fold(NODES, EDGES, reduce="min")),
    "maximum of rows": (3, lambda: fold(169_343, 1_166_243, 128, reduce="max", dtype=mx.bfloat16)),
    "float sum of elements": (4, lambda: fold(NODES, EDGES)),
    "float sum into a huge array": (4, lambda: picks_gradient((TOKENS, VOCABULARY), 1000)),
    **{
        f"embedding gradient, {tokens} tokens": (
            most,
            lambda tokens=tokens: gradient_of(mi.embedding, (VOCABULARY, HIDDEN), (4, tokens // 4)),
        )
        for tokens, most in ((256, 2), (1024, 5), (TOKENS, 8), (32 * TOKENS, 8))
    },
    "graph layer": (8, lambda: fold(169_343, 1_166_243, 128)),
    "graph layer, narrow": (8, lambda: fold(NODES, EDGES, 8, dtype=mx.float16)),
    "product": (8, lambda: fold(NODES, EDGES, reduce="prod")),
}


@pytest.mark.parametrize("job", TARGETS)
def test_dispatches_at_the_sizes_of_real_models(job):
    most, make_call = TARGETS[job]
    kernels = kernels_of(make_call())
    assert 2 <= len(kernels) <= most, kernels


def test_both_gradients_of_a_few_assignments_share_their_dispatches():
    x, indices, values = untouched(TOKENS, EXPERTS), ids(TOKENS, 8), untouched(TOKENS, 8)
    kernels = kernels_of(
        lambda: mx.vjp(lambda x, v: mi.put_along_axis(x, indices, v, 1), [x, values], [x])[1]
    )
    assert len(kernels) == 5


def test_scratch_follows_the_updates_and_not_the_array():
    [plan] = plans_of(picks_gradient((TOKENS, VOCABULARY), 1000))
    assert 0 < sum(plan["scratch"]) <= 41 * TOKENS * 1000


def test_a_zero_gradient_is_written_as_vectors():
    [plan] = plans_of(picks_gradient((TOKENS, VOCABULARY), 1))
    threads = math.prod(plan["dispatches"][0]["groups"]) * 256
    assert threads == TOKENS * VOCABULARY * 2 // (4 * 16)


# The slots, updates and row of a job that gets each method, and a kernel that shows it.
SHORT_LINES = (40, 200, 3), "_short_lines"
TALLIES = (700, 1500, 1), "_tallies"
HASHED_TALLIES = (3000, 400, 2), "_tallies"
TALLIED_ROWS = (50, 300, 8), "_tallies"
SORTED = (300, 1100, 8), "fold_updates"
METHODS = {"short lines": SHORT_LINES, "tallies": TALLIES, "hashed": HASHED_TALLIES}

INTEGERS = [mx.bool_, mx.uint8, mx.int8, mx.int16, mx.int32, mx.uint32, mx.int64, mx.uint64]
FLOATS = [mx.float16, mx.bfloat16, mx.float32]
FLOAT_EDGES = [0.0, 0.0, 1e-4, -1e-4, 6e4, -6e4, np.inf, -np.inf, np.nan]


def operands(slots, count, width, dtype):
    """Integers cover their whole range, and floats are exact in any order. Both have edges."""
    rng = np.random.default_rng([slots, count])

    def values(*shape):
        if dtype in FLOATS:
            return mx.array(rng.integers(-8, 9, shape) / 4).astype(dtype)
        if dtype == mx.bool_:
            return mx.array(rng.random(shape) < 0.3)
        bits = rng.integers(0, 2**64, shape, np.uint64) >> np.uint64(64 - 8 * dtype.size)
        top = 2 ** (8 * dtype.size - 1)
        # The last two differ only in their low word.
        edges = np.array([0, top - 1, top, 2 * top - 1, 5, 6], np.uint64)
        return mx.array(np.where(rng.random(shape) < 0.4, rng.choice(edges, shape), bits)).astype(
            dtype
        )

    # A tenth of the updates meet in one slot, and a few are out of bounds.
    indices = np.where(rng.random(count) < 0.1, 3, rng.integers(-slots, slots + 5, count))
    return values(slots, width), mx.array(indices), values(count, width)


def as_numpy(array):
    return np.array(array.astype(mx.float32) if array.dtype == mx.bfloat16 else array)


def assert_like_the_cpu(gpu, kernel, call):
    assert kernel in " ".join(kernels_of(call))
    with mx.stream(mx.cpu):
        expected = as_numpy(call())
    with use(gpu):
        np.testing.assert_array_equal(as_numpy(call()), expected, strict=True)


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS, ids=str)
@pytest.mark.parametrize("method", METHODS)
def test_folds_agree_with_the_cpu(gpu, method, dtype):
    sizes, kernel = METHODS[method]
    arrays = operands(*sizes, dtype)
    mx.eval(arrays)
    for reduce in ("sum", "min", "max"):
        for include_self in (True, False):
            options = {"reduce": reduce, "include_self": include_self, "mode": "drop"}
            assert_like_the_cpu(gpu, kernel, lambda o=options: mi.index_reduce(*arrays, **o))
    assert_like_the_cpu(gpu, kernel, lambda: mi.index_put(*arrays, mode="drop"))


@pytest.mark.parametrize(
    ("method", "reduce", "dtype"),
    [
        (TALLIED_ROWS, "max", mx.bfloat16),
        (TALLIED_ROWS, "sum", mx.int32),
        *((SORTED, "sum", dtype) for dtype in FLOATS),
        (SORTED, "prod", mx.int64),
        (((70_000, 2100, 5), "sort_by_digit " * 3), "sum", mx.float32),
    ],
    ids=str,
)
def test_wide_rows_agree_with_the_cpu(gpu, method, reduce, dtype):
    sizes, kernel = method
    arrays = operands(*sizes, dtype)
    mx.eval(arrays)
    assert_like_the_cpu(gpu, kernel, lambda: mi.index_reduce(*arrays, reduce=reduce, mode="drop"))


@pytest.mark.parametrize("reduce", ["sum", "min", "max"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("method", METHODS)
def test_every_pair_of_edges_agrees_with_the_cpu(gpu, method, dtype, reduce):
    (slots, count, _), kernel = METHODS[method]
    edges = len(FLOAT_EDGES)
    first, second = (grid.ravel() for grid in np.meshgrid(FLOAT_EDGES, FLOAT_EDGES))
    indices = np.full(count, -(2**20))
    indices[: 2 * edges**2] = np.tile(np.arange(edges**2), 2)
    updates = mx.array(np.resize([*first, *second], count)).astype(dtype)
    base = mx.zeros(max(slots, edges**2), dtype)
    mx.eval(base, updates)
    options = {"reduce": reduce, "include_self": False, "mode": "drop"}
    assert_like_the_cpu(gpu, kernel, lambda: mi.index_reduce(base, indices, updates, **options))


@pytest.mark.parametrize(
    ("shape", "picks", "axis"),
    [((37, 9), 5, 1), ((9, 37), 5, 0), ((3, 7, 5), 256, 1), ((2, 90, 3), 257, 1), ((5, 3), 1, 1)],
    ids=str,
)
@pytest.mark.parametrize("reduce", [None, "sum", "max"])
def test_lines_along_any_axis_stay_apart(gpu, shape, picks, axis, reduce):
    rng = np.random.default_rng(0)
    picked = (*shape[:axis], picks, *shape[axis + 1 :])
    base = mx.array(rng.integers(-8, 9, shape[::-1]), mx.float32).T
    indices = mx.array(rng.integers(0, shape[axis], picked))
    updates = mx.array(rng.integers(-8, 9, picked[::-1]), mx.float32).T
    mx.eval(base, updates)

    def call():
        if reduce is None:
            return mi.put_along_axis(base, indices, updates, axis)
        return mi.scatter_reduce(base, indices, updates, axis, reduce)

    kernel = "_tallies" if picks > 256 else "_short_lines"
    assert_like_the_cpu(gpu, "move_by_index" if (picks, reduce) == (1, None) else kernel, call)


@pytest.mark.parametrize("method", [SHORT_LINES, TALLIES, HASHED_TALLIES, SORTED], ids=str)
def test_half_precision_is_summed_into_float32(gpu, method):
    (slots, count, width), kernel = method
    _, indices, updates = operands(slots, count, width, mx.bfloat16)
    mx.eval(updates)
    assert_like_the_cpu(
        gpu, kernel, lambda: mi.group_reduce(updates, indices, slots, "mean", mode="drop")
    )


def summed_in_one_slot(gpu, terms, own=0.0):
    terms = np.asarray(terms, np.float32)

    def call():
        return mi.index_add(mx.array([own]), np.zeros(len(terms), np.int32), terms)

    assert "add_to_tallies" in kernels_of(call)
    with use(gpu):
        return call().item()


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
@pytest.mark.parametrize(
    "terms",
    [
        [1.0, *[1e-10] * 5000],
        [1.0, -1.0, *[2.0**-35] * 300],
        [-1.999] * 5000,
        np.random.default_rng(0).standard_normal(5000) * np.logspace(-6, 0, 5000),
    ],
    ids=["tiny terms", "cancelling", "many carries", "mixed"],
)
def test_a_tallied_sum_is_exact_until_it_is_rounded(gpu, terms, scale):
    # A power of two near the scale keeps the terms' bits.
    terms = np.float32(terms) * np.float32(2.0 ** round(math.log2(scale) * 0.8))
    assert summed_in_one_slot(gpu, terms) == np.float32(math.fsum(terms.tolist()))


def test_a_tallied_sum_stays_finite_where_the_running_sum_does(gpu):
    assert summed_in_one_slot(gpu, [2.0**127] * 2 + [0] * 300, own=-(2.0**127)) == 2.0**127
    assert summed_in_one_slot(gpu, [3e38, -3e38] * 200) == 0
    assert summed_in_one_slot(gpu, [3e38] * 300) == math.inf


def test_slots_without_updates_keep_their_bits(gpu):
    bits = mx.array([0x80000000, 0x7FC01234, 1, 0], mx.uint32)
    for reduce in ("sum", "max"):
        with use(gpu):
            result = mi.index_reduce(bits.view(mx.float32), [3] * 300, 0.0, reduce=reduce)
            assert result.view(mx.uint32).tolist() == bits.tolist()
