"""Reads one cell of a row: as text, or as the list or object that was saved in it as text."""

import ast
import json
import math
import re
import warnings
from contextlib import suppress
from typing import Any

# pandas saves Python's repr. Where the list is a NumPy array, it has no commas, and a nested one is `array(…)`.
_REPR_PART = re.compile(
    r"""(?P<item>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\})(?P<gap>\s+(?=['"{]))?|\barray(?=\()|,\s*dtype=[\w'<]+"""
)
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def as_text(value: Any) -> str:
    """Returns a cell as text. A missing value is blank, and a float from JSON keeps its spelling."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(getattr(value, "text", value))


def unpack(value: Any) -> Any:
    """Returns the list or object that a text spells, in JSON or as pandas saves it. Any other value stays as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with suppress(*_UNREADABLE):
        return json.loads(value, strict=False)
    with suppress(*_UNREADABLE), warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        parsed = ast.literal_eval(_REPR_PART.sub(_as_python, value.strip()))
        return json.loads(json.dumps(parsed))  # This refuses sets, and the `...` of a shortened array.
    return value


def _as_python(part: re.Match[str]) -> str:
    return (part["item"] or "") + ("," if part["gap"] else "")
