"""What commands print. Text may come from a model or a data file, so nothing in it is markup or an escape."""

import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import is_dataclass
from typing import IO, Any, NoReturn

from pydantic import BaseModel
from rich import box
from rich.console import Console, RenderableType
from rich.table import Table

from rl_core.config.secrets import scrub
from rl_core.errors import WinnowError
from rl_core.reports.formatting import cell, printable

_PIPED_WIDTH = 160


def console(file: IO[str]) -> Console:
    width = None if file.isatty() else _PIPED_WIDTH
    return Console(file=file, markup=False, highlight=False, emoji=False, width=width)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    listed = [list(row) for row in rows]
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for number, name in enumerate(header):
        numeric = any(type(row[number]) in (int, float) for row in listed)
        result.add_column(printable(name), justify="right" if numeric else "left", overflow="fold")
    for row in listed:
        result.add_row(*(printable(cell(value)) for value in row))
    return result


def show(as_json: bool, result: Any, parts: Iterable[RenderableType]) -> None:
    """A command's one result: `result` for programs, or `parts` for people."""
    if as_json:
        print(json.dumps(_plain(result), allow_nan=False), flush=True)
        return
    output = console(sys.stdout)
    for part in parts:
        if isinstance(part, str):
            output.print(printable(part), soft_wrap=True)
        else:
            output.print("", part, "")


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(printable(f"Warning: {warning}"), file=sys.stderr)


def fail(error: WinnowError, *, as_json: bool) -> NoReturn:
    message = scrub(str(error))
    print(printable(f"Error: {message}"), file=sys.stderr)
    show(as_json, {"error": message}, [])
    sys.exit(error.exit_status)


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, BaseModel):
        return _plain(value.model_dump(mode="json"))
    if is_dataclass(value) and not isinstance(value, type):
        return _plain(vars(value))
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)
