"""Chooses the MLX to build for: the user's own, or the newest tested one if they have none."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

# Each tested MLX, oldest first, and a nanobind whose internals match its own.
NANOBIND_FOR_MLX = {"0.32.2": "2.15.0", "0.32.3": "3.1.0", "0.32.4": "3.1.0", "0.32.5": "3.1.0"}
OLDEST, *_, NEWEST = NANOBIND_FOR_MLX
DEFAULT_BACKEND = "mlx-metal" if sys.platform == "darwin" else "mlx-cpu"
# How the build backend passes its `python` setting to setup.py.
PYTHON_VARIABLE = "MLX_INDEXING_TARGET_PYTHON"

_PROBE = Path(__file__).parents[1] / "mlx_indexing" / "_installed_mlx.py"
# Importing it by name would import the package, which is not built yet.
_installed_mlx = runpy.run_path(str(_PROBE))
Mlx, RECORD_NAME = _installed_mlx["Mlx"], _installed_mlx["RECORD_NAME"]
release_of = _installed_mlx["release_of"]


class Target(NamedTuple):
    mlx: Any  # an Mlx
    folder: str | None  # of its headers and library; None if the build must fetch them

    def nanobind(self) -> str:
        """A newer MLX is tried with the nanobind of the newest tested one."""
        known = [
            each for each in NANOBIND_FOR_MLX if release_of(each) <= release_of(self.mlx.version)
        ]
        return f"nanobind=={NANOBIND_FOR_MLX[known[-1]]}"

    def build_requirements(self) -> list[str]:
        return [self.nanobind(), *([] if self.folder else self.mlx.requirements())]

    def find_folder(self) -> str:
        """Once the build's requirements are installed."""
        if self.folder:
            return self.folder
        found = _installed_mlx["describe"]()
        if not found or not found["folder"] or found["version"] != self.mlx.version:
            sys.exit(
                f"Without build isolation, first install {' '.join(self.build_requirements())}"
            )
        return str(found["folder"])


def choose_target() -> Target:
    # pip hides the user's packages from a build by environment variables, which -E ignores.
    command = [os.environ.get(PYTHON_VARIABLE, sys.executable), "-E", "-P", str(_PROBE)]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    if found is None:
        return Target(Mlx(NEWEST, DEFAULT_BACKEND), None)
    version, backend, folder = found["version"], found["backend"], found["folder"]
    if release_of(version) < release_of(OLDEST):
        upgrade = " ".join(Mlx(NEWEST, backend).requirements())
        sys.exit(
            f"mlx_indexing needs MLX {OLDEST} or later, but {version} is installed. "
            f"Run `pip install {upgrade}` first, or use another environment."
        )
    if not folder and not found["is_from_pypi"]:
        sys.exit(
            f"This MLX {version} has no C++ headers and library in its package, so mlx_indexing "
            "cannot be built for it. Install MLX with pip, from PyPI or from its source."
        )
    return Target(Mlx(version, backend if backend or folder else DEFAULT_BACKEND), folder)


if __name__ == "__main__":
    print(*Mlx(NEWEST, DEFAULT_BACKEND).requirements())
