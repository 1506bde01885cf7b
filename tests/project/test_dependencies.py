"""Imports and includes point one way, from each layer to those below it."""

import ast
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.checkout

ROOT = Path(__file__).parents[2]

MUST_NOT_IMPORT = {
    "mlx_indexing": {"tools", "tests", "pytest"},
    "examples": {"tools", "tests", "pytest"},
    "tools": {"tests", "pytest"},
}

# What each folder may include from csrc/, besides its own files.
MAY_INCLUDE = {
    "csrc/shared": set(),
    "csrc/core": {"shared"},
    "csrc/cpu": {"core", "shared"},
    "csrc/gpu": {"core", "shared"},
    "csrc/primitives": {"cpu", "gpu", "core", "shared"},
    "csrc/testing": {"cpu", "gpu", "core", "shared"},
    "csrc": {"primitives", "cpu", "gpu", "core", "shared"},  # the files at its top
    "metal_kernels": {"shared"},
}
# The one place where the product meets its test rig.
BINDS_THE_RIG = ("csrc/bindings.cpp", "csrc/testing")


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("package", MUST_NOT_IMPORT)
def test_python_imports(package):
    imports = [
        (path.relative_to(ROOT).as_posix(), name)
        for path in (ROOT / package).rglob("*.py")
        for name in imported_packages(path)
    ]
    assert imports
    assert [(file, name) for file, name in imports if name in MUST_NOT_IMPORT[package]] == []


def layer_of(path):
    """Its top folder, or in csrc/ the one below that."""
    folders = path.resolve().parent.relative_to(ROOT.resolve()).parts
    return "/".join(folders[: 2 if folders[0] == "csrc" else 1])


def included_files(path):
    """Those of this repository, looked up as the compiler would."""
    for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(), re.MULTILINE):
        places = (folder / name for folder in (path.parent, ROOT / "csrc", ROOT))
        if found := next(filter(Path.is_file, places), None):
            yield found


def test_cpp_and_metal_includes():
    crossings = [
        (path, layer_of(included))
        for folder in ("csrc", "metal_kernels")
        for suffix in ("h", "cpp", "metal")
        for path in (ROOT / folder).rglob(f"*.{suffix}")
        for included in included_files(path)
        if layer_of(included) != layer_of(path)
    ]
    against_the_order = [
        (path.relative_to(ROOT).as_posix(), layer)
        for path, layer in crossings
        if layer.removeprefix("csrc/") not in MAY_INCLUDE[layer_of(path)]
    ]
    assert against_the_order == [BINDS_THE_RIG]
