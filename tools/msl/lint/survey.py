"""Lists the language constructs and library names that a Metal source uses.

A construct is a short string. Most are made from whatever Clang says, so a feature that nobody
thought of still gets one: "SwitchStmt", "IfStmt: constexpr", "keyword noexcept".
"""

from tools.msl.lint.library import Library
from tools.msl.lint.nodes import node_constructs
from tools.msl.lint.tokens import token_constructs
from tools.msl.lint.tree import Tree, preprocess

_NEWER_THAN_CPP14 = "[-Wpre-c++17-compat]"


class Survey:
    """The `constructs` of a source, and the `errors` that Clang finds in it."""

    def __init__(self, source):
        self.lines_beyond_ascii = [line for line in source.splitlines() if not line.isascii()]
        code = preprocess(source)
        self._code = code.split("\n")
        self._tree = Tree(code)
        library = Library(self._tree.library)
        self._nodes = node_constructs(self._tree.source, library)
        offsets = dict(token_constructs(code, library))
        self._lines = {name: code.count("\n", 0, offset) + 1 for name, offset in offsets.items()}
        self.errors = []
        for line, severity, message in self._tree.diagnostics:
            if severity == "error":
                self.errors.append(f"{message}: {self._quote(line)}")
            elif message.endswith(_NEWER_THAN_CPP14):
                self._lines[message.removesuffix(_NEWER_THAN_CPP14).strip()] = line
        self.constructs = self._nodes.keys() | self._lines.keys()

    def _quote(self, line):
        return "".join(self._code[line - 1 : line]).strip() if line else "inside the library"

    def example_of(self, construct):
        """A line that uses it, with macros expanded."""
        return self._quote(self._lines.get(construct) or self._tree.line_of(self._nodes[construct]))
