"""One call of a public op for each kind of work that the GPU kernels do, at any size.

tools.cuda checks and times them, and tools.emulator.counts counts their memory traffic. Each is
checked by the plainest NumPy for that one call, which stays quick at 2^26 elements.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import mlx.core as mx
import numpy as np

import mlx_indexing as mi

VOCABULARY, BATCH = 151_936, 64
SEGMENT_LENGTH = 20  # on average
HOT_SHARE = 0.9  # of the ids, where one slot or segment gets most
# Errors relative to the largest result. A scan's build up along its line.
SUM_TOLERANCE, SCAN_TOLERANCE = 1e-5, 1e-4


class Workload(NamedTuple):
    name: str
    operands: list  # NumPy arrays
    op: Callable  # takes the operands as MLX arrays
    verify: Callable  # raises unless it is given the right outputs
    peer: Callable | None = None  # the same work in PyTorch: peer(torch, *operands)
    peer_operands: list | None = None  # where PyTorch cannot take ours
    faults: bool = False

    def run(self):
        """The outputs, in NumPy."""
        # Held to the end, so that none is donated to an output.
        arrays = [mx.array(x, getattr(mx, x.dtype.name, mx.bool_)) for x in self.operands]
        result = self.op(*arrays)
        outputs = result if isinstance(result, tuple) else (result,)
        try:
            mi.eval(outputs)
        except IndexError as error:
            assert self.faults, error
        else:
            assert not self.faults, "no fault was raised"
        return [np.array(output) for output in outputs]


def equals(reference, tolerance=0.0):
    """A `verify` for outputs that `reference()` gives, as an array or a tuple."""

    def verify(*outputs):
        expected = reference()
        expected = expected if isinstance(expected, tuple) else (expected,)
        for output, wanted in zip(outputs, expected, strict=True):
            assert output.shape == wanted.shape, f"shape {output.shape}, not {wanted.shape}"
            if tolerance:
                error = np.abs(output - wanted).max() / np.abs(wanted).max()
                assert error <= tolerance, f"a relative error of {error:.1e}"
            else:
                assert np.array_equal(output, wanted), "the values differ"

    return verify


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def random_ids(rng, count, size, skew=False):
    ids = rng.integers(0, size, count, np.int32)
    return np.where(rng.random(count) < HOT_SHARE, size // 3, ids) if skew else ids


def segmented(rng, n, width, skew=False):
    """Rows of data, the segment of each, and the segments' offsets."""
    data = normal(rng, n // width + 1, width)
    count = len(data) // SEGMENT_LENGTH + 1
    ids = np.sort(random_ids(rng, len(data), count, skew))
    return data, ids, np.searchsorted(ids, np.arange(count + 1))


def sums_by(ids, values, size):
    return np.stack([np.bincount(ids, column, size) for column in values.T], 1)


def gather(rng, n, width, bad=False, rows=None):
    table = normal(rng, rows or n // width + 1, width)
    ids = rng.integers(-len(table), len(table), n // width + 1, np.int32)
    expected = table[ids]
    if bad:
        ids[::5], expected[::5] = 2**31 - 1, 0
    return Workload(
        f"gather, rows of {width}" + ", bad indices" * bad + f", table of {rows}" * bool(rows),
        [table, ids],
        # Lazy indices are checked by the kernel, and not during the call.
        lambda table, ids: mi.take(table, mx.contiguous(ids), 0),
        equals(lambda: expected),
        None if bad else lambda torch, table, ids: torch.index_select(table, 0, ids),
        peer_operands=[table, ids % len(table)],
        faults=bad,
    )


def scatter(rng, n, width, fold, skew=False, spread=0.25):
    """The array has `spread` rows for each row of updates."""
    updates = normal(rng, n // width + 1, width)
    base = normal(rng, int(len(updates) * spread) + 1, width)
    ids = random_ids(rng, len(updates), len(base), skew)

    def reference():
        if fold == "sum":
            return base + sums_by(ids, updates, len(base))
        result = base.copy()
        if fold == "max":
            np.maximum.at(result, ids, updates)
        else:
            result[ids] = updates
        return result

    def peer(torch, base, ids, updates):
        if fold == "max":
            return torch.index_reduce(base, 0, ids, updates, "amax")
        return (torch.index_add if fold == "sum" else torch.index_copy)(base, 0, ids, updates)

    op = mi.index_put if fold == "assign" else partial(mi.index_reduce, reduce=fold)
    return Workload(
        f"scatter {fold}, rows of {width}"
        + f", {HOT_SHARE:.0%} in one slot" * skew
        + ", sparse" * (spread > 1),
        [base, ids, updates],
        partial(op, mode="drop", wrap_negative=False),
        equals(reference, SUM_TOLERANCE if fold == "sum" else 0),
        peer,
        peer_operands=[base, ids.astype(np.int64), updates],
    )


def bincount(rng, n, bins):
    values = random_ids(rng, n, bins)
    return Workload(
        f"bincount, {bins} bins",
        [values],
        partial(mi.bincount, length=bins, mode="drop"),
        equals(lambda: np.bincount(values, minlength=bins)),
        # torch.bincount would wait for the host.
        lambda torch, values, ones: ones.new_zeros(bins).index_add_(0, values, ones),
        peer_operands=[values, np.ones(n, np.int32)],
    )


def picks_gradient(rng, n, length, picks):
    """The gradient of `take_along_axis`."""
    x = np.zeros((n // length + 1, length), np.float32)
    ids = rng.integers(0, length, (len(x), picks), np.int32)
    cotangent = normal(rng, *ids.shape)

    def op(ids, cotangent):
        take = partial(mi.take_along_axis, indices=ids, axis=1, mode="fill")
        return mx.vjp(take, [mx.broadcast_to(mx.array(0.0), x.shape)], [cotangent])[1][0]

    def reference():
        np.add.at(x, (np.arange(len(x))[:, None], ids), cotangent)
        return x

    return Workload(
        f"gradient of {picks} of {length} a row",
        [ids, cotangent],
        op,
        equals(reference, SUM_TOLERANCE),
        lambda torch, ids, cotangent: cotangent.new_zeros(x.shape).scatter_add_(1, ids, cotangent),
        peer_operands=[ids.astype(np.int64), cotangent],
    )


def select(rng, n, dtype, scalar=False):
    mask, x = rng.random(n) < 0.5, normal(rng, n).astype(dtype)
    y = normal(rng, 1 if scalar else n).astype(dtype)
    return Workload(
        f"select, {dtype}" + ", scalar" * scalar,
        [mask, x, y],
        mi.where,
        equals(lambda: np.where(mask, x, y)),
        lambda torch, *operands: torch.where(*operands),
    )


def arange(_, n):
    return Workload(
        "arange",
        [],
        lambda: mi.arange(3, n + 3),
        equals(lambda: np.arange(3, n + 3)),
        lambda torch: torch.arange(3, n + 3, dtype=torch.int32, device="cuda"),
    )


def scan(rng, n, name, length=None, axis=1):
    ufunc = {
        "cumsum": np.add,
        "cumprod": np.multiply,
        "cummax": np.maximum,
        "logcumsumexp": np.logaddexp,
    }[name]
    lines, length = (n // length + 1, length) if length else (1, n)
    x = normal(rng, lines, length) if axis else normal(rng, length, lines)
    x = np.exp(x / 100) if name == "cumprod" else x
    return Workload(
        f"{name}, {x.shape} along axis {axis}",
        [x],
        partial(getattr(mi, name), axis=axis),
        equals(lambda: ufunc.accumulate(x, axis, np.float64), SCAN_TOLERANCE),
        lambda torch, x: getattr(torch, name)(x, axis),
    )


def linear_scan(rng, n, length):
    b = normal(rng, n // length + 1, length)
    a, resets = rng.random(b.shape, np.float32), rng.random(length) < 0.01

    def reference():
        h, steps = 0.0, []
        for t in reversed(range(length)):
            h = b[:, t] + (0 if resets[t] else a[:, t] * h)
            steps.append(h)
        return np.stack(steps[::-1], 1)

    return Workload(
        "linear_scan, reversed, with resets",
        [a, b, resets],
        lambda a, b, resets: mi.linear_scan(a, b, reverse=True, resets=resets),
        equals(reference, SUM_TOLERANCE),
    )


def selective_scan(rng, n, channels, state=16):
    x = normal(rng, 1, n // channels + 1, channels)
    delta, A = rng.random(x.shape, np.float32) / 5, -np.exp(normal(rng, channels, state))
    B, C = normal(rng, 2, *x.shape[:2], state)

    def reference():
        h, y = 0.0, np.empty_like(x)
        for t, step in enumerate(delta[0, :, :, None]):
            h = np.exp(step * A) * h + step * x[0, t, :, None] * B[0, t]
            y[0, t] = h @ C[0, t]
        return y, h[None]

    return Workload(
        f"selective_scan, {x.shape}, state of {state}",
        [x, delta, A, B, C],
        mi.selective_scan,
        equals(reference, SUM_TOLERANCE),
    )


def segment_sum(rng, n, width, skew=False):
    data, ids, offsets = segmented(rng, n, width, skew)
    return Workload(
        f"segment sum, rows of {width}" + f", {HOT_SHARE:.0%} in one segment" * skew,
        [data, offsets],
        mi.segment_reduce,
        equals(lambda: sums_by(ids, data, len(offsets) - 1), SUM_TOLERANCE),
        lambda torch, x, offsets: torch.segment_reduce(x, "sum", offsets=offsets, unsafe=True),
    )


def embedding_bag(rng, n, width):
    table = normal(rng, n // width // 4, width)
    ids = random_ids(rng, n // width, len(table))
    offsets = np.array([*range(0, len(ids), SEGMENT_LENGTH), len(ids)], np.int32)

    def peer(torch, table, ids, offsets):
        return torch.nn.functional.embedding_bag(ids, table, offsets[:-1], mode="sum")

    return Workload(
        f"embedding_bag, rows of {width}",
        [table, ids, offsets],
        mi.embedding_bag,
        equals(lambda: np.add.reduceat(table[ids], offsets[:-1]), SUM_TOLERANCE),
        peer,
    )


def segment_softmax(rng, n, width):
    data, ids, offsets = segmented(rng, n, width)

    def reference():
        return np.exp(data) / sums_by(ids, np.exp(data), len(offsets) - 1)[ids]

    return Workload(
        f"segment softmax, rows of {width}",
        [data, offsets],
        mi.segment_softmax,
        equals(reference, SUM_TOLERANCE),
    )


def group_softmax(rng, n, width):
    data = normal(rng, n // width, width)
    groups = len(data) // SEGMENT_LENGTH
    ids = random_ids(rng, len(data), groups)
    return Workload(
        f"group softmax, rows of {width}",
        [data, ids],
        partial(mi.group_softmax, num_groups=groups),
        equals(lambda: np.exp(data) / sums_by(ids, np.exp(data), groups)[ids], SUM_TOLERANCE),
    )


def segment_ids(rng, n):
    """`repeat` sums its counts, finds the segment of each output, and gathers."""
    counts = rng.integers(0, 20, n // 10 + 1)
    ids, size = np.arange(len(counts), dtype=np.int32), int(counts.sum())
    return Workload(
        "segment ids",
        [ids, counts],
        partial(mi.repeat, size=size),
        equals(lambda: np.repeat(ids, counts)),
        lambda torch, *operands: torch.repeat_interleave(*operands, output_size=size),
    )


def masked_select(rng, n):
    x, mask = normal(rng, n), rng.random(n) < 1 / 3
    return Workload(
        "masked_select",
        [x, mask],
        partial(mi.masked_select, size=int(mask.sum())),
        equals(lambda: x[mask]),
        lambda _, x, mask: x[mask],
    )


def top_k(rng, rows, length, k):
    x = normal(rng, rows, length).round(3)  # so that there are ties

    def reference():
        indices = np.argsort(-x, kind="stable")[:, :k]
        return np.take_along_axis(x, indices, 1), indices

    return Workload(
        f"top_k, {k} of {x.shape}",
        [x],
        partial(mi.top_k, k=k),
        equals(reference),
        lambda torch, x: torch.topk(x, k),
    )


def group_by(rng, n, groups):
    ids = random_ids(rng, n, groups)

    def reference():
        return np.argsort(ids, kind="stable"), np.searchsorted(np.sort(ids), range(groups + 1))

    return Workload(
        f"group_by, {groups} groups",
        [ids],
        partial(mi.group_by, num_groups=groups),
        equals(reference),
        lambda torch, ids: torch.argsort(ids, stable=True),
    )


def search(rng, n):
    sequence, values = np.sort(normal(rng, n // 16 + 1)), normal(rng, n)
    return Workload(
        "searchsorted",
        [sequence, values],
        mi.searchsorted,
        equals(lambda: np.searchsorted(sequence, values)),
        lambda torch, *operands: torch.searchsorted(*operands),
    )


def sample(rng, rows, vocabulary, k, order="transformers", per_row=True, p=0.9):
    logits, keys = 3 * normal(rng, rows, vocabulary), rng.integers(0, 2**32, (rows, 2), np.uint32)
    top_k_first = order == "transformers"

    def op(logits, keys):
        # A plain int lets the plan leave out the threshold search.
        top_k = [k] * rows if k and per_row else k
        return mi.sample(logits, top_k=top_k, top_p=p, order=order, key=keys, return_logprobs=True)

    def verify(tokens, logprobs):
        weights = np.exp(-np.sort(-logits)[:, : k or None].astype(np.float64))
        total = (weights if top_k_first else np.exp(logits.astype(np.float64))).sum(1)
        kept = weights * (weights.cumsum(1) - weights < p * total[:, None])
        drawn = np.exp(logits[range(rows), tokens].astype(np.float64))
        least = np.where(kept, kept, np.inf).min(1)
        assert (drawn >= 0.9999 * least).all(), "a token outside the filters was drawn"
        assert np.allclose(logprobs, np.log(drawn / kept.sum(1)), atol=1e-3), "logprobs differ"

    def peer(torch, logits):
        values, places = torch.topk(logits, k) if k else torch.sort(logits, descending=True)
        probabilities = values.softmax(1) if top_k_first else logits.softmax(1).gather(1, places)
        kept = probabilities * (probabilities.cumsum(1) - probabilities < p)
        # Unlike torch.multinomial, this does not wait for the GPU.
        return places.gather(1, (kept / torch.empty_like(kept).exponential_()).argmax(1, True))

    name = f"sample, {logits.shape}, top_p"
    if k:
        name += f" {'after' if top_k_first else 'before'} top_k={k}" + " as an int" * (not per_row)
    return Workload(name, [logits, keys], op, verify, peer, peer_operands=[logits])


def recipes(n):
    """Functions from a random generator to a workload of about `n` elements."""
    vocabulary = min(n // 2, VOCABULARY)
    batches = (1, min(n // vocabulary, BATCH))
    folds = ("assign", "sum")
    return [
        *(partial(gather, n=n, width=width) for width in (1, 3, 64, 1000)),
        partial(gather, n=n, width=1, rows=4096),
        partial(gather, n=n // 8, width=5, bad=True),
        *(partial(scatter, n=n // 4, width=w, fold=fold) for w in (1, 64) for fold in folds),
        *(partial(scatter, n=n // 4, width=1, fold=fold, skew=True) for fold in folds),
        *(partial(scatter, n=n // 4, width=width, fold="sum") for width in (4, 8, 16, 1024)),
        partial(scatter, n=n // 32, width=1, fold="sum", spread=16),
        *(partial(scatter, n=n // 4, width=width, fold="max") for width in (1, 64)),
        *(partial(bincount, n=n // 4, bins=bins) for bins in (256, 32_000)),
        partial(picks_gradient, n=n, length=vocabulary, picks=1),
        partial(picks_gradient, n=n // 16, length=256, picks=8),
        partial(select, n=n, dtype="float32"),
        partial(select, n=n, dtype="float32", scalar=True),
        partial(select, n=n, dtype="float16"),
        partial(arange, n=n),
        *(partial(scan, n=n, name="cumsum", length=length) for length in (None, 4096, 37)),
        partial(scan, n=n, name="cumsum", length=n // 1000, axis=0),
        partial(scan, n=n, name="cummax", length=n // 8),
        partial(scan, n=n, name="cumprod", length=1000),
        partial(scan, n=n // 4, name="logcumsumexp", length=1000),
        partial(linear_scan, n=n, length=1001),
        partial(selective_scan, n=n // 4, channels=512),
        *(partial(segment_sum, n=n, width=width) for width in (1, 64)),
        partial(segment_sum, n=n, width=64, skew=True),
        partial(embedding_bag, n=n, width=64),
        partial(segment_softmax, n=n // 4, width=4),
        partial(group_softmax, n=n // 4, width=4),
        partial(segment_ids, n=n // 4),
        partial(masked_select, n=n),
        *(partial(top_k, rows=rows, length=vocabulary, k=50) for rows in batches),
        partial(top_k, rows=2, length=vocabulary, k=1000),
        partial(top_k, rows=n // 512, length=128, k=8),
        partial(group_by, n=n // 8, groups=1000),
        partial(search, n=n // 16),
        *(partial(sample, rows=r, vocabulary=vocabulary, k=k) for r in batches for k in (0, 50)),
        *(partial(sample, rows=r, vocabulary=vocabulary, k=50, order="mlx_lm") for r in batches),
        partial(sample, rows=1, vocabulary=vocabulary, k=50, order="mlx_lm", per_row=False),
    ]


def workloads(n, families=()):
    """Yields each in turn, so that only one is in memory. A family is a function of this file."""
    for recipe in recipes(n):
        if recipe.func.__name__ in families or not families:
            yield recipe(np.random.default_rng(0))
