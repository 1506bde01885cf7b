"""Finds what Metal 3.1 forbids but the emulator's compiler would accept."""

import re

from tests.msl.build import zig
from tests.msl.scopes import statements, without_templates
from tests.msl.translate import THREADGROUP_VARIABLE, TYPE, strip_comments

_SPACE = r"\b(device|constant|thread|threadgroup)\b"
_FORBIDDEN = {
    "Metal has no double": r"\bdouble\b",
    "Metal has no long long": r"\blong\s+long\b|\b(0x[\da-fA-F]+|\d+)[uU]?(ll|LL)",
    "Metal 3.1 has no lambdas": r"([=(,{]|\breturn)\s*\[[^\[\]]*\]\s*[({]",
    "Metal lacks this C++ feature": (
        r"\b(goto|new|virtual|throw|try|catch|dynamic_cast|typeid|register|thread_local|asm)\b"
        r"|\bdelete\b(?!\s*;)|\bstd::"
    ),
    "Metal reserves this name": r"\b(vertex|fragment)\b",
    "not every Apple GPU has this": r"\bsimd_shuffle_and_fill_\w+",
    "a compiler built-in is not part of Metal": r"\b__builtin_\w+",
}
_QUALIFIERS = r"(?:(?:const|volatile|typename|unsigned|device|constant|thread|threadgroup)\s+)*"
# Formatted code spaces a binary * or & on both sides, and a declarator on one.
_INDIRECTION = re.compile(
    rf"(?<![\w:]){_QUALIFIERS}(?!(?:return|else|case|operator)\b)(?=\w){TYPE}(?:\s+const)?"
    r"(?:(?:\*+|&+)(?=[\s,)>;])|\s+(?:\*+|&)(?=\w)|\s*\([*&]\w*\)\s*\[)"
)
_NOT_A_VARIABLE = re.compile(r"(using|typedef|struct|class|union|enum|namespace|static_assert)\b")


def _preprocess(source):
    """Leaves only what Metal's compiler would see, less its own headers."""
    text = re.sub(r"#\s*(include\s*<metal_\w+>|pragma once)", "", source)
    text = re.sub(r"#\s*include\b", "foreign_include", text)
    flags = ["-E", "-P", "-x", "c++", "-undef", "-D__METAL_VERSION__=310"]
    return re.sub(r"(?m)^\s*#.*", "", zig("clang", *flags, "-", stdin=text).stdout)


def _scope_problem(scope, statement):
    if scope != "kernel" and THREADGROUP_VARIABLE.match(statement):
        return "a threadgroup variable must be declared in a kernel"
    head = without_templates(statement)
    declared = re.split(r"[=;{]", head)[0]
    is_variable = len(declared.split()) > 1 and not (
        _NOT_A_VARIABLE.match(head) or re.search(r"\(|\boperator\b", declared)
    )
    is_static = re.search(r"\bstatic\b", declared)
    if is_variable and is_static and scope in ("kernel", "function"):
        return "Metal has no static local variables"
    is_global = scope == "namespace" or is_static
    if is_variable and is_global and not re.search(r"\bconstant\b", declared):
        return "a program-scope variable must be `constant`"
    return None


def lint(source):
    """Returns a list of problems, each quoting the code at fault."""
    problems = [f"not ASCII: {line.strip()}" for line in source.splitlines() if not line.isascii()]
    code = re.sub(r'"(\\.|[^"\\\n])*"', '""', _preprocess(strip_comments(source)))
    for header in re.findall(r"foreign_include(.*)", code):
        problems.append(f"the source must be self-contained: #include{header}")
    for scope, text in statements(re.sub(r"foreign_include.*", "", code)):
        statement = " ".join(text.split())
        found = [rule for rule, pattern in _FORBIDDEN.items() if re.search(pattern, statement)]
        for declarator in _INDIRECTION.finditer(statement):
            if not re.search(rf"{_SPACE}|\bauto\b", declarator[0]):
                found.append(f"`{declarator[0]}` needs an address space")
        if problem := _scope_problem(scope.kind, statement):
            found.append(problem)
        problems += [f"{rule}: {statement}" for rule in found]
    return problems
