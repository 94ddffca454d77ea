"""Prints the results of commands.

Text may come from a model or a data file, so none of it is interpreted as markup or as a terminal escape.
"""

import json
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import IO, Any, NoReturn

from pydantic import BaseModel
from rich import box
from rich.console import Console, RenderableType
from rich.table import Table

from rl_core.config.secrets import scrub
from rl_core.errors import WinnowError
from rl_core.reports.formatting import cell, printable

_PIPED_WIDTH = 160


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Goes on without a reader. By default, Rich would end the process."""
        discard(self.file)


def discard(file: IO[str]) -> None:
    """Sends all further output nowhere, because nothing reads it or it has no room."""
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), file.fileno())


def _print(text: str, file: IO[str]) -> None:
    try:
        print(text, file=file, flush=True)
    except BrokenPipeError:
        discard(file)


def console(file: IO[str]) -> Console:
    width = None if file.isatty() else _PIPED_WIDTH
    return _Console(file=file, markup=False, highlight=False, emoji=False, width=width)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    """Builds a table in which the columns that hold numbers are aligned to the right."""
    all_rows = [list(row) for row in rows]
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column, name in enumerate(header):
        numeric = any(type(row[column]) in (int, float) for row in all_rows)
        result.add_column(printable(name), justify="right" if numeric else "left", overflow="fold")
    for row in all_rows:
        result.add_row(*(printable(cell(value)) for value in row))
    return result


def show(as_json: bool, result: Any, parts: Iterable[RenderableType]) -> None:
    """Prints a command's one result: `result` as JSON for programs, or else `parts` for people."""
    if as_json:
        _print(json.dumps(_to_json_value(result), allow_nan=False), sys.stdout)
        return
    output = console(sys.stdout)
    for part in parts:
        if isinstance(part, str):
            output.print(printable(part), soft_wrap=True)
        else:
            output.print("", part, "")


def show_rows(result: Mapping[str, Any], rows: Iterable[Any]) -> None:
    """Prints `result` as JSON, with a list `rows` that may not fit in memory. If that fails, nothing is printed."""
    with tempfile.TemporaryFile("w+") as text:
        text.write(json.dumps(_to_json_value({**result, "rows": []})).removesuffix("]}"))
        for number, row in enumerate(rows):
            text.write((", " if number else "") + json.dumps(_to_json_value(row), allow_nan=False))
        text.write("]}\n")
        text.seek(0)
        try:
            shutil.copyfileobj(text, sys.stdout)
            sys.stdout.flush()
        except BrokenPipeError:
            discard(sys.stdout)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        _print(printable(f"Warning: {warning}"), sys.stderr)


def fail(error: WinnowError, *, as_json: bool) -> NoReturn:
    """Prints the error with its secrets hidden, and exits with the error's status."""
    message = scrub(str(error))
    _print(printable(f"Error: {message}"), sys.stderr)
    show(as_json, {"error": message}, [])
    sys.exit(error.exit_status)


def _to_json_value(value: Any) -> Any:
    """Converts a value to types that JSON has. NaN and infinity are not among them, so they become null."""
    if isinstance(value, BaseModel):
        return _to_json_value(value.model_dump(mode="json"))
    if is_dataclass(value) and not isinstance(value, type):
        return _to_json_value(vars(value))
    if isinstance(value, Mapping):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str | int | None):
        return value
    return str(value)
