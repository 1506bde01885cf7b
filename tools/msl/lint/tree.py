"""Clang's syntax tree of a Metal source, read as C++ for OpenCL with the emulator's library.

The tree is parsed from Clang's text dump, which is a tenth the size of its JSON dump.
"""

import functools
import re
import subprocess
from typing import NamedTuple

from tools.emulator.compiler import AS_OPENCL, TARGET, replace_vector_constructors
from tools.msl.build import package_directory, zig

_MARKER = "source_starts_here"
_PREFIX = f"""#include <metal_stdlib>
#pragma OPENCL EXTENSION __cl_clang_non_portable_kernel_param_types : enable
namespace {_MARKER} {{}}
#line 1
"""
_DUMP = [
    *("-fsyntax-only", "-fno-spell-checking", "-Xclang", "-ast-dump"),
    # Clang takes much of later standards as extensions, some of which leave no node.
    *("-Wpre-c++17-compat", "-Werror=c++20-extensions", "-Werror=c99-extensions"),
]
# Indentation, kind, address, places in the source, and details.
_LINE = re.compile(
    r"^([|` -]*)(?:array_filler: )?(\w+)(?: (0x\w+))?(?: (?:parent|prev) 0x\w+)*"
    r"((?: <(?:[^<>\n]++|<[^<>\n]*>)*+>)?(?: <invalid sloc>| [^\s']+:\d+)?) ?(.*)",
    re.MULTILINE,
)
_PLACE = re.compile(r"(<[\w -]+>|[^\s<,:]+):(\d+)(?::\d+)?")
_DIAGNOSTIC = re.compile(r"^(?:<stdin>:(\d+))?.*?: (?:fatal )?(error|warning): (.*)", re.MULTILINE)


class Node(NamedTuple):
    kind: str
    address: str
    details: str  # What the dump says after the node's place.
    children: list
    row: int  # Of the dump.


class Diagnostic(NamedTuple):
    line: int  # 0 inside the library.
    severity: str
    message: str


def without_nested(text, brackets):
    """Removes each pair of `brackets`, such as "<>", with all that it holds."""
    innermost = rf"\{brackets[0]}[^{brackets}]*\{brackets[1]}"
    while (shorter := re.sub(innermost, "", text)) != text:
        text = shorter
    return text


def preprocess(source):
    """Expands macros as for Metal 3.1. An #include is not followed, and becomes a #pragma."""
    text = re.sub(r"(?m)^[ \t]*#\s*include\b", "#pragma include", source)
    text = re.sub(r"#\s*pragma once", "", text)
    flags = ["-E", "-P", "-x", "c++", "-undef", "-D__METAL__", "-D__METAL_VERSION__=310"]
    return zig("clang", *flags, "-", stdin=text).stdout


def keywords_among(words):
    """Those that Clang does not take for identifiers."""
    flags = ["-x", "c++", "-std=gnu++20", "-undef", "-fsyntax-only", "-Xclang", "-dump-tokens"]
    tokens = zig("clang", *flags, "-", stdin=" ".join(words)).stderr
    return set(words) - set(re.findall(r"(?m)^identifier '(\w+)'", tokens))


class Tree:
    """Holds the top-level declarations of the `library` and of the `source`.

    An error raises nothing: Clang drops what it cannot read, and lists it in `diagnostics`.
    """

    def __init__(self, code):
        command = [package_directory("ziglang") / "zig", "clang", *TARGET, *AS_OPENCL, *_DUMP, "-"]
        text = _PREFIX + replace_vector_constructors(code)
        done = subprocess.run(command, input=text, capture_output=True, text=True)
        self.diagnostics = [
            Diagnostic(int(line or 0), *rest) for line, *rest in _DIAGNOSTIC.findall(done.stderr)
        ]
        self._rows = _LINE.findall(done.stdout)
        top = []
        siblings = {2: top}
        for row, (indent, kind, address, _, details) in enumerate(self._rows[1:], 1):
            siblings[len(indent) + 2] = children = []
            siblings[len(indent)].append(Node(kind, address, details, children, row))
        start = [node.details for node in top].index(_MARKER)
        self.library, self.source = top[:start], top[start + 1 :]

    @functools.cached_property
    def _lines(self):
        # The dump leaves out whatever a place shares with the one before.
        lines, file, line = [], "", 0
        for _, _, _, places, _ in self._rows:
            found = []
            for name, number in _PLACE.findall(places):
                file = file if name in ("line", "col") else name
                if file == "<stdin>":
                    line = line if name == "col" else int(number)
                    found.append(line)
            lines.append(found[0] if found else line)
        return lines

    def line_of(self, node):
        return self._lines[node.row]
