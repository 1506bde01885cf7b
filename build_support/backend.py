"""setuptools' build backend, with requirements that depend on the user's MLX.

`-C python=PATH` names the interpreter of the environment to build for. By default pip needs no such
setting, because it builds with that interpreter.
"""

import functools
import os
import shutil
import sys
from collections.abc import Callable
from typing import Any

from mlx_target import PYTHON_VARIABLE, choose_target
from setuptools import build_meta
from setuptools.build_meta import build_sdist, get_requires_for_build_sdist  # noqa: F401


def _read_python_setting(config_settings: dict[str, Any] | None) -> None:
    python = (config_settings or {}).get("python")
    if python is not None:
        if not (os.path.isabs(python) and shutil.which(python)):
            sys.exit(f"-C python= needs the absolute path of an interpreter, but got {python!r}")
        os.environ[PYTHON_VARIABLE] = python
    elif "UV" in os.environ and choose_target().folder is None:
        # To guess would be to replace whichever MLX is there.
        sys.exit(
            "uv hides your environment from the build, so it cannot tell which MLX you have. "
            'Add -C python="$(uv python find)" to `uv pip install`. In a project, name your MLX in '
            "[tool.uv.extra-build-dependencies], as docs/install.md shows."
        )
    elif "pip-build-env-" in sys.prefix:
        sys.exit(
            "pip's venv-isolation hides your environment from the build, so it cannot tell which "
            'MLX you have. Add -C python="$(command -v python)" to the command.'
        )


def _for_the_target(hook: Callable[..., str]) -> Callable[..., str]:
    @functools.wraps(hook)
    def run(directory: str, config_settings: Any = None, *args: Any, **kwargs: Any) -> str:
        _read_python_setting(config_settings)
        return hook(directory, config_settings, *args, **kwargs)

    return run


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    _read_python_setting(config_settings)
    return choose_target().build_requirements()


get_requires_for_build_editable = get_requires_for_build_wheel
prepare_metadata_for_build_wheel = _for_the_target(build_meta.prepare_metadata_for_build_wheel)
prepare_metadata_for_build_editable = _for_the_target(
    build_meta.prepare_metadata_for_build_editable
)
build_wheel = _for_the_target(build_meta.build_wheel)
build_editable = _for_the_target(build_meta.build_editable)
