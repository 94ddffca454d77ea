"""Reads a table as a spreadsheet saves it. Every cell stays text, so `007` and `1/2` stay as typed."""

import csv
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path

from rl_core.data.columns import fold
from rl_core.errors import BadInput
from rl_core.system.text import MAX_ROW_CHARACTERS, read_lines

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 30


def read_csv(path: Path, wanted: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """The header is the first line that names one of the `wanted` columns; what is above it is a title."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    skipped, delimiter = _find_header(path, wanted)
    reader = csv.reader(
        islice(read_lines(path), skipped, None), delimiter=delimiter, strict=True, skipinitialspace=True
    )
    header: list[str] = []
    line = skipped + 1
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            if not header:
                header = _checked_header(cells)
            elif any(cells) and cells != header:  # files that were joined repeat their header
                yield line, _row(header, cells, delimiter)
            line = skipped + reader.line_num + 1
    except BadInput:
        raise
    except csv.Error as error:
        raise BadInput(f"{path}, line {line}: {error}. Is a quotation mark unbalanced?") from None
    except ValueError as error:
        raise BadInput(f"{path}, line {line}: {error}") from None


def _find_header(path: Path, wanted: Collection[str]) -> tuple[int, str]:
    candidates = []
    for number, line in enumerate(islice(read_lines(path), _HEADER_WITHIN_LINES)):
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                if any(fold(cell) in wanted for cell in cells):
                    candidates.append((sum(map(bool, cells)) == 1, number, delimiter))  # a lone word may be a title
    if not candidates:
        raise BadInput(
            f"{path}, line 1: found no header with a prompt column ({', '.join(wanted)}). Name yours with input_key."
        )
    return min(candidates, key=lambda candidate: candidate[:2])[1:]


def _checked_header(cells: list[str]) -> list[str]:
    if twice := _repeated(fold(cell) for cell in cells if cell):
        raise ValueError(f"the column {twice[0]} appears twice.")
    return cells


def _repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def _row(header: list[str], cells: list[str], delimiter: str) -> dict[str, str]:
    width = max(place for place, name in enumerate(header, start=1) if name)
    if len(cells) < width or any(cells[width:]):
        advice = f" Put a cell that holds {delimiter!r} in quotes." if len(cells) > width else ""
        raise ValueError(f"the header has {width} columns, and this row has {len(cells)}.{advice}")
    return {name: cell for name, cell in zip_longest(header, cells) if name}
