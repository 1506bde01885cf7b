"""Asking for faults that no read has raised yet, and the number of CPU threads."""

from typing import Any

import mlx.core as mx

from mlx_indexing._arguments import as_int
from mlx_indexing._native import ext
from mlx_indexing._types import Stream

_MAX_THREADS = 1024


def eval(*args: Any) -> None:
    """`mx.eval`, which then also raises a fault found in any other result that this thread holds.

    Args:
        args: Arrays, or trees of them.

    >>> picked = mi.take(mx.array([1.0, 2.0]), mx.array([0, 1]) + 1)
    >>> mi.eval(picked)
    Traceback (most recent call last):
    IndexError: [take] index 2 (at position 1) is out of bounds for axis 0 with size 2
    """
    mx.eval(*args)
    ext.raise_fault_of_thread(waits=False)


def check(*, stream: Stream = None) -> None:
    """Waits for this thread's work in flight, then raises the first fault that no read has raised.

    That covers results that are still held, and all work started since the thread last read one.

    >>> mx.async_eval(mi.take(mx.array([1.0, 2.0]), mx.array([0, 1]) + 1))
    >>> mi.check()
    Traceback (most recent call last):
    IndexError: [take] index 2 (at position 1) is out of bounds for axis 0 with size 2
    """
    if stream is not None:
        ext.synchronize("check", stream=stream)
    ext.raise_fault_of_thread(waits=True)


def set_num_threads(n: int) -> None:
    """Sets how many threads a CPU kernel may use. Results do not depend on it.

    Args:
        n: From 1 to 1,024.

    >>> mi.set_num_threads(mi.get_num_threads())
    """
    count = as_int("set_num_threads", "n", n)
    if not 1 <= count <= _MAX_THREADS:
        raise ValueError(
            f"[set_num_threads] n must be between 1 and {_MAX_THREADS}, but is {count}"
        )
    ext.set_thread_count(count)


def get_num_threads() -> int:
    """How many threads a CPU kernel may use.

    By default it is one for each core, or fewer under a container's CPU quota.

    >>> mi.get_num_threads() >= 1
    True
    """
    return ext.thread_count()
