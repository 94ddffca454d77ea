"""Reads JSON Lines, or a JSON array, a row at a time."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, Self

from rl_core.errors import BadInput
from rl_core.system.text import MAX_ROW_CHARACTERS, read_lines

MAX_NESTING = 64
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels"


class TypedFloat(float):
    """A number that remembers its spelling, so that the answer 1.50 stays 1.50."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


def read_json(path: Path) -> Iterator[tuple[int, Any]]:
    """Yields each value with the line on which it starts."""
    first = next((line.strip() for line in read_lines(path, split_long=True) if line.strip()), "")
    if first.startswith("[") or first.endswith(("{", "[")):
        yield from _Stream(path).values()
        return
    for number, line in enumerate(read_lines(path), start=1):
        if text := line.strip():
            try:
                yield number, _checked(_DECODER.decode(text), text)
            except (ValueError, RecursionError) as error:
                raise _refusal(path, number, error) from None


class _Stream:
    """Values that may span lines or share one, inside an array or one after another."""

    def __init__(self, path: Path) -> None:
        self.path, self.lines = path, read_lines(path, split_long=True)
        self.text, self.start, self.line = "", 0, 1

    def values(self) -> Iterator[tuple[int, Any]]:
        in_array = False
        while self._skip_separators():
            if self.text[self.start] == ("]" if in_array else "["):
                in_array = not in_array
                self.start += 1
            else:
                yield self.line, self._value()
        if in_array:
            raise BadInput(f"{self.path}, line {self.line}: the file ends before its array does. Was it cut short?")

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.start)
                self._limit(end)
                value = _checked(value, self.text[self.start : end])
                self._advance(end)
                return value
            except json.JSONDecodeError as error:
                unfinished = error.pos > len(self.text) - 8 or error.msg.startswith("Unterminated")
                if unfinished:
                    self._limit(len(self.text))
                if not (unfinished and self._read_more()):
                    raise _refusal(self.path, self.line + self.text.count("\n", self.start, error.pos), error) from None
            except BadInput:
                raise
            except (ValueError, RecursionError) as error:
                raise _refusal(self.path, self.line, error) from None

    def _limit(self, end: int) -> None:
        if end - self.start > MAX_ROW_CHARACTERS:
            raise BadInput(
                f"{self.path}, line {self.line}: longer than the limit of {MAX_ROW_CHARACTERS:,} characters."
            )

    def _skip_separators(self) -> bool:
        while True:
            gap = _BETWEEN_VALUES.match(self.text, self.start)
            self._advance(gap.end() if gap else self.start)
            if self.start < len(self.text):
                return True
            if not self._read_more():
                return False

    def _advance(self, end: int) -> None:
        self.line += self.text.count("\n", self.start, end)
        self.start = end

    def _read_more(self) -> bool:
        """At least doubles the unread text, so that a long value is parsed only a few times."""
        pieces, wanted = [self.text[self.start :]], max(2**16, len(self.text) - self.start)
        for line in self.lines:
            pieces.append(line)
            if (wanted := wanted - len(line)) <= 0:
                break
        self.text, self.start = "".join(pieces), 0
        return len(pieces) > 1


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]} is given twice")
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_float=TypedFloat)


def _checked(value: Any, text: str) -> Any:
    if text.count("{") + text.count("[") <= MAX_NESTING:
        return value
    level = [value]
    for _ in range(MAX_NESTING):
        members = chain.from_iterable(node.values() if isinstance(node, dict) else node for node in level)
        if not isinstance(value, dict | list) or not (level := [m for m in members if isinstance(m, dict | list)]):
            return value
    raise ValueError(_TOO_DEEP)


def _refusal(path: Path, line: int, error: Exception) -> BadInput:
    if isinstance(error, json.JSONDecodeError):
        return BadInput(
            f"{path}, line {line}: not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})."
        )
    return BadInput(f"{path}, line {line}: {_TOO_DEEP if isinstance(error, RecursionError) else error}.")
