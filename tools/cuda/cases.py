"""Every kernel family on awkward inputs of about `n` elements, each with a NumPy reference."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tools.cuda.jobs import AFFINE, ASSIGN, DROP, LOGADDEXP, MAX, PROD, RAISE, SUM, Job, rows_at

MLX_LM, TRANSFORMERS = range(2)


class Case(NamedTuple):
    name: str
    job: Job
    outputs: list  # the arrays that the job writes
    verify: Callable  # raises unless it is given the right outputs
    operands: list  # what the job must read
    peer: Callable | None = None  # the same work in PyTorch: peer(torch, *operands)
    faults: bool = False


def equals(*expected, tolerance=0.0):
    def verify(*outputs):
        for output, reference in zip(outputs, expected, strict=True):
            wanted = reference()
            if tolerance:
                assert np.abs(output - wanted).max() <= tolerance * np.abs(wanted).max()
            else:
                assert np.array_equal(output, wanted, equal_nan=output.dtype.kind == "f")

    return verify


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def skewed(rng, count, size):
    return np.where(rng.random(count) < 0.9, size // 3, rng.integers(0, size, count)).astype("i4")


def sums_by(ids, values, size):
    return np.stack([np.bincount(ids, column, size) for column in values.T], 1)


def gather(rng, n, width, bad=False, rows=None):
    table = normal(rng, rows or n // width + 1, width)
    ids = rng.integers(-len(table), len(table), n // width + 1, "i4")
    expected = table[ids]
    if bad:
        ids[::5], expected[::5] = 2**31 - 1, 0
    out = np.empty_like(expected)
    job = Job("Gather", rows_at(out, table, ids, RAISE), 0)
    peer = None if bad else lambda torch, table, ids: torch.index_select(table, 0, ids)
    name = f"gather, rows of {width}" + ", bad indices" * bad + f", table of {rows}" * bool(rows)
    operands = [table, ids % len(table)]
    return Case(name, job, [out], equals(lambda: expected), operands, peer, faults=bad)


def scatter(rng, n, width, fold, skew=False):
    updates = normal(rng, n // width + 1, width)
    base = normal(rng, len(updates) // 4 + 1, width)
    ids = (
        skewed(rng, len(updates), len(base))
        if skew
        else rng.integers(0, len(base), len(updates), "i4")
    )
    out = np.empty_like(base)
    job = Job("Scatter", rows_at(updates, out, ids, DROP), base, out, fold, True, False)

    def reference():
        if fold == SUM:
            return base + sums_by(ids, updates, len(base))
        assigned = base.copy()
        assigned[ids] = updates
        return assigned

    def peer(torch, base, ids, updates):
        return (torch.index_add if fold == SUM else torch.index_copy)(base, 0, ids, updates)

    name = (
        f"scatter {'sum' if fold == SUM else 'assign'}, rows of {width}"
        + ", 90% in one slot" * skew
    )
    verify = equals(reference, tolerance=1e-5 * (fold == SUM))
    return Case(name, job, [out], verify, [base, ids.astype("i8"), updates], peer)


def select(rng, n, dtype, scalar=False):
    mask, x = rng.random(n) < 0.5, normal(rng, n).astype(dtype)
    y, out = normal(rng, 1 if scalar else n).astype(dtype), np.empty_like(x)
    job = Job("Select", mask, x, np.broadcast_to(y, n), out)
    name = f"select, {np.dtype(dtype)}" + ", scalar" * scalar
    verify = equals(lambda: np.where(mask, x, y))
    return Case(name, job, [out], verify, [mask, x, y], lambda torch, *all: torch.where(*all))


def arange(_, n):
    out = np.empty(n, "i4")
    verify = equals(lambda: np.arange(3, n + 3))

    def peer(torch):
        return torch.arange(3, n + 3, dtype=torch.int32, device="cuda")

    return Case("arange", Job("Arange", out, 3, 1), [out], verify, [], peer)


def scan(rng, n, fold, length=None, axis=1):
    name, ufunc = {
        SUM: ("cumsum", np.add),
        PROD: ("cumprod", np.multiply),
        MAX: ("cummax", np.maximum),
        LOGADDEXP: ("logcumsumexp", np.logaddexp),
    }[fold]
    length = length or n
    x = normal(rng, *(n // length + (length < n), length)[:: 1 if axis else -1])
    x = np.exp(x / 100) if fold == PROD else x
    out = np.empty_like(x)
    job = Job(
        "Scan",
        np.moveaxis(x, axis, 1),
        None,
        None,
        None,
        np.moveaxis(out, axis, 1),
        fold,
        False,
        True,
    )
    verify = equals(lambda: ufunc.accumulate(x, axis, np.float64), tolerance=1e-4)

    def peer(torch, x):
        return getattr(torch, name)(x, axis)

    return Case(f"{name}, {x.shape} along axis {axis}", job, [out], verify, [x], peer)


def linear_scan(rng, n):
    b = normal(rng, n // 1001 + 1, 1001)
    a, resets, out = rng.random(b.shape, np.float32), rng.random(1001) < 0.01, np.empty_like(b)

    def reference():
        h, steps = 0.0, []
        for t in reversed(range(1001)):
            h = b[:, t] + (0 if resets[t] else a[:, t] * h)
            steps.append(h)
        return np.stack(steps[::-1], 1)

    job = Job("Scan", b, a, None, np.broadcast_to(resets, b.shape), out, AFFINE, True, True)
    return Case(
        "linear_scan, reversed, with resets", job, [out], equals(reference, tolerance=1e-5), [a, b]
    )


def segment_sum(rng, n, width, skew=False):
    data = normal(rng, n // width + 1, width)
    count = len(data) // 20 + 1
    ids = np.sort(skewed(rng, len(data), count) if skew else rng.integers(0, count, len(data)))
    offsets, out = np.searchsorted(ids, np.arange(count + 1)), np.empty((count, width), "f4")
    bounds = np.broadcast_to(offsets, (width, count + 1))
    job = Job("Segment", data.T, bounds, None, None, None, None, out.T, SUM, False, DROP)

    def peer(torch, data, offsets):
        return torch.segment_reduce(data, "sum", offsets=offsets, unsafe=True)

    name = f"segment sum, rows of {width}" + ", 90% in one segment" * skew
    verify = equals(lambda: sums_by(ids, data, count), tolerance=1e-5)
    return Case(name, job, [out], verify, [data, offsets], peer)


def embedding_bag(rng, n, width):
    ids = rng.integers(0, n // width // 4, n // width, "i4")
    table, offsets = (
        normal(rng, len(ids) // 4, width),
        np.r_[0 : len(ids) : 20, len(ids)].astype("i4"),
    )
    out = np.empty((len(offsets) - 1, width), "f4")
    bounds, rows = (np.broadcast_to(line, (width, len(line))) for line in (offsets, ids))
    job = Job("Segment", table.T, bounds, rows, None, None, None, out.T, SUM, False, RAISE)
    verify = equals(lambda: np.add.reduceat(table[ids], offsets[:-1]), tolerance=1e-5)

    def peer(torch, table, ids, offsets):
        return torch.nn.functional.embedding_bag(ids, table, offsets[:-1], mode="sum")

    return Case(f"embedding_bag, rows of {width}", job, [out], verify, [table, ids, offsets], peer)


def segment_softmax(rng, n, width):
    data = normal(rng, n // width + 1, width)
    count = len(data) // 20 + 1
    ids, out = np.sort(rng.integers(0, count, len(data))), np.empty_like(data)
    offsets = np.searchsorted(ids, np.arange(count + 1))
    job = Job("SegmentSoftmax", data.T, np.broadcast_to(offsets, (width, count + 1)), out.T)
    verify = equals(lambda: np.exp(data) / sums_by(ids, np.exp(data), count)[ids], tolerance=1e-5)
    return Case(f"segment softmax, rows of {width}", job, [out], verify, [data, offsets])


def segment_ids(rng, n):
    counts = rng.integers(0, 20, n // 10 + 1)
    offsets, out = np.concatenate([[0], counts.cumsum()]), np.empty(counts.sum(), "i4")
    verify = equals(lambda: np.repeat(np.arange(len(counts)), counts))

    def peer(torch, counts):
        return torch.repeat_interleave(counts, output_size=len(out))

    return Case(
        "segment ids", Job("SegmentIds", offsets, out, len(out)), [out], verify, [counts], peer
    )


def masked_select(rng, n):
    x, mask = normal(rng, n), rng.random(n) < 1 / 3
    out = np.empty(mask.sum(), "f4")
    job = Job("Compact", mask, x, None, out, 2, 0, 0, False)
    return Case(
        "masked_select", job, [out], equals(lambda: x[mask]), [x, mask], lambda _, x, mask: x[mask]
    )


def top_k(rng, rows, length, k):
    x, out = normal(rng, rows, length).round(3), np.empty((rows, k), "i4")
    verify = equals(lambda: np.argsort(-x, kind="stable")[:, :k])
    job = Job("TopK", x, out, k, True, False)
    return Case(
        f"top_k, {k} of {x.shape}", job, [out], verify, [x], lambda torch, x: torch.topk(x, k)
    )


def group_by(rng, n):
    ids, order, offsets = rng.integers(0, 1000, n, "i4"), np.empty(n, "i4"), np.empty(1001, "i4")
    verify = equals(
        lambda: np.argsort(ids, kind="stable"), lambda: np.searchsorted(np.sort(ids), range(1001))
    )
    job = Job("Sort", ids, order, None, offsets, RAISE)
    return Case(
        "group_by, 1000 groups",
        job,
        [order, offsets],
        verify,
        [ids],
        lambda torch, ids: torch.argsort(ids, stable=True),
    )


def search(rng, n):
    sequence, values, out = np.sort(normal(rng, n // 16 + 1)), normal(rng, n), np.empty(n, "u4")
    job, verify = (
        Job("Search", sequence, values, out, False),
        equals(lambda: np.searchsorted(sequence, values)),
    )
    return Case(
        "searchsorted",
        job,
        [out],
        verify,
        [sequence, values],
        lambda torch, *all: torch.searchsorted(*all),
    )


def sample(rng, rows, vocabulary, k, p, order=TRANSFORMERS):
    logits, keys = 3 * normal(rng, rows, vocabulary), rng.integers(0, 2**32, (rows, 2), "u4")
    tokens, logprobs = np.empty(rows, "u4"), np.empty(rows, "f4")
    top_k, top_p = np.full(rows, k, "i4") if k else None, np.full(rows, p, "f4")
    job = Job("Sample", logits, None, top_k, top_p, None, keys, tokens, logprobs, None, 1, order, 0)

    def verify(tokens, logprobs):
        weights = np.exp(-np.sort(-logits)[:, : k or None].astype("f8"))
        total = (weights if order == TRANSFORMERS else np.exp(logits.astype("f8"))).sum(1)
        kept = weights * (weights.cumsum(1) - weights < p * total[:, None])
        drawn = np.exp(logits[range(rows), tokens].astype("f8"))
        assert (drawn >= 0.9999 * np.where(kept, kept, np.inf).min(1)).all()
        assert np.allclose(logprobs, np.log(drawn / kept.sum(1)), atol=1e-3)

    def peer(torch, logits):
        values, places = torch.topk(logits, k) if k else torch.sort(logits, descending=True)
        probabilities = (
            values.softmax(1) if order == TRANSFORMERS else logits.softmax(1).gather(1, places)
        )
        kept = probabilities * (probabilities.cumsum(1) - probabilities < p)
        # Unlike torch.multinomial, this does not wait for the GPU.
        return places.gather(1, (kept / torch.empty_like(kept).exponential_()).argmax(1, True))

    name = (
        f"sample, {logits.shape}, top_p"
        + f" {'after' if order == TRANSFORMERS else 'before'} top_k={k}" * bool(k)
    )
    return Case(name, job, [tokens, logprobs], verify, [logits], peer)


def cases(n, families=()):
    """Yields each case in turn, so that only one is in memory."""
    vocabulary = min(n // 2, 151_936)
    batch = min(n // vocabulary, 64)
    for make, *arguments in [
        *((gather, n, width) for width in (1, 3, 64, 1000)),
        (gather, n, 1, False, 4096),
        (gather, n // 8, 5, True),
        *((scatter, n // 4, width, fold) for width in (1, 64) for fold in (ASSIGN, SUM)),
        *((scatter, n // 4, 1, fold, True) for fold in (ASSIGN, SUM)),
        (select, n, "f4"),
        (select, n, "f4", True),
        (select, n, "f2"),
        (arange, n),
        (scan, n, SUM),
        (scan, n, SUM, 4096),
        (scan, n, SUM, 37),
        (scan, n, SUM, n // 1000, 0),
        (scan, n, MAX, n // 8),
        (scan, n, PROD, 1000),
        (scan, n // 4, LOGADDEXP, 1000),
        (linear_scan, n),
        (segment_sum, n, 1),
        (segment_sum, n, 64),
        (segment_sum, n, 64, True),
        (embedding_bag, n, 64),
        (segment_softmax, n // 4, 4),
        (segment_ids, n // 4),
        (masked_select, n),
        (top_k, 1, vocabulary, 50),
        (top_k, batch, vocabulary, 50),
        (top_k, 2, vocabulary, 1000),
        (top_k, n // 512, 128, 8),
        (group_by, n // 8),
        (search, n // 16),
        *((sample, rows, vocabulary, k, 0.9) for rows in (1, batch) for k in (0, 50)),
        *((sample, rows, vocabulary, 50, 0.9, MLX_LM) for rows in (1, batch)),
    ]:
        if make.__name__ in families or not families:
            yield make(np.random.default_rng(0), *arguments)
