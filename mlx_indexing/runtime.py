"""Reporting the faults that kernels record, and the number of CPU threads."""

import atexit
import sys
from typing import Any

import mlx.core as mx

from mlx_indexing._arguments import Stream, as_int
from mlx_indexing._native import ext

_MAX_THREADS = 1024
# patch() replaces mx.eval with the function below.
_mlx_eval = mx.eval


def eval(*args: Any) -> None:
    """`mx.eval`, and then the first fault that this thread's kernels have recorded is raised.

    >>> picked = mi.take(mx.array([1.0, 2.0]), mx.array([0, 1]) + 1)
    >>> mi.eval(picked)
    Traceback (most recent call last):
    IndexError: [take] index 2 (at position 1) is out of bounds for axis 0 with size 2
    """
    _mlx_eval(*args)
    ext.raise_recorded_fault()


def check(*, stream: Stream = None) -> None:
    """Waits for this thread's work in flight, then raises the first fault that it recorded.

    >>> mx.async_eval(mi.take(mx.array([1.0, 2.0]), mx.array([0, 1]) - 1))
    >>> mi.check()
    """
    if stream is not None:
        mx.synchronize(stream)
    ext.wait_for_streams()
    ext.raise_recorded_fault()


def set_num_threads(n: int) -> None:
    """Sets how many threads a CPU kernel may use. Results do not depend on it.

    >>> mi.set_num_threads(mi.get_num_threads())
    """
    count = as_int("set_num_threads", "n", n)
    if not 1 <= count <= _MAX_THREADS:
        raise ValueError(
            f"[set_num_threads] n must be between 1 and {_MAX_THREADS}, but is {count}"
        )
    ext.set_thread_count(count)


def get_num_threads() -> int:
    """How many threads a CPU kernel may use: by default, one for each core.

    >>> mi.get_num_threads() >= 1
    True
    """
    return ext.thread_count()


@atexit.register
def _report_at_exit() -> None:
    for message in ext.take_faults_at_exit():
        print(f"mlx_indexing: a fault was never reported: {message}", file=sys.stderr)
