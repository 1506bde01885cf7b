"""`python -m mlx_indexing run`: an unchanged program under the patch."""

import importlib
import importlib.util
import runpy
import sys
from pathlib import Path

from mlx_indexing.patching.routing import patch

USAGE = "usage: python -m mlx_indexing run [-m module | script] [argument ...]"


def _run_module(name: str) -> None:
    if name.startswith("mlx_lm.") and hasattr(module := importlib.import_module(name), "main"):
        # Running its file again would define a second, unpatched copy of its classes.
        module.main()
    else:
        runpy.run_module(name, run_name="__main__", alter_sys=True)


def _is_module(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except (ImportError, ValueError):
        return False


def main(argv: list[str]) -> int:
    if argv[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    is_module = argv[:1] == ["-m"]
    command = argv[1:] if is_module else argv
    if not command:
        sys.exit(USAGE)
    program = command[0]
    if not (_is_module(program) if is_module else Path(program).exists()):
        sys.exit(f"[run] there is no {'module' if is_module else 'script'} {program!r}\n{USAGE}")
    sys.argv = command
    patch(mlx_lm=_is_module("mlx_lm"))
    if is_module:
        _run_module(program)
    else:
        # As Python does, the script's folder takes the place of the working directory.
        sys.path[: not sys.flags.safe_path] = [str(Path(program).resolve().parent)]
        runpy.run_path(program, run_name="__main__")
    return 0
