"""A long life of mixed calls and caught faults."""

import gc
import os
import resource
import sys

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support import process
from tests.support.arrays import lazy, to_mx, to_np
from tests.table import OPS
from tests.table.checks import assert_matches, fetch, leaves
from tests.table.record import ORDINARY

pytestmark = pytest.mark.resources

ROUNDS, CALLS_PER_ROUND = 1000, 100


def memory_in_use():
    """Bytes of MLX's arrays, Python's live objects, and the process's peak in bytes."""
    gc.collect()
    mx.synchronize()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    return np.array([mx.get_active_memory(), sys.getallocatedblocks(), peak])


def endure():
    jobs = []
    for op in OPS:
        for call in op.samples(ORDINARY):
            operands = list(map(to_mx, call.arrays))
            outputs = fetch(op.run(call, operands))
            assert_matches(op, call, outputs)
            jobs.append((op, call.with_arrays(operands), [x.tobytes() for x in outputs]))

    rng, table = np.random.default_rng(0), mx.arange(5.0)
    for round_ in range(ROUNDS):
        chosen = [jobs[n] for n in rng.integers(len(jobs), size=CALLS_PER_ROUND)]
        results = [op.run(call, ()) for op, call, _ in chosen]
        bad = lazy([0, 5 + round_])
        faulty = mi.take(table, bad) if round_ % 2 else mi.index_add(table, bad, 1.0)
        with pytest.raises(IndexError, match=f"index {5 + round_} "):
            mi.eval(results[:50], faulty, results[50:])
        for (op, call, wanted), result in zip(chosen, results, strict=True):
            assert [to_np(x).tobytes() for x in leaves(result)] == wanted, (op.name, call)
        del results, result
        if round_ == ROUNDS // 5:
            warmed_up = memory_in_use()
    return memory_in_use() - warmed_up


def test_100_000_calls_with_1000_faults(pytestconfig):
    """In a process of its own, whose peak memory no other test has raised."""
    script = f"""
        import sys
        sys.path.append({str(pytestconfig.rootpath)!r})
        from tests.runtime.test_endurance import endure
        print(*endure())
    """
    # A sanitizer's quarantine of freed memory would look like growth.
    sanitizer_options = os.environ.get("ASAN_OPTIONS", "") + ":quarantine_size_mb=1"
    output = process.output_of(script, ASAN_OPTIONS=sanitizer_options)
    array_bytes, objects, process_bytes = map(int, output.split())
    assert array_bytes < 1 << 12
    assert objects < 2000
    assert process_bytes < 4 << 20
