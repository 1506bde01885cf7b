"""Several threads and streams at once, interruption, exit, and sharing a process with PyTorch."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

import mlx_indexing as mi
from tests.support import process
from tests.support.arrays import lazy, to_mx
from tests.table import OPS
from tests.table.checks import assert_matches, fetch, naming

WORKERS = 4


def in_threads(work):
    start = threading.Barrier(WORKERS)

    def together(worker):
        start.wait()
        work(worker)

    with ThreadPoolExecutor(WORKERS) as pool:
        list(pool.map(together, range(WORKERS)))


def test_threads_and_streams_share_their_inputs():
    calls = [(op, next(op.samples([((2503, 48), 0)], density=1))) for op in OPS]
    jobs = [(op, call, list(map(to_mx, call.arrays)), op.expected(call)) for op, call in calls]

    def work(worker):
        streams = [None, mx.new_stream(mx.cpu), mx.new_stream(mx.cpu)]
        mine = [jobs[n] for n in np.random.default_rng(worker).permutation(len(jobs))]
        results = []
        for n, (op, call, operands, _) in enumerate(mine):
            results.append(op.run(call.with_options(stream=streams[n % 3]), operands))
            mx.async_eval(results[-1])
        for (op, call, _, expected), result in zip(mine, results, strict=True):
            with naming(op, call):
                assert_matches(op, call, fetch(result), expected)

    in_threads(work)


def test_a_chain_that_hops_between_streams():
    streams = [mx.new_stream(mx.cpu) for _ in range(3)]
    rotation = mx.array(np.roll(np.arange(70_001), -1))
    x = mx.arange(70_001)
    for n in range(60):
        x = mi.take(x, rotation, stream=streams[n % 3])
        x = mi.index_add(x, rotation, 1, stream=streams[(n + 1) % 3])
        if n % 7 == 0:
            mx.async_eval(x)
    np.testing.assert_array_equal(x, np.roll(np.arange(70_001), -60) + 60)


def test_each_fault_reaches_only_its_own_thread():
    def work(worker):
        table, stream = mx.arange(5), mx.new_stream(mx.cpu)
        for n in range(200):
            index = 1000 * (worker + 1) + n if worker and n % 3 == 0 else n % 5
            result = mi.take(table, lazy([index]), stream=stream if n % 2 else None)
            mx.async_eval(result)
            if index < 5:
                assert fetch(result)[0] == index
            else:
                with pytest.raises(IndexError, match=f"index {index} "):
                    mi.check()

    in_threads(work)


def test_changing_the_thread_count_in_mid_work():
    count = mi.get_num_threads()

    def work(worker):
        for n in range(30):
            mi.set_num_threads(1 + (worker + n) % 4)
            assert mi.cumsum(mx.ones(300_007, mx.int32), stream=mx.cpu)[-1].item() == 300_007

    try:
        in_threads(work)
    finally:
        mi.set_num_threads(count)


BUSY = """
def work(wait):
    x = mx.ones(1 << 21)
    for _ in range(20):
        x = mi.take(mi.cummax(x), mi.arange(x.size))
    wait(x)
    return x
"""


def test_ctrl_c_interrupts_and_work_goes_on():
    child = process.start(f"""{BUSY}
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    while True:
        work(mx.async_eval)
        print("busy", flush=True)
        mi.check()
        work(mi.eval)
except KeyboardInterrupt:
    print("then", work(mi.eval)[-1].item())
""")
    assert child.stdout.readline() == "busy\n"
    child.send_signal(signal.SIGINT)
    result = process.finish(child)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "then 1.0"), result.stderr


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("work(mx.async_eval)", 0),
        ("work(mx.async_eval); raise SystemExit(3)", 3),
        ("with mx.stream(mx.new_stream(mx.cpu)): work(mx.async_eval)", 0),
        ("import threading; threading.Thread(target=work, args=[mx.async_eval]).start()", 0),
    ],
    ids=["end of script", "SystemExit", "second stream", "thread"],
)
def test_exit_with_work_in_flight(ending, status):
    result = process.run(BUSY + ending)
    assert (result.returncode, result.stderr) == (status, "")


@pytest.mark.parametrize("imports", ["torch, mlx_indexing as mi", "mlx_indexing as mi, torch"])
def test_pytorch_in_the_same_process(imports):
    """Each brings its own threads and C++ libraries."""
    pytest.importorskip("torch")
    script = """
        mi.set_num_threads(2)
        torch.set_num_threads(3)
        for _ in range(3):
            ours = mi.cumsum(mx.ones(1 << 21))
            mx.async_eval(ours)
            assert torch.ones(1 << 21).sum().item() == ours[-1].item() == 1 << 21
        print(mi.get_num_threads(), torch.get_num_threads())
    """
    assert process.output_of(script, f"import {imports}, mlx.core as mx\n") == "2 3"
