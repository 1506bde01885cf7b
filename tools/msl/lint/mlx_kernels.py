"""What the kernels in MLX's installed wheel use. Apple's compiler builds those on every Mac."""

import functools
import json
import re
from pathlib import Path

from tools.emulator.compiler import toolchain_digest
from tools.msl.build import BUILD, cached, digest, package_directory
from tools.msl.lint.survey import Survey

FOLDER = "mlx/backend/metal/kernels"

_INCLUDE = re.compile(rf'#include "{FOLDER}/(.+)"')
# Between these lines the compiler drops its restrictions, for the sake of Apple's own headers.
_INTERNALS = re.compile(r"#pragma METAL internals : enable.*?internals : disable", re.DOTALL)


def kernel_folder():
    return package_directory("mlx") / "include" / FOLDER


def _needs_metal_4(header):
    return "nax" in header.stem.split("_")


def mlx_source():
    """All headers as one source. Most expect utils.h to come first."""
    folder, seen = kernel_folder(), set()

    def expand(header):
        if header in seen or _needs_metal_4(header):
            return ""
        seen.add(header)
        text = _INTERNALS.sub("", header.read_text("utf-8"))
        return _INCLUDE.sub(lambda include: expand(folder / include[1]), text) + "\n"

    return "".join(map(expand, [folder / "utils.h", *sorted(folder.rglob("*.h"))]))


@functools.cache
def mlx_constructs():
    """The stand-in library lacks some names. An expression that needs one counts for nothing."""
    source = mlx_source()
    tools = (file.read_text() for file in sorted(Path(__file__).parent.glob("*.py")))

    def make(path):
        path.write_text(json.dumps(sorted(Survey(source).constructs), indent=0))

    path = BUILD / "lint" / f"{digest(toolchain_digest(), source, *tools)}.json"
    return frozenset(json.loads(cached(path, make).read_text()))
