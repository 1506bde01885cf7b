"""Where a case runs: an NVIDIA GPU, or the Metal emulator in its place."""

import itertools

import numpy as np


class Emulated:
    name = "the Metal emulator"

    def __init__(self):
        from tools.emulator import Emulator

        self._emulator = Emulator()

    def load(self, job):
        """Returns a function that runs the job, and one that reads a slot."""
        arrays = [*job.arrays, np.zeros(1, np.uint32)]
        operands = [(array.ctypes.data, 0, array.nbytes, 0) for array in arrays]
        return lambda: self._emulator.run(job.plan, operands), lambda slot: arrays[slot].copy("K")


class Cuda:
    def __init__(self):
        import cupy

        from mlx_indexing import _ext
        from tools.cuda.executor import CudaExecutor

        self._cupy, self._executor = cupy, CudaExecutor()
        self.name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
        # Without a pool, compute-sanitizer sees where each array ends.
        cupy.cuda.set_allocator(None)
        self._executor.compile_all(_ext.metal_libraries())

    def load(self, job):
        arrays = [*job.arrays, np.zeros(1, np.uint32)]
        copies = [self._cupy.asarray(array.ravel("K")) for array in arrays]
        launch = self._executor.prepare(job.plan, [copy.data.ptr for copy in copies])
        return launch, lambda slot: copies[slot].get().reshape(arrays[slot].shape)


def gpu_seconds(torch, *steps, repeats=9):
    """Each step's median time on the GPU. A queued wait hides the cost of launching."""
    for step in steps:
        step()
    times = []
    while len(times) < repeats and np.sum(times) < 0.2:
        start, *ends = (torch.cuda.Event(enable_timing=True) for _ in range(len(steps) + 1))
        torch.cuda._sleep(2_000_000)
        start.record()
        for step, end in zip(steps, ends, strict=True):
            step()
            end.record()
        ends[-1].synchronize()
        times.append([a.elapsed_time(b) / 1e3 for a, b in itertools.pairwise([start, *ends])])
    return np.median(times, axis=0)
