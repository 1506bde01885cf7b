"""Compiles the job runner, once for each state of its sources."""

import functools
import os
from pathlib import Path

from tools.msl.build import BUILD, ROOT, cached, digest, package_directory, parallel_map, run_tool

HERE = Path(__file__).parent
_FLAGS = [
    *("-std=c++20", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-DMI_LEVEL=baseline"),
    f"-I{ROOT / 'csrc'}",
]
_CXX = os.environ.get("CXX", "c++")


def _runner(name, *command):
    sources = [HERE / "runner.cpp", *sorted(ROOT.glob("csrc/cpu/**/*.cpp"))]
    headers = sorted(ROOT.glob("csrc/**/*.h"))
    state = digest(*command, *(path.read_text() for path in headers))

    def compile_one(source):
        target = BUILD / "native" / f"{digest(state, source.read_text())}.o"
        return cached(target, lambda path: run_tool(*command, *_FLAGS, "-c", source, "-o", path))

    objects = parallel_map(compile_one, sources)
    target = BUILD / "native" / f"{digest(*map(str, objects))}-{name}"
    return cached(target, lambda path: run_tool(*command, *objects, "-o", path))


@functools.cache
def neon_runner():
    zig = str(package_directory("ziglang") / "zig")
    return _runner("neon", zig, "c++", "-target", "aarch64-linux-musl", "-O2", "-g0")


@functools.cache
def thread_sanitizer_runner():
    return _runner("tsan", _CXX, "-O1", "-g1", "-fsanitize=thread", "-pthread")
