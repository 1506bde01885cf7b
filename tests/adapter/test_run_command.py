"""`python -m mlx_indexing run`."""

import json
import subprocess
import sys

import pytest

PROGRAM = """
import os, sys
os.environ["HF_HUB_OFFLINE"] = "1"
import mlx.core as mx
import neighbour
from mlx_lm.sample_utils import make_sampler
from huggingface_hub import constants

assert constants.HF_HUB_OFFLINE
print(__name__, sys.argv[1:], make_sampler.__module__)
try:
    mx.arange(3)[mx.array([3])]
except IndexError:
    sys.exit(7)
"""


def run(*arguments, **options):
    command = [sys.executable, "-m", "mlx_indexing", "run", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.mark.parametrize("is_module", [False, True])
def test_a_program_runs_patched_with_its_own_arguments_and_status(tmp_path, is_module):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "neighbour.py").touch()
    program = ["-m", "program"] if is_module else [tmp_path / "program.py"]
    done = run(*program, "--help", "-m", cwd=tmp_path if is_module else None)
    assert done.stdout == "__main__ ['--help', '-m'] mlx_indexing.lm.sampler\n", done.stderr
    assert done.returncode == 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "usage"), (["-m"], "usage"), (["-m", "no.such"], "no module"), (["no.py"], "no script")],
)
def test_a_missing_program(arguments, message):
    done = run(*arguments)
    assert done.returncode == 1
    assert message in done.stderr and "Traceback" not in done.stderr


def test_generate_uses_our_sampler(model_folder):
    """mlx-lm's own refuses a top-k as large as the vocabulary."""
    options = "--temp", 1, "--top-k", 999, "--max-tokens", 3, "--prompt", "Hi"
    done = run("-m", "mlx_lm.generate", "--model", model_folder, *options)
    assert "Generation: " in done.stdout, done.stderr


def test_chat(model_folder):
    options = "--temp", 1, "--max-tokens", 3
    done = run("-m", "mlx_lm", "chat", "--model", model_folder, *options, input="Hi\nq\n")
    assert done.returncode == 0, done.stderr


def test_lora(model_folder, tmp_path):
    for name in ("train", "valid"):
        (tmp_path / f"{name}.jsonl").write_text((json.dumps({"text": "Hello there"}) + "\n") * 4)
    options = "--train", "--iters", 2, "--num-layers", 1, "--data", tmp_path
    done = run("-m", "mlx_lm.lora", "--model", model_folder, *options, cwd=tmp_path)
    assert (tmp_path / "adapters" / "adapters.safetensors").exists(), done.stderr
