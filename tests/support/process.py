"""Runs a script in a fresh interpreter, for behaviour that ends or damages a process."""

import os
import subprocess
import sys
import textwrap

PRELUDE = "import mlx.core as mx\nimport numpy as np\nimport mlx_indexing as mi\n"
# Only a hang takes this long.
PATIENCE = 300


def start(script, prelude=PRELUDE, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", prelude + textwrap.dedent(script)],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    try:
        stdout, stderr = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run(script, prelude=PRELUDE, **environment):
    return finish(start(script, prelude, **environment))


def output_of(script, prelude=PRELUDE, **environment):
    """What a script prints, given that it succeeds."""
    result = run(script, prelude, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
