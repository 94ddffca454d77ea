"""Splits a normalised answer into its parts: lists, sets, tuples, intervals, matrices and relations."""

import re
from dataclasses import dataclass
from itertools import accumulate

from rl_core.envs.grading.numerals import read_numeral

UNORDERED = "{}"
MAX_DEPTH = 20
"""An answer whose brackets nest deeper is not parsed."""


@dataclass(frozen=True)
class Group:
    brackets: str
    """`()`, `[)` and so on for a tuple or an interval, and `UNORDERED` for a list, a set or a union."""
    items: tuple["Answer", ...]


@dataclass(frozen=True)
class Relation:
    sides: tuple[str, ...]
    signs: tuple[str, ...]


type Answer = Group | Relation | str

# Parts the items of a list.
_SEPARATOR = re.compile(r",? (?:or|and) |(?<=\))or(?=\()|[,;]|\\cup(?![a-z])")
# The same, less a comma that may part thousands.
_CERTAIN_SEPARATOR = re.compile(r",? (?:or|and) |(?<=\))or(?=\()|;|(?<!\d),|,(?!\d{3}(?!\d))|\\cup(?![a-z])")
_RELATION_SIGN = re.compile(r"[=<>≤≥≠]")
_MEMBERSHIP = re.compile(r"[A-Za-z] ?\\in(?![a-z]) ?(?=[(\[\\])")
_MATRIX = re.compile(
    r"(?P<factor>[^&=,(\[]*?) ?[(\[]? ?\\begin\{(?:[pb]?matrix|array\}\{[lcr]+)\}"
    r"(?P<rows>(?:(?!\\begin).)*)\\end\{\w+\} ?[)\]]?"
)
_VARIABLE = re.compile(r"[A-Za-z]|\\theta")
_DEPTH_CHANGE = {**dict.fromkeys("([{", 1), **dict.fromkeys(")]}", -1)}
_FLIPPED = {">": "<", "≥": "≤"}
_UPPER_SIGNS = str.maketrans("±∓", "+-")
_LOWER_SIGNS = str.maketrans("±∓", "-+")


def read_structure(text: str) -> Answer:
    """Returns the answer's parts. A string is a single value, or text that has no known structure."""
    text = text.strip()
    if max(_depths(text), default=0) > MAX_DEPTH:
        return text
    if matrix := _MATRIX.fullmatch(text):
        return _matrix(matrix["rows"], matrix["factor"])
    items, _ = _split(text, _CERTAIN_SEPARATOR)
    if len(items) > 1:
        return _unordered(items)
    if text.startswith(r"\{") and text.endswith(r"\}") and _is_enclosed(text[1:]):
        return _unordered(_items(text[2:-2]))
    if "±" in text:
        return _unordered([text])
    if membership := _MEMBERSHIP.match(text):
        return read_structure(text[membership.end() :])
    sides, signs = _split(text, _RELATION_SIGN)
    if signs:
        return _relation(sides, signs)
    items = _items(text[1:-1]) if _is_enclosed(text) else []
    if len(items) > 1:
        return Group(text[0] + text[-1], tuple(map(read_structure, items)))
    if items and text[0] + text[-1] in ("()", "{}"):
        return read_structure(items[0])
    return text


def _depths(text: str) -> list[int]:
    return list(accumulate(_DEPTH_CHANGE.get(character, 0) for character in text))


def _is_enclosed(text: str) -> bool:
    """Says whether the first character is a bracket that the last one closes."""
    depths = _depths(text)
    return len(text) > 1 and depths[-1] == 0 and min(depths[:-1]) > 0


def _split(text: str, separator: re.Pattern[str]) -> tuple[list[str], list[str]]:
    """Splits at the separators that are outside all brackets. Returns the parts and the separators."""
    depths = _depths(text)
    matches = [match for match in separator.finditer(text) if depths[match.start()] == 0]
    starts = [0, *(match.end() for match in matches)]
    ends = [*(match.start() for match in matches), len(text)]
    parts = [text[start:end].strip() for start, end in zip(starts, ends, strict=True)]
    return parts, [match[0] for match in matches]


def _items(inside: str) -> list[str]:
    """Splits what is inside brackets. There `1,200` is two items, unless other commas have a space after them."""
    items, _ = _split(inside, _CERTAIN_SEPARATOR if ", " in inside else _SEPARATOR)
    return items


def _unordered(items: list[str]) -> Group:
    expanded = []
    for item in filter(None, items):
        expanded += [item.translate(_UPPER_SIGNS), item.translate(_LOWER_SIGNS)] if "±" in item else [item]
    return Group(UNORDERED, tuple(map(read_structure, expanded)))


def _matrix(body: str, factor: str) -> Group:
    """Returns a tuple of rows, or of entries if there is one column."""
    rows = [
        tuple(_scaled(entry.strip(), factor) for entry in row.split("&")) for row in body.split("\\\\") if row.strip()
    ]
    if all(len(row) == 1 for row in rows):
        return Group("()", tuple(row[0] for row in rows))
    return Group("()", tuple(Group("()", row) for row in rows))


def _scaled(entry: str, factor: str) -> str:
    if not factor:
        return entry
    left = read_numeral(factor)
    right = read_numeral(entry)
    if left and right and all(abs(part) < 10**100 for side in (left, right) for part in side.value.as_integer_ratio()):
        return str(left.value * right.value)
    return f"({factor})({entry})"


def _relation(sides: list[str], signs: list[str]) -> Answer:
    """Turns `>` into `<`, and bounds on a lone variable into an interval."""
    if all(sign in _FLIPPED for sign in signs):
        sides = sides[::-1]
        signs = [_FLIPPED[sign] for sign in reversed(signs)]
    relation = Relation(tuple(sides), tuple(signs))
    variables = [index for index, side in enumerate(sides) if _VARIABLE.fullmatch(side)]
    if not set(signs) <= {"<", "≤"} or len(variables) != 1:
        return relation
    if len(sides) == 2 and variables == [0]:
        return _interval(r"-\infty", "<", signs[0], sides[1])
    if len(sides) == 2:
        return _interval(sides[0], signs[0], "<", r"\infty")
    if len(sides) == 3 and variables == [1]:
        return _interval(sides[0], signs[0], signs[1], sides[2])
    return relation


def _interval(low: str, low_sign: str, high_sign: str, high: str) -> Group:
    opening = "(" if low_sign == "<" else "["
    closing = ")" if high_sign == "<" else "]"
    return Group(opening + closing, (low, high))
