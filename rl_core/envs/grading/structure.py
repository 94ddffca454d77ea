"""Splits a normalised answer into its parts: lists, sets, tuples, intervals, matrices and relations."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, batched

from rl_core.envs.grading.numerals import read_numeral
from rl_core.envs.grading.spelling import GREEK, text_key

UNORDERED = "{}"
MAX_DEPTH = 20
"""An answer whose brackets nest deeper is not parsed."""


@dataclass(frozen=True)
class Group:
    brackets: str
    """`()`, `[)` and so on for a tuple or an interval, and `UNORDERED` for a list, a set or a union."""
    items: tuple["Answer", ...]
    is_set: bool = False
    """It was written in a set's braces."""
    is_inequality: bool = False
    """It is an interval that was written as bounds on a variable."""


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
# What parts one solution from the next.
_SEMICOLON = re.compile(r";(?: (?:or|and) )?")
_OR = re.compile(r",? or ")
# What an equation's left side is when it only names the value: x, a_1, AB, f(x), \angle A, |AB|, a:b, (x, y).
_NAME = re.compile(r"(?:\\?[A-Za-z]++|_\w|_\{[^{}]*\}|[|:{} ]|\([\w, ]+\))++")
_NUMBERED_UNKNOWN = re.compile(r"(?P<letter>[xyz])_(?P<number>\d)")
# One quantity that an interval may bound: x, \alpha, a_n, g(t), f'(x).
_QUANTITY = re.compile(rf"(?:[A-Za-z]|\\(?:{'|'.join(GREEK.values())}))(?: ?_\w| ?_\{{\w+\}})?'*(?: ?\( ?[a-z] ?\))?")
_MEMBERSHIP = re.compile(rf"{_QUANTITY.pattern} ?\\in(?![a-z]) ?(?=[(\[\\])")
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
        return _listing(text, items)
    if text.startswith(r"\{") and text.endswith(r"\}") and _is_enclosed(text[1:]):
        return replace(_listing(text[2:-2], _items(text[2:-2])), is_set=True)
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


def name_of(answer: Answer) -> str | None:
    """Returns the x of `x = 5`."""
    if isinstance(answer, Relation) and set(answer.signs) == {"="} and _NAME.fullmatch(answer.sides[0]):
        return text_key(answer.sides[0])
    return None


def by_solution(answer: Answer) -> Answer:
    """Turns `x_1=1, y_1=2, x_2=3, y_2=4` into a list of two solutions. Any other answer stays as it is."""
    if not isinstance(answer, Group) or len(answer.items) < 4:
        return answer
    solutions: dict[str, list[Relation]] = {}
    for item in answer.items:
        name = _NUMBERED_UNKNOWN.fullmatch(name_of(item) or "")
        if not name or not isinstance(item, Relation):
            return answer
        solutions.setdefault(name["number"], []).append(replace(item, sides=(name["letter"], *item.sides[1:])))
    if min(map(len, solutions.values())) < 2:
        return answer
    return Group(UNORDERED, tuple(Group("()", tuple(solution)) for solution in solutions.values()))


def bounded_interval(relation: Relation) -> Group | None:
    """Returns the interval in which an inequality such as `2 < g(t) < 5` puts its one quantity, or None."""
    return _bounds(relation, _QUANTITY)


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


def _listing(text: str, items: list[str]) -> Group:
    """Returns a list's items. If it holds several solutions, as `x=1, y=2 or x=3, y=4` does, each is one item."""
    if len(items) < 4:
        return _unordered(items)
    solutions = _separated_solutions(text) or _repeated_names(items)
    if not solutions:
        return _unordered(items)
    distinct = list(dict.fromkeys(solutions))
    if len(distinct) == 1:
        return _unordered(list(distinct[0]))
    return _unordered([_bracketed(solution) for solution in distinct])


def _separated_solutions(text: str) -> list[tuple[str, ...]]:
    """Returns the solutions that semicolons or "or" part, if each has several values."""
    for separator in (_SEMICOLON, _OR):
        parts, _ = _split(text, separator)
        solutions = [tuple(_split(part, _CERTAIN_SEPARATOR)[0]) for part in parts if part]
        if len(solutions) > 1 and min(map(len, solutions)) > 1 and not _is_one_list(solutions, separator):
            return solutions
    return []


def _is_one_list(solutions: list[tuple[str, ...]], separator: re.Pattern[str]) -> bool:
    """Says whether the values are a plain list after all, because nothing ties one of them to its neighbours."""
    values = [value for solution in solutions for value in solution]
    if all(map(_is_enclosed, values)):
        return True
    if not any(map(_RELATION_SIGN.search, values)):
        return separator is _OR or len(set(map(len, solutions))) > 1
    variables = set(_names(values)) - {None}
    return len(variables) in (1, len(values))


def _repeated_names(items: list[str]) -> list[tuple[str, ...]]:
    """Returns the solutions of `x=1, y=2, x=3, y=4`, where each one names all the variables."""
    names = _names(items)
    variables = set(names)
    if None in variables or not 1 < len(variables) < len(items):
        return []
    if any(set(batch) != variables for batch in batched(names, len(variables))):
        return []
    return list(batched(items, len(variables)))


def _names(items: Sequence[str]) -> list[str | None]:
    lefts = [item.partition("=")[0].strip() if "=" in item else "" for item in items]
    return [text_key(left) if _NAME.fullmatch(left) else None for left in lefts]


def _bracketed(solution: tuple[str, ...]) -> str:
    """Writes a solution as a tuple. Conditions, and the values of one variable, have no order and become a set."""
    names = set(_names(solution))
    is_bare = not any(map(_RELATION_SIGN.search, solution))
    is_tuple = is_bare or (None not in names and len(names) == len(solution))
    values = ", ".join(solution)
    return f"({values})" if is_tuple else rf"\{{{values}\}}"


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
    return _bounds(relation, _VARIABLE) or relation


def _bounds(relation: Relation, variable: re.Pattern[str]) -> Group | None:
    sides = relation.sides
    signs = relation.signs
    variables = [index for index, side in enumerate(sides) if variable.fullmatch(side)]
    if not set(signs) <= {"<", "≤"} or len(variables) != 1:
        return None
    if len(sides) == 2 and variables == [0]:
        return _interval(r"-\infty", "<", signs[0], sides[1])
    if len(sides) == 2:
        return _interval(sides[0], signs[0], "<", r"\infty")
    if len(sides) == 3 and variables == [1]:
        return _interval(sides[0], signs[0], signs[1], sides[2])
    return None


def _interval(low: str, low_sign: str, high_sign: str, high: str) -> Group:
    opening = "(" if low_sign == "<" else "["
    closing = ")" if high_sign == "<" else "]"
    return Group(opening + closing, (low, high), is_inequality=True)
