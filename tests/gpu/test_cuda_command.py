"""The inputs, references and checks of `python -m tools.cuda`, with the emulator as the GPU."""

import subprocess
import sys

import pytest

from tests.support.marks import METAL_TOOLING
from tools.msl.build import ROOT

pytestmark = [pytest.mark.cuda, *METAL_TOOLING]


def test_every_case_passes_without_mlx():
    hide_mlx = "import runpy, sys; sys.modules['mlx'] = None; "
    run = "runpy.run_module('tools.cuda', run_name='__main__')"
    done = subprocess.run(
        [sys.executable, "-c", hide_mlx + run, "--emulator"],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| sample" in done.stdout
