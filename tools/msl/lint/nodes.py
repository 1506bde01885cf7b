"""Constructs from the syntax tree: each node's kind, its flags, and the shape of its type."""

import functools
import re

from tools.msl.lint.tree import without_nested

# These stay forbidden even if Clang, recovering from an error, should find one in MLX's kernels.
# Since Metal 4.1, a method's object is not `thread` unless it says so.
NO_ADDRESS_SPACE = "pointer, reference or method with no address space"
NOT_CONSTANT = "program-scope variable that is not `constant`"
STATIC_LOCAL = "static local variable"
FORBIDDEN = {NO_ADDRESS_SPACE, NOT_CONSTANT, STATIC_LOCAL}

_SPACES = {
    "__global": "device",
    "__constant": "constant",
    "__local": "threadgroup",
    "__private": "thread",
}
_FUNCTIONS = {"FunctionDecl", "CXXMethodDecl", "CXXConstructorDecl", "CXXConversionDecl"}
_STRUCTS = {
    "CXXRecordDecl",
    "ClassTemplateSpecializationDecl",
    "ClassTemplatePartialSpecializationDecl",
}
_BASES = {"public", "protected", "private", "virtual"}
_NAME_USES = {"DeclRefExpr", "UnresolvedLookupExpr"}
# Clang's notes on a node, and its copies of what is written elsewhere.
_BOOKKEEPING = re.compile(
    r"\w+Type|DefinitionData|Function|CXXMethod|Namespace|ClassTemplateSpecialization"
    r"|inherited|original|target|value"
)
_NOT_AS_WRITTEN = re.compile(r"implicit |.*\bcontains-errors\b")
_ADDRESS = re.compile(r" (0x\w+)")
# As written, and then with aliases resolved.
_TYPE = re.compile(r"'([^']*)'(?::'([^']*)')?")
_HEAD_FLAG = re.compile(r"\b(constexpr|struct|class|union|inline|explicit_specialization)\b")
_NOT_A_FLAG = re.compile(
    r"'[^' ]*\w[^']*'(:'[^']*')?"  # A type or a name. An operator stays.
    r"|(?<=[.>])\w.*| Compute.*|(?<!')\(.*|\b\d+\b"  # A member's name, or a remark.
    # Results of Clang's analysis, which nobody writes.
    r"|\b(lvalue|xvalue|vectorcomponent|adl|cannot overflow|nrvo_candidate)\b"
    r"|FPContractMode=\d"  # The effect of a pragma, which counts as such.
)


def _type_of(details):
    """Without template arguments, array extents or a vector's width."""
    match = _TYPE.search(details)
    type_ = without_nested(match[2] or match[1], "<>") if match else ""
    return re.sub(r"__attribute__\(\(.*?\)\)\)|(?<=\[)[^\]]*", "", type_)


def _space_of(type_):
    return next((_SPACES[word] for word in type_.split() if word in _SPACES), "")


def _typed(role, type_):
    """A field of `const __global float *[]` is a "FieldDecl of type device T * []"."""
    base = re.match(r"[^*&(\[]*", type_)[0]
    declarators = re.findall(r"&&|[*&()]|\[\]", type_[len(base) :])
    space = _space_of(base)
    if {"*", "&", "&&"}.isdisjoint(declarators):
        space = "" if space == "thread" else space
    elif not space and "auto" not in base.split():
        return NO_ADDRESS_SPACE
    return " ".join(filter(None, [role, "of type", space, "T", *declarators]))


def _declaration_constructs(kind, details, scope):
    # The head holds the name among its flags. So does the tail of a template's parameter.
    head, _, rest = details.partition("'")
    tail = rest.rpartition("'")[2]
    flags = _HEAD_FLAG.findall(head) + ([] if kind.endswith("TemplateParmDecl") else tail.split())
    yield f"{kind} in {scope}"
    yield from (f"{kind}: {flag}" for flag in flags)
    if "invalid" in head.split():
        return  # Clang has guessed the type.
    type_ = _type_of(details)
    if kind in _FUNCTIONS:
        yield _typed("result", type_.partition("(")[0])
        if "__generic" in type_.rpartition(")")[2] and "static" not in flags:
            yield NO_ADDRESS_SPACE
        if operator := re.search(r"\boperator[^\w\s]\S*", head):
            yield f"{operator[0]} in {scope}"
    elif kind.startswith("Var") and type_:
        yield _typed(f"variable in {scope}", type_)
        if scope != "function" and _space_of(type_.rpartition("*")[2]) != "constant":
            yield NOT_CONSTANT
        if scope == "function" and "static" in flags:
            yield STATIC_LOCAL
    elif type_:
        yield _typed(kind, type_)


def _statement_constructs(kind, details):
    yield kind
    if kind.endswith("CastExpr"):
        flags = re.findall(r"<(\w+)(?: \(.*\))?>[\w ]*$", details)
    else:
        flags = [] if kind.endswith("Literal") else _NOT_A_FLAG.sub("", details).split()
    yield from (f"{kind}: {flag}" for flag in flags)
    is_explicit_cast = kind.endswith("CastExpr") and kind != "ImplicitCastExpr"
    if is_explicit_cast or (kind == "TemplateArgument" and details.startswith("type ")):
        yield _typed(kind, _type_of(details))


@functools.cache
def _own_constructs(kind, details, scope):
    """None for a node that is left out together with its children."""
    if _BOOKKEEPING.fullmatch(kind) or _NOT_AS_WRITTEN.match(details):
        return None
    if kind in _BASES:
        return ("base class",)
    if kind.endswith("Decl"):
        return tuple(_declaration_constructs(kind, details, scope))
    return tuple(_statement_constructs(kind, details))


def _space_conversions(node, parent):
    """OpenCL converts a struct to its generic address space in order to copy it as a whole."""
    space = _space_of(_type_of(node.children[0].details)) or "thread"
    is_assignment = parent.kind == "CXXOperatorCallExpr" and "'='" in parent.details
    if is_assignment and node is parent.children[1]:
        yield f"struct copied to {space}"
    elif is_assignment or parent.kind == "CXXConstructExpr":
        yield f"struct copied from {space}"
    elif space != "thread":
        yield f"{space} address converted in {parent.kind}"


def node_constructs(declarations, library):
    """Returns `{construct: the first node that has it}`."""
    found = {}

    def visit(node, parent, scope):
        constructs = _own_constructs(node.kind, _ADDRESS.sub("", node.details), scope)
        if constructs is None:
            return
        if node.kind in _NAME_USES:
            names = map(library.by_address.get, _ADDRESS.findall(node.details))
            constructs += tuple(f"library name {name}" for name in names if name)
        elif "<AddressSpaceConversion>" in node.details:
            constructs += tuple(_space_conversions(node, parent))
        elif node.kind in _FUNCTIONS:
            scope = "function"
        elif node.kind in _STRUCTS:
            scope = "struct"
        for construct in constructs:
            found.setdefault(construct, node)
        for child in node.children:
            visit(child, node, scope)

    for declaration in declarations:
        visit(declaration, None, "namespace")
    return found
