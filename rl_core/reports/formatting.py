"""Formats values as text for people.

Text may come from a model or a data file, so nothing in it may act as a terminal escape or as markup.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Replaces control characters with their Python escapes. Tabs and newlines stay."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def cell(value: Any) -> str:
    """Formats one value for a table."""
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:.4g}"
    return str(value)


def with_parts(reward: float | None, parts: Mapping[str, float]) -> str:
    """Formats a reward, with its parts in brackets if it has any."""
    listed = ", ".join(f"{name} {cell(value)}" for name, value in parts.items())
    return f"{cell(reward)} ({listed})" if parts else cell(reward)


def shortened(text: str, limit: int) -> str:
    """Cuts the middle out of a text that is longer than `limit`, and says how much was cut."""
    if len(text) <= limit:
        return text
    head = text[: limit // 2]
    tail = text[-limit // 2 :]
    return f"{head} … {len(text) - limit:,} characters … {tail}"


def markdown(lines: Iterable[str], header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Returns Markdown with a paragraph for each of `lines`, and then a table."""
    paragraphs = [_escape_markdown(line) for line in lines]
    separator = ["---"] * len(header)
    table = "\n".join(_markdown_row(row) for row in [header, separator, *rows])
    return "\n\n".join([*paragraphs, table])


def _markdown_row(values: Sequence[Any]) -> str:
    cells = " | ".join(_escape_markdown(value) for value in values)
    return f"| {cells} |"


def _escape_markdown(value: Any) -> str:
    one_line = " ".join(printable(cell(value)).split())
    return re.sub(r"[\\`*_\[\]<>|&]", r"\\\g<0>", one_line)
