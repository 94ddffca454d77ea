"""Reads JSON Lines, or a JSON array, a row at a time."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from rl_core.errors import BadInput
from rl_core.system.text import MAX_ROW_CHARACTERS, first_nonblank_line, read_lines

MAX_NESTING = 64
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_KEY_OF_ROWS = re.compile(r'"([^"\\]{1,60})"\s*:\s*\[\s*\{')
_TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels"


class FloatWithText(float):
    """A number that remembers its spelling, so that the answer 1.50 stays 1.50."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


def read_json(path: Path) -> Iterator[tuple[int, Any]]:
    """Yields each value with the line on which it starts."""
    first_line = first_nonblank_line(path)
    is_overlong = len(first_line) > MAX_ROW_CHARACTERS
    first_line = first_line.strip()
    spans_lines = first_line.endswith(("{", "[", ","))
    if first_line.startswith("[") or spans_lines or is_overlong:
        yield from _StreamParser(path).values()
        return
    for number, line in enumerate(read_lines(path), start=1):
        if text := line.strip():
            try:
                value = _DECODER.decode(text)
                _check_nesting(value, text)
                yield number, value
            except (ValueError, RecursionError) as error:
                raise _bad_input(path, number, error) from None


class _StreamParser:
    """Parses values that may span lines or share one, inside an array or one after another."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines = read_lines(path, split_long=True)
        self.text = ""
        """The part of the file that is in memory."""
        self.start = 0
        """The position in `text` of the first character that is not parsed yet."""
        self.line = 1
        """The line of the file that `start` is on."""

    def values(self) -> Iterator[tuple[int, Any]]:
        in_array = False
        while self._skip_separators():
            bracket = "]" if in_array else "["
            if self.text[self.start] == bracket:
                in_array = not in_array
                self.start += 1
            else:
                yield self.line, self._parse_value()
        if in_array:
            raise BadInput(f"{self.path}, line {self.line}: the file ends before its array does. Was it cut short?")

    def _parse_value(self) -> Any:
        """Parses the value at `start`, and reads more of the file until the value is whole."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.start)
                self._check_length(end)
                _check_nesting(value, self.text[self.start : end])
                self._advance(end)
                return value
            except json.JSONDecodeError as error:
                # An error in the last few characters, or in an open string, may only mean that the value goes on.
                unfinished = error.pos > len(self.text) - 8 or error.msg.startswith("Unterminated")
                if unfinished:
                    self._check_length(len(self.text))
                    if self._read_more():
                        continue
                error_line = self.line + self.text.count("\n", self.start, error.pos)
                raise _bad_input(self.path, error_line, error) from None
            except BadInput:
                raise
            except (ValueError, RecursionError) as error:
                raise _bad_input(self.path, self.line, error) from None

    def _check_length(self, end: int) -> None:
        if end - self.start <= MAX_ROW_CHARACTERS:
            return
        message = (
            f"{self.path}, line {self.line}: the JSON value that starts here is longer than the limit of "
            f"{MAX_ROW_CHARACTERS:,} characters."
        )
        if key := _KEY_OF_ROWS.search(self.text, self.start, end):
            message += (
                f' If it holds all the rows under "{key[1]}", save them as JSON Lines or as a plain array, which may '
                f"have any size: jq -c '.\"{key[1]}\"[]' {self.path.name}"
            )
        raise BadInput(message)

    def _skip_separators(self) -> bool:
        """Moves past spaces and commas. Returns False at the end of the file."""
        while True:
            if separators := _BETWEEN_VALUES.match(self.text, self.start):
                self._advance(separators.end())
            if self.start < len(self.text):
                return True
            if not self._read_more():
                return False

    def _advance(self, end: int) -> None:
        self.line += self.text.count("\n", self.start, end)
        self.start = end

    def _read_more(self) -> bool:
        """Reads more of the file into `text`. Returns False if there is no more.

        It at least doubles the unparsed text, so that a long value is parsed only a few times.
        """
        unparsed = self.text[self.start :]
        pieces = [unparsed]
        still_wanted = max(2**16, len(unparsed))
        for line in self.lines:
            pieces.append(line)
            still_wanted -= len(line)
            if still_wanted <= 0:
                break
        self.text = "".join(pieces)
        self.start = 0
        return len(pieces) > 1


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a JSON object, and refuses one that has a key twice."""
    row = dict(pairs)
    if len(row) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        repeated_key, _ = counts.most_common(1)[0]
        raise ValueError(f"the key {repeated_key} is given twice")
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_float=FloatWithText)


def _check_nesting(value: Any, text: str) -> None:
    """Refuses a value that is nested too deeply. Counting the brackets in its text settles most values quickly."""
    if text.count("{") + text.count("[") <= MAX_NESTING or not isinstance(value, dict | list):
        return
    containers = [value]
    for _ in range(MAX_NESTING):
        members: list[Any] = []
        for container in containers:
            members.extend(container.values() if isinstance(container, dict) else container)
        containers = [member for member in members if isinstance(member, dict | list)]
        if not containers:
            return
    raise ValueError(_TOO_DEEP)


def _bad_input(path: Path, line: int, error: Exception) -> BadInput:
    """Turns an error of the parser into one that names the file and the line."""
    if isinstance(error, json.JSONDecodeError):
        reason = f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    elif isinstance(error, RecursionError):
        reason = _TOO_DEEP
    else:
        reason = str(error)
    return BadInput(f"{path}, line {line}: {reason}.")
