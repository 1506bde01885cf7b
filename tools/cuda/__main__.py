"""Checks and times tools/workloads.py on an NVIDIA GPU: `python -m tools.cuda`.

It needs this package, installed with MLX's CPU build, and nvcc, CuPy and PyTorch.
"""

import argparse
import subprocess
import sys

from tools.cuda.copying import Copying
from tools.cuda.devices import CudaDevice, EmulatedDevice
from tools.stand_ins import standing_in
from tools.workloads import recipes, workloads

# Elements. Neither is a multiple of a vector or a threadgroup.
LARGE, SMALL = 2**26 + 5, 40_003
SANITIZERS = ("memcheck", "racecheck")


def check(workload, device, runs):
    """Raises unless the results are right, and the same bits on every run.

    Returns the last run's outputs, and its executor with the plans still loaded.
    """
    results = set()
    for _ in range(runs):
        with standing_in(Copying(device, keeps_loaded=True)) as executor:
            outputs = workload.run()
        assert executor.plans, "no kernel ran"
        assert executor.flagged == workload.faults, "the fault flag is wrong"
        results.add(b"".join(output.tobytes() for output in outputs))
    workload.verify(*outputs)
    assert len(results) == 1, "runs differ"
    return outputs, executor


def measure(workload, device, options):
    """The cells of its row."""
    outputs, executor = check(workload, device, runs=2 if options.small else 3)
    cells = [str(sum(len(plan["dispatches"]) for plan in executor.plans))]
    if not options.small:
        from tools.cuda import timing  # Only this needs PyTorch.

        cells += timing.timings(workload, outputs, executor)
        if options.dispatches:
            cells.append(timing.dispatch_timings(executor))
    return cells


def passes_sanitizer(tool, families):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    done = subprocess.run(
        [*command, sys.executable, "-m", "tools.cuda", "--small", *families],
        capture_output=True,
        text=True,
    )
    print(
        f"{tool}:",
        done.stdout[-3000:] + done.stderr if done.returncode else done.stdout.splitlines()[-1],
    )
    return done.returncode == 0


def parse(argv):
    families = list(dict.fromkeys(recipe.func.__name__ for recipe in recipes(SMALL)))
    parser = argparse.ArgumentParser(prog="python -m tools.cuda", description=__doc__)
    parser.add_argument("--emulator", action="store_true", help="check small cases without a GPU")
    parser.add_argument("--small", action="store_true", help="check small cases, and time nothing")
    parser.add_argument("--no-sanitizer", action="store_true", help="skip compute-sanitizer")
    parser.add_argument("--dispatches", action="store_true", help="also time each dispatch")
    parser.add_argument("families", nargs="*", help=f"{', '.join(families)} (default: all)")
    options = parser.parse_args(argv)
    if unknown := set(options.families) - set(families):
        parser.error(f"no such family: {', '.join(sorted(unknown))}")
    options.small |= options.emulator
    return options


def main(argv=None):
    options = parse(argv)
    device = EmulatedDevice() if options.emulator else CudaDevice()
    timed_columns = "" if options.small else " µs | of copy speed | x PyTorch |"
    print(f"On {device.name}:\n| case | dispatches |{timed_columns}")
    failures = 0
    for workload in workloads(SMALL if options.small else LARGE, options.families):
        try:
            cells = measure(workload, device, options)
        except AssertionError as error:
            failures += 1
            cells = [f"FAILED: {error}"]
        print("|", " | ".join([workload.name, *cells]), "|", flush=True)
    if not (options.small or options.no_sanitizer):
        failures += sum(not passes_sanitizer(tool, options.families) for tool in SANITIZERS)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
