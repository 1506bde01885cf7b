"""What each op costs in the Metal kernels, as counts: `python -m tools.emulator.counts`.

The least is one read of the inputs and one write of the outputs. A byte that two threads read
counts twice, although a cache would serve the second.
"""

import mlx.core as mx
import numpy as np

import mlx_indexing as mi
from tools.emulator.emulator import Counts
from tools.stand_ins import Emulated, standing_in

SIZE, WIDTH, VOCABULARY = 2**18, 64, 151_936


def run_counted(op, *arrays, **options):
    """Returns the result, the sum of the counts, and the most scratch bytes that one plan takes."""
    mx.eval(arrays)
    with standing_in(Emulated()) as emulated:
        result = op(*arrays, **options)
        mi.eval(result)
    counts = Counts(*map(sum, zip(*emulated.counts, strict=True)))
    return result, counts, max(sum(plan["scratch"]) for plan in emulated.plans)


def calls():
    rng = np.random.default_rng(0)

    def normal(*shape):
        return mx.array(rng.standard_normal(shape, np.float32))

    def ids(count, limit):
        return mx.array(rng.integers(0, limit, count, np.int32))

    rows = SIZE // WIDTH
    line, table, logits = normal(SIZE), normal(rows, WIDTH), 3 * normal(1, VOCABULARY)
    mask, offsets = line > 0, mx.arange(0, rows + 1, 16)
    slots, key = (normal(rows // 4, WIDTH), ids(rows, rows // 4), table), mx.random.key(0)
    return {
        "take, rows of 64": (mi.take, (table, ids(rows, rows)), {"axis": 0}),
        "take_along_axis": (mi.take_along_axis, (table, ids((rows, WIDTH), WIDTH)), {}),
        "index_put, rows of 64": (mi.index_put, slots, {}),
        "index_add, rows of 64": (mi.index_add, slots, {}),
        "index_add, rows of 1": (mi.index_add, (normal(rows), ids(SIZE, rows), line), {}),
        "where": (mi.where, (mask, line, normal(SIZE)), {}),
        "arange": (lambda: mi.arange(SIZE), (), {}),
        "cumsum, one row": (mi.cumsum, (line,), {}),
        "cumsum, rows of 64": (mi.cumsum, (table,), {"axis": 1}),
        "cumsum, columns": (mi.cumsum, (table,), {"axis": 0}),
        "linear_scan, rows of 64": (mi.linear_scan, (table / 4, table), {}),
        "segment_reduce": (mi.segment_reduce, (table, offsets), {}),
        "segment_softmax": (mi.segment_softmax, (table, offsets), {}),
        "embedding_bag": (mi.embedding_bag, (table, ids(rows, rows), offsets), {}),
        "masked_select": (mi.masked_select, (line, mask), {"size": SIZE // 2}),
        "nonzero": (mi.nonzero, (mask,), {"size": SIZE // 2}),
        "top_k, 50": (mi.top_k, (logits,), {"k": 50}),
        "top_k, 1000": (mi.top_k, (logits,), {"k": 1000}),
        "group_by, 64 groups": (mi.group_by, (ids(SIZE, 64),), {"num_groups": 64}),
        "searchsorted": (mi.searchsorted, (mx.sort(normal(rows)), line), {}),
        "sample": (mi.sample, (logits,), {"key": key}),
        "sample, top_p": (mi.sample, (logits,), {"key": key, "top_p": 0.9}),
        "sample, top_k=50": (mi.sample, (logits,), {"key": key, "top_k": 50}),
        "sample, both": (mi.sample, (logits,), {"key": key, "top_k": 50, "top_p": 0.9}),
    }


def main():
    print("| op | dispatches | threadgroups | KiB read | least | KiB written | least |")
    print("|---|" + "--:|" * 6)
    for name, (op, arrays, options) in calls().items():
        result, counts, _ = run_counted(op, *arrays, **options)
        results = result if isinstance(result, tuple | list) else [result]
        read, written = (sum(array.nbytes for array in group) for group in (arrays, results))
        sizes = (counts.bytes_read, read, counts.bytes_written, written)
        cells = (name, counts.dispatches, counts.threadgroups, *(round(n / 1024) for n in sizes))
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
