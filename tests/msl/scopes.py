"""Splits comment-free MSL into statements, and tells which scope each is in."""

import re
from typing import NamedTuple


class Scope(NamedTuple):
    kind: str  # "namespace", "struct", "kernel" or "function".
    name: str = ""


def without_templates(statement):
    while (shorter := re.sub(r"<[^<>]*>", "", statement)) != statement:
        statement = shorter
    return re.sub(r"^\s*((public|private|protected)\s*:|template\b)\s*", "", statement).strip()


def _opened_by(statement, outer):
    head = without_templates(re.sub(r"(?m)^\s*#.*", "", statement))
    if re.search(r"\bnamespace\b", head):
        return Scope("namespace")
    if struct := re.search(
        r"(?<!enum )\b(?:struct|class|union)\b\s*(?:alignas\(.*?\))?\s*(\w*)", head
    ):
        return Scope("struct", struct[1])
    return Scope("kernel" if head.startswith("kernel ") or outer.kind == "kernel" else "function")


def statements(code):
    """Yields `(scope, text)`. The texts end at braces and semicolons, and add up to `code`."""
    scopes = [Scope("namespace")]
    for text in re.findall(r"[^;{}]*[;{}]|[^;{}]+$", code):
        yield scopes[-1], text
        if text.endswith("{"):
            scopes.append(_opened_by(text, scopes[-1]))
        elif text.endswith("}") and len(scopes) > 1:
            scopes.pop()
