"""Finds the parts of MSL that no other compiler takes: kernel signatures and threadgroup variables.

Every rewrite keeps line numbers, so that messages point into the original source.
"""

import re
from dataclasses import dataclass

from tools.msl.build import CompileError

GRID_BUILTINS = {
    "thread_position_in_grid",
    "thread_position_in_threadgroup",
    "threadgroup_position_in_grid",
    "threadgroups_per_grid",
    "threads_per_threadgroup",
}
INDEX_BUILTINS = {
    "simdgroup_index_in_threadgroup",
    "thread_index_in_simdgroup",
    "thread_index_in_threadgroup",
}
# A type without its qualifiers, such as `mi::Pair<Value<T>, 2>::Sum`.
_TYPE = r"(?:[\w:]|<(?:[^<>;]|<(?:[^<>;]|<[^<>;]*>)*>)*>)+"

_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.S)
_KERNEL = re.compile(r"\bkernel\s+void\s+(\w+)\s*\(([^{};]*)\)\s*\{")
_PARAMETER = re.compile(r"\s*([^\[\]]+?)\s*\b(\w+)\s*\[\[\s*(\w+)(?:\((\d+)\))?\s*\]\]\s*(?:,|$)")
_THREADGROUP_VARIABLE = re.compile(
    rf"\bthreadgroup\s+((?:typename\s+)?{_TYPE})\s+(\w+)\s*((?:\[[^\]]*\])*)\s*([;,=])"
)


@dataclass(frozen=True)
class Buffer:
    type: str
    name: str
    index: int

    @property
    def is_reference(self):
        return self.type.endswith("&")

    @property
    def pointee(self):
        return re.sub(r"\s*[*&]\s*(const)?$", "", self.type)

    @property
    def is_writable(self):
        return not re.search(r"\b(const|constant)\b", self.pointee)


@dataclass(frozen=True)
class Builtin:
    type: str
    name: str
    attribute: str

    def declaration(self):
        """A local variable, read from the function `msl_<attribute>(axis)` of the target."""
        width = int(self.type[-1]) if self.type[-1].isdigit() else 1
        values = ", ".join(f"msl_{self.attribute}({axis})" for axis in range(width))
        return f"{self.type} {self.name} = {self.type.split()[-1]}({values});"


@dataclass(frozen=True)
class Kernel:
    name: str
    buffers: tuple[Buffer, ...]
    builtins: tuple[Builtin, ...]


def strip_comments(source):
    return _COMMENT.sub(lambda match: match[1] or " " + "\n" * match[0].count("\n"), source)


def _parse_kernel(match):
    name, parameters = match[1], " ".join(match[2].split())
    if unparsed := _PARAMETER.sub("", parameters):
        raise CompileError(f"kernel {name}: cannot read the parameter `{unparsed}`")
    buffers, builtins = [], []
    for type_, parameter, attribute, index in _PARAMETER.findall(parameters):
        if attribute == "buffer" and re.search(r"\bdevice\b.*\*|\bconstant\b.*[*&]", type_):
            buffers.append(Buffer(type_, parameter, int(index)))
        elif attribute in GRID_BUILTINS | INDEX_BUILTINS:
            width = "[23]?" if attribute in GRID_BUILTINS else ""
            if not re.fullmatch(rf"(const )?(uint|ushort){width}", type_):
                raise CompileError(f"kernel {name}: [[{attribute}]] cannot be a {type_}")
            builtins.append(Builtin(type_, parameter, attribute))
        else:
            raise CompileError(f"kernel {name}: unsupported `{type_} {parameter} [[{attribute}]]`")
    if len({buffer.index for buffer in buffers}) < len(buffers):
        raise CompileError(f"kernel {name}: two parameters share a buffer index")
    if len({b.type[-1] for b in builtins if b.attribute in GRID_BUILTINS}) > 1:
        raise CompileError(f"kernel {name}: grid positions and sizes must have one vector width")
    return Kernel(name, tuple(buffers), tuple(builtins))


def find_kernels(source):
    kernels = map(_parse_kernel, _KERNEL.finditer(strip_comments(source)))
    return {kernel.name: kernel for kernel in kernels}


def translate(source, open_kernel, declare_threadgroup):
    """Rewrites `source` for another compiler.

    `open_kernel(kernel)` replaces a signature and its opening brace, and
    `declare_threadgroup(type, name, extents)` replaces the declaration of a threadgroup variable.
    """

    def signature(match):
        kernel = _parse_kernel(match)
        builtins = " ".join(builtin.declaration() for builtin in kernel.builtins)
        return f"{open_kernel(kernel)} {builtins}" + "\n" * match[0].count("\n")

    def variable(match):
        if match[4] == ";":
            parts = (" ".join(part.split()) for part in match.groups()[:3])
            return declare_threadgroup(*parts) + "\n" * match[0].count("\n")
        if match.string[: match.start()].rstrip().endswith((";", "{", "}")):
            raise CompileError(f"`{match[0]}`: declare one threadgroup variable, uninitialised")
        return match[0]  # An array parameter.

    source = re.sub(r"#\s*pragma once", "", strip_comments(source))
    return _KERNEL.sub(signature, _THREADGROUP_VARIABLE.sub(variable, source))
