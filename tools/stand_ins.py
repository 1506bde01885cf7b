"""Executors that take the place of a GPU, behind the public ops. See csrc/testing/stand_ins.cpp."""

import contextlib
import functools
import json
from typing import NamedTuple

import mlx.core as mx

from mlx_indexing import _ext
from tools.emulator import Counts, Emulator

# The widest access that a kernel makes. A plan depends on addresses only modulo this.
ALIGNMENT = 16
# MLX's CPU buffers start 8 bytes past a multiple of 16, and Metal's on one.
TO_METAL_ALIGNMENT = -8


class Operand(NamedTuple):
    """Where one of a job's arrays lies. An empty array is all zeros."""

    address: int  # of its first element
    low: int  # it spans the bytes from `address + low`, as strides may be negative,
    high: int  # up to `address + high`
    offset: int  # how far `address` is from the start of its buffer


class PlanExecutor:
    """Stands in for the Metal adapter. This base only records the kernels and plans asked of it.

    Plans are made as if each array lay `displacement` bytes from where it does.
    """

    def __init__(self, displacement=TO_METAL_ALIGNMENT):
        self.displacement = displacement
        self.built = []
        self.plans = []

    def build(self, library, kernel):
        """Called by the extension. An override may return a message, to reject the kernel."""
        self.compile(library)
        self.built.append((library, kernel))

    def run(self, plan, memory, done):
        """Called by the extension, with the job's arrays and then its fault flag in `memory`."""
        plan = json.loads(plan)
        assert {(step["library"], step["kernel"]) for step in plan["dispatches"]} <= {*self.built}
        self.plans.append(plan)
        self.execute(plan, [Operand(*operand) for operand in memory])
        self.complete(done)

    def compile(self, library):
        pass

    def execute(self, plan, operands):
        pass

    def complete(self, handler):
        if handler:
            handler()


@functools.cache
def shared_emulator():
    """One for the process, so that each library is loaded once."""
    return Emulator()


class Emulated(PlanExecutor):
    """Runs plans in the Metal emulator, on MLX's own memory, and keeps what each one cost."""

    def __init__(self, displacement=TO_METAL_ALIGNMENT, emulator=None):
        super().__init__(displacement)
        self.emulator = emulator or shared_emulator()
        self.counts = []

    def compile(self, library):
        self.emulator.compile(library)

    def execute(self, plan, operands):
        # The emulator takes each buffer to be aligned, so a misaligned one starts a little way in.
        placed = [
            (address, low, high, offset + (address - offset + self.displacement) % ALIGNMENT)
            for address, low, high, offset in operands
        ]
        self.counts.append(self.emulator.run(plan, placed))

    def total_counts(self):
        return Counts(*map(sum, zip(*self.counts, strict=True)))


@contextlib.contextmanager
def standing_in(executor):
    """Sends every job of a CPU stream to a PlanExecutor, or to a `tools.native.remote.Remote`."""
    if isinstance(executor, PlanExecutor):
        _ext._testing.send_plans_to(executor, executor.displacement)
    else:
        _ext._testing.send_jobs_to(executor)
    try:
        with mx.stream(mx.cpu):
            yield executor
    finally:
        _ext._testing.use_cpu_kernels()
