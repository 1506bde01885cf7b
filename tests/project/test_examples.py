"""The examples, run briefly as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.checkout

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(script, *arguments, status=0):
    command = [sys.executable, str(EXAMPLES / script), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


@pytest.mark.parametrize(
    ("script", "options"),
    [
        ("graph_attention.py", "--nodes 200 --degree 6"),
        ("moe_routing.py", "--tokens 256 --experts 8"),
        ("linear_recurrence.py", "--rows 2 --length 64"),
    ],
)
def test_training_examples_learn_as_stock_mlx_does(script, options):
    output = run(script, *options.split(), "--steps", "10")
    stock, ours = ([float(x) for x in pair] for pair in re.findall(r"(\S+) -> (\S+),", output))
    assert ours == pytest.approx(stock, rel=0.02)
    assert ours[1] < 0.9 * ours[0]
    assert "Speed-up per step" in output


@pytest.mark.model
def test_sampler_gives_each_prompt_its_own_settings_and_seed():
    prompt, short = "Name a colour.", ["--max-tokens", "8"]
    output = run(
        "llm_sampler.py",
        *["Hi", prompt, prompt, *short, "--temperature", "0,2,2", "--seed", "0,5,6"],
    )
    alone = run("llm_sampler.py", prompt, *short, "--temperature", "2", "--seed", "5")

    def texts(output):
        return re.findall(rf"> {prompt}\n(.+?)\n\n(?=> |\d+ tokens)", output, re.DOTALL)

    same_seed, other_seed = texts(output)
    assert texts(alone) == [same_seed]
    assert same_seed != other_seed
    assert re.search(r"tokens a second\nSampler: .* mlx-lm's takes", output)


def test_sampler_refuses_a_wrong_number_of_settings():
    errors = run("llm_sampler.py", "a", "b", "--top-p", "0.1,0.2,0.3", status=2)
    assert "--top-p has 3 values for 2 prompts" in errors
