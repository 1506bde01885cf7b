"""Awkward cases for each path and guard of the Metal kernels, which must agree with the CPU's.

The tests run them on the shipped kernels, and mutate_kernels.py on kernels that lack one barrier or
bounds check. A case has "fault" in its name if it may raise.
"""

import functools

import mlx.core as mx
import numpy as np

import mlx_indexing as mi
from tools.stand_ins import standing_in


def lazy(indices):
    """Indices that the op cannot check during the call, so that they reach the kernel."""
    return mx.contiguous(mx.array(indices, mx.int64))


def ints(limit, *shape, low=0, dtype=mx.int32):
    rng = np.random.default_rng([limit, *shape])
    return mx.array(rng.integers(low, limit, shape)).astype(dtype)


def floats(*shape, dtype=mx.float32):
    """Small whole numbers: they tie often, and their sums are exact in any order."""
    return ints(9, *shape, low=-8, dtype=dtype)


def flags(*shape):
    return ints(3, *shape) == 0


def logits(*shape):
    return ints(2000, *shape).astype(mx.float32) / 128


def ids(size, *shape):
    """Some are out of bounds."""
    return ints(size + 2, *shape, low=-size - 2)


def draw(x, **options):
    keys = ints(2**31, len(x), 2, dtype=mx.uint32)
    return mi.sample(x, key=keys, return_logprobs=True, **options)


def verify(vocabulary, draft_vocabulary, tokens, **options):
    draft = logits(len(tokens), 1, draft_vocabulary)[::-1] if draft_vocabulary else None
    drafted, keys = mx.array(tokens)[:, None], ints(2**31, len(tokens), 2, dtype=mx.uint32)
    return mi.verify_draft(logits(len(tokens), 2, vocabulary), drafted, draft, key=keys, **options)


def best_logprobs(x, n, tokens):
    return mi.top_logprobs(x, n, tokens=mx.contiguous(mx.array(tokens)))


def partition_sides(a, kth):
    """The positions before, at and after `kth`. The order on each side is left open."""
    return tuple(map(np.sort, np.split(np.array(mi.argpartition(a, kth)), [kth, kth + 1], -1)))


def best_last(length):
    return mx.arange(2 * length, dtype=mx.float32).reshape(2, length) / 4


def one_hot_slot(count, size):
    return mx.where(ints(20, count) == 0, ids(size, count), 1)


def into(op, slots, count, width, **options):
    """A scatter of `count` rows, some of which are out of bounds."""
    return op(floats(slots, width), ids(slots, count), floats(count, width), mode="drop", **options)


def winners(op, *args, reduce="max", **options):
    return op(*args, reduce=reduce, return_indices=True, **options)


def pulled_back(function, x):
    return mx.vjp(function, [x], [floats(*function(x).shape)])[1][0]


def selective(batch, time, channels, state, groups=1):
    """The results and all gradients. The values are small, so that rounding errors are too."""
    signal, projection = (batch, time, channels), (batch, time, groups, state)
    x, B, initial = (
        floats(*signal) / 8,
        floats(*projection) / 16,
        floats(batch, channels, state) / 8,
    )
    primals = [x, ints(5, *signal) / 16, ints(0, channels, state, low=-9) / 4, B, B[..., ::-1] / 2]

    def scan(*arrays):
        resets = ints(50, batch, time) == 0
        return mi.selective_scan(*arrays[:-1], initial=arrays[-1], resets=resets)

    results, gradients = mx.vjp(
        scan, [*primals, floats(channels), initial], [x[::-1] / 8, initial / 8]
    )
    return (*results, *gradients)


LOWEST = -(2**31)
ROW_SETTINGS = {"top_k": mx.array([3, 0, 256, 300]), "top_p": mx.array([0.9, 0.5, 1.0, 0.7])}

CASES = {
    "take": lambda: mi.take(floats(7, 3), ids(7, 41), 0, mode="fill", fill_value=5),
    "take, fault": lambda: mi.take(floats(7), lazy([1, 7])),
    "take, wrap": lambda: mi.take(floats(7), ids(70, 41), mode="wrap"),
    "gather_nd": lambda: mi.gather_nd(floats(7, 7), ids(7, 41, 2), mode="fill"),
    "index_put, one": lambda: mi.index_put(floats(7, 3), lazy([9]), floats(1, 3), mode="drop"),
    "index_put, few": lambda: mi.index_put(
        floats(9, 3), lazy([8, 9, 8]), floats(3, 3), mode="drop"
    ),
    "index_put, many": lambda: mi.index_put(floats(30, 3), ids(30, 41), floats(41, 3), mode="drop"),
    "index_put, tallies": lambda: into(mi.index_put, 30, 301, 3),
    "index_put, hashed": lambda: into(mi.index_put, 2000, 301, 4),
    "put_along_axis, lines": lambda: mi.put_along_axis(
        floats(53, 6), ids(6, 53, 5), floats(53, 5), 1, mode="drop"
    ),
    "index_add": lambda: into(mi.index_add, 30, 43, 3),
    "index_add, last axis": lambda: mi.index_add(
        floats(3, 9), ids(9, 43), floats(3, 43), 1, mode="drop"
    ),
    "index_add, quads": lambda: mi.index_add(
        floats(5, 8), one_hot_slot(603, 5), floats(603, 8), mode="drop"
    ),
    "index_add, sorted": lambda: into(mi.index_add, 300, 1101, 5),
    "index_add, slot 0": lambda: mi.index_add(floats(3, 5), lazy([0] * 259), floats(259, 5)),
    "index_add, whole runs": lambda: mi.index_add(floats(3, 5), ints(3, 264), floats(264, 5)),
    "index_add, hot": lambda: mi.index_add(
        floats(300, 5), one_hot_slot(4501, 300), floats(4501, 5), mode="drop"
    ),
    "index_add, sorted batches": lambda: mi.index_add(
        floats(2, 30, 5), ids(30, 259), floats(2, 259, 5), 1, mode="drop"
    ),
    "index_reduce, product": lambda: mi.index_reduce(
        mx.ones(99), ints(99, 259), ints(3, 259, low=1), reduce="prod"
    ),
    "index_add, 64 bits": lambda: mi.index_add(
        floats(9, dtype=mx.int64), ints(9, 259), floats(259, dtype=mx.int64)
    ),
    "index_add, tallies": lambda: into(mi.index_add, 700, 2501, 1),
    "index_add, hashed": lambda: into(mi.index_add, 2000, 301, 2),
    "index_add, fault": lambda: mi.index_add(floats(3), lazy([0] * 300 + [3]), floats(301)),
    "bincount": lambda: mi.bincount(ints(1500, 2501), length=1400),
    "index_reduce": lambda: mi.index_reduce(
        floats(5), lazy([2, 0, 2]), floats(3) - 9, reduce="max", include_self=False
    ),
    "index_reduce, tallies": lambda: into(mi.index_reduce, 1500, 2501, 1, reduce="min"),
    "where": lambda: mi.where(flags(3, 7), floats(3, 7), floats(7)),
    "where, transposed": lambda: mi.where(floats(5, 19), floats(19, 5, dtype=mx.int8).T, 3),
    "where, unaligned": lambda: mi.where(flags(43), floats(44)[1:], 3),
    "arange": lambda: mi.arange(3, 300),
    "cumsum, long": lambda: mi.cumsum(floats(2, 9001), 1, initial=2.0),
    "cumsum, many spans": lambda: mi.cumsum(ints(9, 600_001, dtype=mx.uint8), dtype=mx.uint8),
    "cumsum, joined lines": lambda: mi.cumsum(floats(700, 7), 1, inclusive=False),
    "cumsum, long joined lines": lambda: mi.cumsum(floats(3, 4099), 1, resets=flags(3, 4099)),
    "cumsum, whole lines": lambda: mi.cumsum(floats(3, 4104), 1, reverse=True),
    "cumsum, columns": lambda: mi.cumsum(floats(75, 9), 0),
    "cumprod, gradient": lambda: pulled_back(mi.cumprod, ints(3, 11, low=1) / 2),
    "cumprod, tangent": lambda: mx.jvp(mi.cumprod, [ints(3, 11, low=1) / 2], [floats(11)])[1][0],
    "logcumsumexp, gradient": lambda: pulled_back(
        lambda x: mi.logcumsumexp(x, 1), floats(3, 50)[:, :43]
    ),
    "selective_scan, one token": lambda: selective(2, 1, 3, 19),
    "selective_scan, spans": lambda: selective(2, 67, 6, 11, groups=2),
    "selective_scan, infinite": lambda: mi.selective_scan(
        mx.full((1, 2, 3), mx.inf), 1.0, -1.0, *mx.ones((2, 1, 2, 3))
    ),
    "selective_scan, parts": lambda: selective(1, 5, 83, 35),
    "masked_select": lambda: mi.masked_select(floats(9001), flags(9001), size=3500),
    "masked_select, cut short": lambda: mi.masked_select(floats(9001), flags(9001), size=50),
    "masked_select, transposed": lambda: mi.masked_select(floats(7, 9).T, flags(9, 7), size=30),
    "nonzero": lambda: mi.nonzero(floats(7, 9).T, size=70, fill_value=-1),
    "masked_scatter": lambda: mi.masked_scatter(floats(99), flags(99), floats(9), mode="drop"),
    "masked_scatter, fault": lambda: mi.masked_scatter(floats(99), flags(99), floats(9)),
    "segments": lambda: mi.segment_reduce(floats(2503, 3), lazy([1, 5, 5, 70, 2503])),
    "segments, contiguous": lambda: mi.segment_reduce(floats(203), lazy([1, 5, 70, 203]), "max"),
    "segments, masked": lambda: mi.segment_reduce(
        floats(203), lazy([1, 5, 70, 203]), mask=flags(203)
    ),
    "segments, quads": lambda: mi.segment_reduce(
        floats(2, 203, 8, dtype=mx.float16), lazy([1, 5, 5, 203]), "mean", axis=1, initial=3
    ),
    "segments, unaligned quads": lambda: mi.segment_reduce(floats(9, 12)[:, 1:9], lazy([0, 9])),
    "segments, fault below": lambda: mi.segment_reduce(floats(9, 4), lazy([-9, 5])),
    "segments, fault above": lambda: mi.segment_reduce(floats(9), lazy([0, 19])),
    "embedding_bag": lambda: mi.embedding_bag(
        floats(7, 3), ids(7, 99), lazy([0, 3, 99]), weights=floats(99), mode="drop"
    ),
    "embedding_bag, quads": lambda: mi.embedding_bag(
        floats(7, 8), ids(7, 99), lazy([0, 3, 99]), weights=floats(99), mode="drop"
    ),
    "segment_softmax": lambda: mi.segment_softmax(floats(43, 3), lazy([2, 5, *[9] * 12, 11, 40])),
    "segment_softmax, fault": lambda: mi.segment_softmax(floats(9), lazy([-9, 5, 19])),
    "segment_softmax, few offsets": lambda: mi.segment_softmax(floats(43), lazy([2, 5, 40])),
    "segments, winners": lambda: winners(
        mi.segment_reduce, floats(43, 3), lazy([2, 5, 5, 40]), mask=flags(43), initial=7
    ),
    "segments, winners, fault below": lambda: winners(mi.segment_reduce, floats(9), lazy([-9, 5])),
    "segments, winners, fault above": lambda: winners(mi.segment_reduce, floats(9), lazy([0, 19])),
    "put_along_axis, gradient": lambda: pulled_back(
        lambda v: mi.put_along_axis(floats(3, 7), ids(7, 3, 9), v, 1, mode="drop"), floats(3, 9)
    ),
    "embedding_bag, weights' gradient": lambda: pulled_back(
        lambda w: mi.embedding_bag(
            floats(7, 3, 11), ids(7, 99), lazy([2, 5, 90]), weights=w, mode="drop"
        ),
        floats(99, 3),
    ),
    "group_reduce, 64 bits": lambda: winners(
        mi.group_reduce,
        ints(3, 43, 3, dtype=mx.int64) * 2**32 + ints(4, 43, 3),
        ids(9, 43),
        9,
        reduce="min",
        mode="drop",
    ),
    "group_reduce, copies of sums": lambda: mi.group_reduce(
        floats(601, 3), ids(3, 601), 3, "logsumexp", initial=2, mode="drop"
    ),
    "group_softmax": lambda: mi.group_softmax(floats(601, 3), ids(3, 601), 3, mode="drop"),
    "group_softmax, fault": lambda: mi.group_softmax(floats(3), lazy([0, 2, 1]), 2),
    "group logsumexp, gradient": lambda: pulled_back(
        lambda x: mi.group_reduce(x, ids(5, 43), 5, "logsumexp", mode="drop"), floats(43, 3)
    ),
    "group_softmax, gradient": lambda: pulled_back(
        lambda x: mi.group_softmax(x, ids(5, 43), 5, mode="drop"), floats(43, 3)
    ),
    "repeat": lambda: mi.repeat(floats(30), ints(2, 30), size=301),
    "repeat, mostly empty": lambda: mi.repeat(floats(90), ints(9, 90) // 8, size=13),
    "repeat, vmapped": lambda: mx.vmap(lambda n: mi.repeat(floats(5), n, size=9))(ints(3, 2, 5)),
    "repeat, fault": lambda: mi.repeat(floats(3), lazy([2, -1, 2]), size=9),
    "group_by": lambda: mi.group_by(ids(300, 4501), 300, mode="drop"),
    "group_by, many spans": lambda: mi.group_by(ints(5, 270_001), 5),
    "group_by, fault": lambda: mi.group_by(lazy([0, 3]), 3),
    "unique": lambda: mi.unique(floats(43), size=20, return_counts=True),
    "unique_consecutive": lambda: mx.vmap(lambda x: mi.unique_consecutive(x, size=40))(
        ints(2, 3, 43)
    ),
    "sort, short": lambda: mi.sort(floats(90, 43)),
    "sort, long": lambda: mi.sort(floats(2, 2101), descending=True),
    "argsort, one run": lambda: mi.argsort(floats(300, 5)),
    "argsort, tile": lambda: mi.argsort(floats(2, 2041), descending=True),
    "argsort, reversed": lambda: mi.argsort(mx.arange(2048.0), descending=True),
    "argsort, highest": lambda: mi.argsort(mx.full((3, 43), LOWEST), descending=True),
    "isin": lambda: mi.isin(floats(43), floats(9) - 4),
    "searchsorted": lambda: mi.searchsorted(mx.sort(floats(2, 9)), floats(2, 5)),
    "top_k, short": lambda: mi.top_k(floats(3, 43), 5),
    "top_k, short, many": lambda: mi.top_k(floats(3, 43), 40),
    "top_k, many short rows": lambda: mi.top_k(floats(201, 43), 40),
    "top_k, one threadgroup": lambda: mi.top_k(floats(2, 601), 50, largest=False),
    "top_k, shortlist": lambda: mi.top_k(logits(2, 9001), 70),
    "top_k, shortlist, last": lambda: mi.top_k(best_last(9001), 256),
    "top_k, shortlist, ties": lambda: mi.top_k(mx.full((2, 9001), LOWEST), 70),
    "top_k, shortlist, 64 bits": lambda: mi.top_k(ints(2**40, 2, 9001, dtype=mx.int64), 9),
    "top_k, search": lambda: mi.top_k(floats(2, 9001), 300),
    "top_k, search, last": lambda: mi.top_k(-best_last(4101), 4101),
    "top_k, search, ties": lambda: mi.top_k(mx.full((2, 4101), LOWEST), 4100),
    "top_k, search, many winners": lambda: mi.top_k(ints(2**40, 2, 4101, dtype=mx.int64), 2050),
    "top_k, search, one digit": lambda: mi.top_k(ints(99, 2, 9001, dtype=mx.int8), 300),
    "argpartition, short": lambda: partition_sides(floats(9, 601), 7),
    "argpartition": lambda: partition_sides(floats(2, 4101), 1000),
    "sample": lambda: draw(logits(2, 9001)),
    "sample, last": lambda: draw(best_last(4101), top_p=0.9),
    "sample, shortlist": lambda: draw(logits(2, 9001), top_k=40, top_p=0.01, min_tokens_to_keep=2),
    "sample, tiny": lambda: draw(logits(2, 5), top_k=3, min_p=0.9, min_tokens_to_keep=4),
    "filter_logits, tiny": lambda: mi.filter_logits(
        logits(2, 9), top_k=3, min_p=1.0, min_tokens_to_keep=7
    ),
    "sample, keeps all": lambda: draw(logits(2, 5), min_p=0.9, min_tokens_to_keep=300),
    "sample, per row": lambda: draw(logits(4, 4101), order="transformers", **ROW_SETTINGS),
    "sample, greedy": lambda: draw(floats(2, 4101), temperature=mx.array([0.0, 1.0])),
    "sample, fault": lambda: draw(mx.full((2, 9), mx.nan), top_k=3, top_p=0.5),
    "sample, short words": lambda: draw(logits(2, 4101), allowed=ints(2**31, 2, 70), top_p=0.9),
    "sample, short flags": lambda: draw(logits(2, 4101), allowed=flags(2, 2203), top_k=9),
    "top_logprobs": lambda: best_logprobs(logits(2, 9001), 5, [0, 9000]),
    "top_logprobs, search": lambda: best_logprobs(logits(2, 4101), 300, [0, 4100]),
    "top_logprobs, fault": lambda: best_logprobs(logits(2, 9), 0, [0, 9]),
    "verify_draft": lambda: verify(4101, 4101, [5, -1, 4100]),
    "verify_draft, shorter": lambda: verify(4101, 2000, [5, 4100]),
    "verify_draft, longer": lambda: verify(9, 40, [39, 39], top_k=30),
    "verify_draft, no logits": lambda: verify(9, 0, list(range(9)), top_p=0.99),
    "verify_draft, fault": lambda: verify(9, 9, [0, 9]),
    "filter_logits": lambda: mi.filter_logits(logits(4, 4101), min_p=0.01, **ROW_SETTINGS),
}


def outcome(case):
    """The results, or the error that they raise."""
    try:
        result = CASES[case]()
        mi.eval(result)
    except (IndexError, ValueError) as error:
        assert "fault" in case, error
        return str(error)
    return [np.array(array) for array in (result if isinstance(result, tuple) else [result])]


@functools.cache
def on_cpu(case):
    with mx.stream(mx.cpu):
        return outcome(case)


def check(case, executor):
    expected = on_cpu(case)
    with standing_in(executor):
        actual = outcome(case)
    assert executor.plans, "the case ran no Metal kernel"
    assert_agrees(actual, expected)


def assert_agrees(actual, expected):
    if isinstance(expected, str):
        assert actual == expected
        return
    for got, wanted in zip(actual, expected, strict=True):
        if got.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)
        else:
            np.testing.assert_array_equal(got, wanted)
