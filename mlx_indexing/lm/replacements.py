"""What each part of the adapter returns."""

from typing import Any, TypeAlias

# From a module or class and a name in it, to what goes there.
Replacements: TypeAlias = dict[tuple[object, str], Any]
