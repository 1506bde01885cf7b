"""`python -m mlx_indexing`, and importing the package."""

import os
import subprocess
import sys
import tomllib
import warnings
from pathlib import Path

import mlx.core as mx
import pytest

import mlx_indexing as mi
from mlx_indexing import _ext, selftest
from mlx_indexing.__main__ import main
from tests.support.backends import use
from tests.support.marks import METAL_TOOLING


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_selftest_passes_on_every_level(capsys):
    assert main(["selftest"]) == 0
    report = capsys.readouterr().out
    assert all(f"CPU ({level})" in report for level in _ext.simd_levels())


@pytest.mark.parametrize("command", ["info", "selftest"])
def test_the_command_loads_no_other_framework(command):
    done = python("-X", "importtime", "-m", "mlx_indexing", command)
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert imported & {"mlx", "torch", "jax", "mlx_lm"} == {"mlx"}


def test_selftest_shows_progress_and_fails_a_fall_back(capsys):
    seen = []
    checks = {
        "first": lambda: None,
        "second": lambda: seen.append(capsys.readouterr().out),
        "third": lambda: warnings.warn("on the CPU", RuntimeWarning, stacklevel=1),
    }
    assert selftest._report("Compiling", checks) == 1
    assert seen == ["Compiling ."]


def test_selftest_names_a_wrong_op(capsys, monkeypatch):
    monkeypatch.setattr(mi, "cummax", mi.cummin)
    monkeypatch.setattr(selftest, "_DTYPES", [mx.float32])
    assert selftest.run() == 1
    assert "cummax" in capsys.readouterr().out


@pytest.mark.parametrize("kernels", [pytest.param("emulator", marks=METAL_TOOLING)])
def test_selftest_checks_pass_on_the_metal_kernels(kernels):
    for check in selftest._checks_of(mx.bfloat16, 9001, 3):
        with use(kernels):
            selftest._compare(check.ours, check.reference)


def test_the_environment_caps_the_vector_level():
    info = python("-m", "mlx_indexing", "info", MLX_INDEXING_SIMD="baseline").stdout
    assert f"vector level  {_ext.simd_levels()[0]} " in info
    assert (
        "MLX_INDEXING_SIMD must be" in python("-m", "mlx_indexing", MLX_INDEXING_SIMD="mmx").stderr
    )


def test_the_package_and_the_project_have_one_version():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert project["project"]["version"] == mi.__version__
