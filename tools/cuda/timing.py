"""Times loaded plans on an NVIDIA GPU, beside a copy and PyTorch."""

import functools
import itertools

import numpy as np
import torch

MOST_REPEATS, ENOUGH_SECONDS = 9, 0.2
# The GPU waits this long first, while the launches queue up behind it. That hides their cost.
HEAD_START_CYCLES = 2_000_000


def gpu_seconds(*steps):
    """Each step's median time on the GPU."""
    for step in steps:
        step()
    times = []
    while len(times) < MOST_REPEATS and np.sum(times) < ENOUGH_SECONDS:
        start, *ends = (torch.cuda.Event(enable_timing=True) for _ in range(len(steps) + 1))
        torch.cuda._sleep(HEAD_START_CYCLES)
        start.record()
        for step, end in zip(steps, ends, strict=True):
            step()
            end.record()
        ends[-1].synchronize()
        times.append([a.elapsed_time(b) / 1e3 for a, b in itertools.pairwise([start, *ends])])
    return np.median(times, axis=0)


def timings(workload, outputs, executor):
    """Table cells: our time, our share of copy speed, and our speed over PyTorch's."""
    operands = [torch.from_numpy(x).cuda() for x in workload.peer_operands or workload.operands]
    moved = sum(array.nbytes for array in (*workload.operands, *outputs))
    source, target = (torch.empty(moved // 2, dtype=torch.uint8, device="cuda") for _ in range(2))
    [ours] = gpu_seconds(lambda: [plan.launch() for plan in executor.loaded])
    [copy] = gpu_seconds(lambda: target.copy_(source))
    peer = workload.peer and gpu_seconds(functools.partial(workload.peer, torch, *operands))[0]
    return [f"{ours * 1e6:.0f}", f"{copy / ours:.0%}", f"{peer / ours:.2f}" if peer else "-"]


def dispatch_timings(executor):
    names = [dispatch["kernel"] for plan in executor.plans for dispatch in plan["dispatches"]]
    launches = [launch for plan in executor.loaded for launch in plan.launch.launches]
    times = gpu_seconds(*(functools.partial(*launch) for launch in launches))
    return ", ".join(f"{name} {time * 1e6:.0f}" for name, time in zip(names, times, strict=True))
