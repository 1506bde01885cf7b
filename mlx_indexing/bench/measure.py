"""Checks and times one case."""

import ctypes
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

import mlx_indexing as mi

from .case import Case, Data
from .workload import CHAIN_LENGTH, Contestant, Workload, results_of

# Long enough for the last contestant's worker threads to stop spinning.
PAUSE_SECONDS = 0.015
MAX_REPEATS = 200
EVAL_REPEATS = 25
WARM_UP_CALLS, WARM_UP_SECONDS = 4, 0.25
# Relative to the largest magnitude in the result, since peers sum in different orders.
TOLERANCE = {"float32": 1e-3, "bfloat16": 2e-2, "int32": 0.0}


@dataclass
class Result:
    op: str
    size: str
    variant: str
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    # Median seconds per call, for "ours" and for each peer that ran.
    seconds: dict[str, float] = field(default_factory=dict)
    bytes: int = 0
    copy_seconds: float | None = None
    eval_seconds: float | None = None
    # Peers whose answer is not ours. They are timed and ranked all the same.
    differing: list[str] = field(default_factory=list)
    peer_errors: dict[str, str] = field(default_factory=dict)
    failure: str | None = None

    @property
    def fastest_peer(self) -> str | None:
        peers = [name for name in self.seconds if name != "ours"]
        return min(peers, key=self.seconds.__getitem__, default=None)

    def speedup(self, peer: str | None) -> float | None:
        if self.failure or peer is None or peer not in self.seconds:
            return None
        return self.seconds[peer] / self.seconds["ours"]


def steady_allocator() -> None:
    """Makes glibc keep freed memory, as it does in a long-running program.

    Otherwise it depends on what ran before whether a 1 MB result costs page faults on every
    call, which slows some contestants thirtyfold. Results above 32 MB still get fresh pages.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 32 * 2**20)


def median_seconds(run: Callable[[], object], budget: float, at_least: int) -> float:
    """Repeats `run` for `budget` seconds, or three times as long if that gives under five."""
    # Memory that a virtual machine has never touched is twenty times slower to fault in, which
    # would burden whoever runs first.
    warm_by = time.perf_counter() + WARM_UP_SECONDS
    for _ in range(WARM_UP_CALLS):
        if time.perf_counter() < warm_by:
            run()
    times: list[float] = []
    while len(times) < at_least or (
        len(times) < MAX_REPEATS and sum(times) < (budget if len(times) >= 5 else 3 * budget)
    ):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def copy_seconds(traffic: int, budget: float) -> float:
    """A copy that reads and writes `traffic` bytes in all: on two threads, or one if faster."""
    source = np.ones((2, traffic // 4 + 1), np.uint8)
    target = source.copy()
    with ThreadPoolExecutor(1) as pool:

        def on_two_threads() -> None:
            other_half = pool.submit(np.copyto, target[0], source[0])
            np.copyto(target[1], source[1])
            other_half.result()

        copies = (on_two_threads, lambda: np.copyto(target, source))
        return min(median_seconds(copy, budget / 8, 2) for copy in copies)


def eval_seconds() -> float:
    """The fixed cost of `mx.eval`: the time for one stock op on one element."""
    one = mx.array(1.0)
    return median_seconds(lambda: mx.eval(-one), budget=0, at_least=EVAL_REPEATS)


def agree(ours: Sequence[Data], theirs: Sequence[Data], tolerance: float) -> bool:
    def close(a: Data, b: Data) -> bool:
        if np.array_equal(a, b):
            return True
        if a.shape != b.shape or a.dtype.kind != "f":
            return False
        scale = np.max(np.abs(b), where=np.isfinite(b), initial=0)
        with np.errstate(invalid="ignore"):
            return bool(np.all((np.abs(a - b) <= tolerance * scale) | (a == b)))

    return len(ours) == len(theirs) and all(map(close, ours, theirs))


def _answer(workload: Workload, contestant: Contestant) -> list[Data]:
    """One call's results in NumPy. It also serves as the warm-up."""
    arrays = [contestant.library.to_numpy(array) for array in results_of(contestant.call())]
    if workload.job.canonical:
        arrays = [workload.job.canonical(*arrays)]
    # A view would keep the buffer from being updated in place.
    return [array.copy() for array in arrays] if workload.job.in_place else arrays


def _run(name: str, workload: Workload, result: Result, budget: float) -> list[Data]:
    """Enters one contestant's time in `result` and returns its answer."""
    with mi.patch() if name == "ours" and workload.is_patched else nullcontext():
        contestant = workload.contestant(name)
        mx.clear_cache()
        time.sleep(PAUSE_SECONDS)
        answer = _answer(workload, contestant)
        if result.size == "tiny":
            first, outputs = contestant.arguments[:1], results_of(contestant.call())
            feed_back = [(a.shape, a.dtype) for a in first] == [(a.shape, a.dtype) for a in outputs]
            chain = median_seconds(lambda: contestant.chain(feed_back), budget, 7)
            result.seconds[name] = chain / CHAIN_LENGTH
        elif name == "ours":
            result.bytes = workload.traffic(contestant.arguments, results_of(contestant.call()))
            result.seconds[name] = median_seconds(contestant.call, budget, 5)
        else:
            result.seconds[name] = median_seconds(contestant.call, budget, 1)
    return answer


def _compete(case: Case, result: Result, peers: Sequence[str], seed: int, budget: float) -> None:
    workload = Workload(case, seed)
    result.shapes = [data.shape for data in workload.inputs]
    tolerance = TOLERANCE[case.variant.dtype]
    if workload.expression("ours") is None:
        return
    ours = _run("ours", workload, result, budget)
    result.eval_seconds = eval_seconds()
    for name in peers:
        if workload.expression(name) is None or (case.size == "tiny" and name != "mlx"):
            continue
        try:
            if not agree(ours, _run(name, workload, result, budget), tolerance):
                result.differing.append(name)
        except Exception as error:
            result.peer_errors[name] = f"{type(error).__name__}: {error}"

    if result.differing and len(result.differing) == len(result.seconds) - 1:
        # Peers that accumulate in bfloat16 drift, so let one of them try in float32.
        confirmed = case.variant.dtype == "bfloat16" and agree(
            ours, _answer(workload, workload.contestant(result.differing[0], "float32")), tolerance
        )
        if not confirmed:
            result.failure = "our result agrees with no peer's"
    if case.size != "tiny":
        result.copy_seconds = copy_seconds(result.bytes, budget)


def measure(case: Case, peers: Sequence[str], seed: int, budget: float) -> Result:
    """Runs ours and then each peer, each for about `budget` seconds after a checked first call."""
    result = Result(case.op, case.size, str(case.variant))
    try:
        _compete(case, result, peers, seed, budget)
    except Exception as error:
        result.failure = f"{type(error).__name__}: {error}"
    return result
