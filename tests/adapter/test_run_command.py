"""`python -m mlx_indexing run`."""

import json
import subprocess
import sys

import pytest

from mlx_indexing.__main__ import main

PROGRAM = """
import sys
import mlx.core as mx
import neighbour

print(__name__, sys.argv[1:], sys.modules["mlx_lm.generate"].make_sampler.__module__)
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
    with pytest.raises(SystemExit, match=message):
        main(["run", *arguments])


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
