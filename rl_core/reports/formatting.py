"""Values as text for people. Text may come from a model or a data file, so nothing in it may act as an escape."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}" if isinstance(value, float) else str(value)


def shortened(text: str, limit: int) -> str:
    """Keeps both ends."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} … {len(text) - limit:,} characters … {text[-limit // 2 :]}"


def markdown(lines: Iterable[str], header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Some paragraphs and a table."""

    def escaped(value: Any) -> str:
        return re.sub(r"[\\`*_\[\]<>|&]", r"\\\g<0>", " ".join(printable(cell(value)).split()))

    table = [f"| {' | '.join(map(escaped, row))} |" for row in [header, ["---"] * len(header), *rows]]
    return "\n\n".join([*map(escaped, lines), "\n".join(table)])
