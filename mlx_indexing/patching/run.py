"""`python -m mlx_indexing run`: an unchanged program under the patch."""

import importlib
import importlib.util
import runpy
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from mlx_indexing.patching.routing import patch

USAGE = "usage: python -m mlx_indexing run [-m module | script] [argument ...]"


class _PatchMlxLmOnImport:
    """Importing mlx-lm any earlier would miss what the program sets first, such as HF_HOME."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "mlx_lm":
            return None
        # An editable install has a finder of its own.
        specs = (each.find_spec(name, path) for each in sys.meta_path if each is not self)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.origin:
            spec.loader = _PatchingLoader(name, spec.origin)
        return spec


class _PatchingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        patch(mlx_lm=True)


def _run_module(name: str) -> None:
    # This imports the packages above the module.
    try:
        exists = importlib.util.find_spec(name) is not None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        exists = False
    if not exists:
        sys.exit(f"[run] there is no module {name!r}\n{USAGE}")
    if name.startswith("mlx_lm.") and hasattr(module := importlib.import_module(name), "main"):
        # Running its file again would define a second, unpatched copy of its classes.
        module.main()
    else:
        runpy.run_module(name, run_name="__main__", alter_sys=True)


def main(argv: list[str]) -> int:
    if argv[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    is_module = argv[:1] == ["-m"]
    command = argv[1:] if is_module else argv
    if not command:
        sys.exit(USAGE)
    program = command[0]
    if not is_module and not Path(program).exists():
        sys.exit(f"[run] there is no script {program!r}\n{USAGE}")
    sys.argv = command
    patch()
    sys.meta_path.insert(0, _PatchMlxLmOnImport())
    if is_module:
        _run_module(program)
    else:
        # As Python does, the script's folder takes the place of the working directory.
        sys.path[: not sys.flags.safe_path] = [str(Path(program).resolve().parent)]
        runpy.run_path(program, run_name="__main__")
    return 0
