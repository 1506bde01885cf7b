"""Constructs that the syntax tree drops or blurs: directives, attributes, keywords and literals."""

import re

from tools.msl.lint.tree import keywords_among, without_nested

_PRAGMA = re.compile(r"#pragma (.*)")
_STRING = re.compile(r'"(?:\\.|[^"\\\n])*"')
_ATTRIBUTES = re.compile(r"\[\[(.*?)\]\]|__attribute__\s*\(\((.*?)\)\)", re.DOTALL)
_NUMBER = re.compile(r"(?<![\w.])\.?\d(?:[eEpP][-+]|[\w.'])*")
_COMPOUND_TYPE = re.compile(r"\b(?:(?:unsigned|signed|short|long)\s+)+(?:char|short|int|long)\b")
_WORD = re.compile(r"\b[A-Za-z_]\w*")


def _blanked(pattern, code):
    return pattern.sub(lambda match: " " * len(match[0]), code)


def _literal_constructs(number):
    is_hexadecimal = number.startswith("0x")
    is_real = re.search(r"[.p]" if is_hexadecimal else r"[.e]", number)
    kind = "real" if is_real else "integer"
    if prefix := re.match(r"0[xb]|0(?=\d)" if kind == "integer" else "0x", number):
        yield f"{kind} literal with prefix {prefix[0]}"
    if suffix := re.search(r"[g-z]+$" if is_hexadecimal and not is_real else r"[a-z]+$", number):
        yield f"{kind} literal with suffix {suffix[0]}"
    if "'" in number:
        yield "digit separator"


def token_constructs(code, library):
    """Yields `(construct, offset)` for preprocessed `code`."""
    for match in _PRAGMA.finditer(code):
        directive = "#" if match[1].startswith("include") else "#pragma "
        yield directive + " ".join(match[1].split()), match.start()
    code = _blanked(_STRING, _blanked(_PRAGMA, code))
    for match in _ATTRIBUTES.finditer(code):
        for attribute in without_nested(match[1] or match[2] or "", "()").split(","):
            yield f"attribute {attribute.partition('(')[0].strip()}", match.start()
    for match in _NUMBER.finditer(code):
        for construct in _literal_constructs(match[0].lower()):
            yield construct, match.start()
    for match in _COMPOUND_TYPE.finditer(code):
        yield f"keyword {' '.join(match[0].split())}", match.start()
    words = {match[0]: match.start() for match in _WORD.finditer(code)}
    for word in keywords_among(words) | {word for word in words if word.startswith("__")}:
        yield f"keyword {word}", words[word]
    for word in words.keys() & library.words:
        yield f"library name {word}", words[word]
