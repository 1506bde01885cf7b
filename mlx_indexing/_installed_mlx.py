"""Which MLX an environment has.

The build runs this file as a script in the user's environment, so it imports neither the package
nor MLX, whose CUDA build loads only where there is a driver.
"""

import contextlib
import importlib.metadata
import importlib.util
import json
import re
import sys
from pathlib import Path
from typing import NamedTuple

# MLX's library and headers come in one of these, which all install the same files.
BACKENDS = ("mlx-metal", "mlx-cpu", "mlx-cuda-12", "mlx-cuda-13")
# Written beside the extension by the build. A checkout may hold one of each for several Pythons.
RECORD_NAME = f"_built_for.{sys.implementation.cache_tag}.json"


class Mlx(NamedTuple):
    version: str
    backend: str | None  # None for an MLX that was built from source, or lacks its backend

    def requirements(self) -> list[str]:
        return [f"{name}=={self.version}" for name in ("mlx", self.backend) if name]

    def __str__(self) -> str:
        return f"MLX {self.version}" + (f" with {self.backend}" if self.backend else "")


def release_of(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


def _has_its_own_library(backend: importlib.metadata.Distribution) -> bool:
    libraries = (file for file in backend.files or () if file.stem == "libmlx")
    return any(Path(file.locate()).stat().st_size == file.size for file in libraries)


def _mlx_distribution() -> importlib.metadata.Distribution | None:
    return next(iter(importlib.metadata.distributions(name="mlx")), None)


def _needs_a_backend() -> bool:
    """PyPI's MLX does. One built from source has its own library, whatever else is there."""
    mlx = _mlx_distribution()
    return mlx is not None and any(line.startswith(BACKENDS) for line in mlx.requires or ())


def installed_backend() -> importlib.metadata.Distribution | None:
    if not _needs_a_backend():
        return None
    found = [each for name in BACKENDS for each in importlib.metadata.distributions(name=name)]
    if len(found) > 1:
        # One has overwritten the others.
        with contextlib.suppress(FileNotFoundError):
            found = list(filter(_has_its_own_library, found)) or found
    return found[0] if found else None


def name_of(backend: importlib.metadata.Distribution | None) -> str | None:
    return backend.name.replace("_", "-") if backend else None


def describe() -> dict[str, object] | None:
    """What the build needs to know, or None if there is no MLX."""
    spec = importlib.util.find_spec("mlx")
    mlx = _mlx_distribution()
    if mlx is None or spec is None or not spec.submodule_search_locations:
        return None
    backend = installed_backend()
    folders = [x for x in spec.submodule_search_locations if Path(x, "share/cmake/MLX").is_dir()]
    is_current = backend is None or backend.version == mlx.version
    return {
        "version": mlx.version,
        "backend": name_of(backend),
        "folder": folders[0] if folders and is_current else None,
        "is_from_pypi": _needs_a_backend(),
    }


if __name__ == "__main__":
    print(json.dumps(describe()))
