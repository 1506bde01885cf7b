"""The names that the stand-in for Metal's standard library declares."""

import functools
import re

from tools.emulator.compiler import STAND_IN

_UNLINKED = re.compile(r"(Typedef|TypeAlias|CXXRecord|Enum|(Class|Var|TypeAlias)Template)Decl")
_SCOPES = {"NamespaceDecl", "CXXRecordDecl", "ClassTemplateSpecializationDecl"}


@functools.cache
def _macros():
    text = "".join(header.read_text() for header in STAND_IN.iterdir())
    return frozenset(re.findall(r"#define ([A-Z]\w+)", text))


class Library:
    """Names leave out `metal::`.

    The tree links a use of a function or a value to its declaration: `by_address` names those. It
    has no links to types, traits and macros, so `words` holds their spellings.
    """

    def __init__(self, declarations):
        self.by_address = {}
        self.words = set(_macros())
        self._add(declarations, "")

    def _add(self, declarations, prefix):
        for node in declarations:
            if not node.kind.endswith("Decl") or node.kind == "ParmVarDecl":
                continue
            name = re.split(r" ?'| definition", node.details)[0].rpartition(" ")[2]
            self.by_address[node.address] = prefix + name
            if _UNLINKED.fullmatch(node.kind) and not prefix:
                self.words.add(name)
            is_nested = node.kind in _SCOPES and name != "metal"
            self._add(node.children, f"{prefix}{name}::" if is_nested else prefix)
