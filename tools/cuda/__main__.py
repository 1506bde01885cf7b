"""Runs the Metal kernel sources on an NVIDIA GPU: `python -m tools.cuda`.

It needs nvcc, a C++ compiler, CuPy, PyTorch and NumPy, but neither MLX nor a network.
"""

import argparse
import functools
import subprocess
import sys

from tools.cuda.cases import cases
from tools.cuda.devices import Cuda, Emulated, gpu_seconds

LARGE, SMALL = 2**26 + 5, 40_003


def check(case, run, read, repeats):
    """Raises unless the results are right, and the same bits on every run."""
    results = []
    for _ in range(repeats):
        run()
        results.append([read(case.job.slot(output)) for output in case.outputs])
    case.verify(*results[0])
    assert bool(read(-1)[0]) == case.faults, "the fault flag is wrong"
    assert len({b"".join(array.tobytes() for array in result) for result in results}) == 1, (
        "runs differ"
    )


def timings(case, run):
    import torch

    operands = [torch.from_numpy(operand).cuda() for operand in case.operands]
    moved = sum(array.nbytes for array in (*case.operands, *case.outputs))
    source, target = (torch.empty(moved // 2, dtype=torch.uint8, device="cuda") for _ in range(2))
    [ours], [copy] = gpu_seconds(torch, run), gpu_seconds(torch, lambda: target.copy_(source))
    peer = case.peer and gpu_seconds(torch, functools.partial(case.peer, torch, *operands))[0]
    return f"{ours * 1e6:.0f} | {copy / ours:.0%} | " + (f"{peer / ours:.2f}" if peer else "-")


def dispatch_timings(case, run):
    import torch

    names = [dispatch["kernel"] for dispatch in case.job.plan["dispatches"]]
    steps = [functools.partial(*launch) for launch in run.launches]
    times = gpu_seconds(torch, *steps)
    return ", ".join(f"{name} {time * 1e6:.0f}" for name, time in zip(names, times, strict=True))


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tools.cuda", description=__doc__)
    parser.add_argument("--emulator", action="store_true", help="check small cases without a GPU")
    parser.add_argument("--small", action="store_true", help="check small cases, and time nothing")
    parser.add_argument("--no-sanitizer", action="store_true", help="skip compute-sanitizer")
    parser.add_argument("--dispatches", action="store_true", help="also time each dispatch")
    parser.add_argument("families", nargs="*", help="functions of cases.py (default: all)")
    options = parser.parse_args(argv)
    is_full = not (options.emulator or options.small)
    device = Emulated() if options.emulator else Cuda()
    print(
        f"On {device.name}:\n| case | dispatches |" + " µs | of copy speed | x PyTorch |" * is_full
    )
    failures = 0
    for case in cases(LARGE if is_full else SMALL, options.families):
        run, read = device.load(case.job)
        try:
            check(case, run, read, repeats=3 if is_full else 2)
            outcome = f" {timings(case, run)} |" if is_full else ""
            if is_full and options.dispatches:
                outcome += f" {dispatch_timings(case, run)} |"
        except AssertionError as error:
            failures += 1
            outcome = f" FAILED {error}"
        print(f"| {case.name} | {len(case.job.plan['dispatches'])} |{outcome}", flush=True)
    for tool in ("memcheck", "racecheck") if is_full and not options.no_sanitizer else ():
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        done = subprocess.run(
            [*command, sys.executable, "-m", "tools.cuda", "--small", *options.families],
            capture_output=True,
            text=True,
        )
        failures += done.returncode != 0
        print(
            f"{tool}:",
            done.stdout[-3000:] + done.stderr if done.returncode else done.stdout.splitlines()[-1],
        )
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
