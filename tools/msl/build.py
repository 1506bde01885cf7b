"""Running compilers, and caching what they make under build/."""

import hashlib
import importlib.util
import os
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"


class CompileError(Exception):
    """Source was rejected; the message is the compiler's."""


def package_directory(name):
    spec = importlib.util.find_spec(name)
    if spec is None:
        raise ModuleNotFoundError(f"{name} is missing: install the `test` extra")
    return Path(next(iter(spec.submodule_search_locations)))


def run_tool(*command, stdin=""):
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise CompileError(done.stderr or done.stdout)
    return done


def zig(*arguments, stdin=""):
    return run_tool(package_directory("ziglang") / "zig", *arguments, stdin=stdin)


def digest(*texts):
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:24]


def cached(path, make):
    """Returns `path`, first calling `make(temporary)` and renaming the result if it is missing.

    The rename is atomic, so concurrent processes at worst repeat each other's work.
    """
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f"{uuid.uuid4().hex}-{path.name}")
        try:
            make(temporary)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    return path


def parallel_map(function, items):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(function, items))


def shipped_source(library):
    from mlx_indexing._metal_sources import library_source

    return library_source(library)
