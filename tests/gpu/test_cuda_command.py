"""The workloads and checks of `python -m tools.cuda`, with the emulator as the GPU."""

import ctypes
import itertools

import pytest

import mlx_indexing as mi
from tests.support.marks import METAL_TOOLING
from tools.cuda.__main__ import SMALL, check, main
from tools.cuda.devices import EmulatedDevice
from tools.workloads import recipes, workloads

pytestmark = [pytest.mark.cuda, *METAL_TOOLING]


def test_every_workload_passes(capsys):
    status = main(["--emulator"])
    report = capsys.readouterr().out
    assert status == 0, report
    assert len(report.splitlines()[2:]) == len(recipes(SMALL))


def test_a_wrong_result_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr(mi, "cummax", mi.cummin)
    assert main(["--emulator", "scan"]) == 1
    [failed] = [row for row in capsys.readouterr().out.splitlines() if "FAILED" in row]
    assert failed.startswith("| cummax")


def test_runs_that_differ_in_one_bit_fail():
    flips = itertools.cycle((0, 1))

    class Unsteady(EmulatedDevice):
        def download(self, target, source, size):
            super().download(target, source, size)
            ctypes.c_uint8.from_address(target).value ^= next(flips)

    cumsum = next(workloads(SMALL, ["scan"]))
    with pytest.raises(AssertionError, match="runs differ"):
        check(cumsum, Unsteady(), runs=2)
