"""Reads a table as a spreadsheet saves it. Every cell stays text, so `007` and `1/2` stay as typed."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path

from rl_core.data.names import normalise_name
from rl_core.errors import BadInput
from rl_core.system.text import MAX_ROW_CHARACTERS, read_lines

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 30


def read_csv(path: Path, wanted: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row with the line on which it starts.

    The header is the first line that names one of the `wanted` columns. Lines above it are a title, and are skipped.
    """
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    skipped, delimiter = _find_header(path, wanted)
    lines = islice(read_lines(path), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    header: list[str] = []
    line = skipped + 1
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            if not header:
                _check_header(cells)
                header = cells
            elif any(cells) and cells != header:  # files that were joined repeat their header
                yield line, _make_row(header, cells, delimiter)
            line = skipped + reader.line_num + 1
    except BadInput:
        raise
    except csv.Error as error:
        raise BadInput(f"{path}, line {line}: {error}. Is a quotation mark unbalanced?") from None
    except ValueError as error:
        raise BadInput(f"{path}, line {line}: {error}") from None


def _find_header(path: Path, wanted: Collection[str]) -> tuple[int, str]:
    """Returns the number of lines above the header, and the delimiter."""
    with_several_columns = []
    with_one_column = []
    for number, line in enumerate(islice(read_lines(path), _HEADER_WITHIN_LINES)):
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                if not any(normalise_name(cell) in wanted for cell in cells):
                    continue
                names = [cell for cell in cells if cell]
                if len(names) == 1:
                    with_one_column.append((number, delimiter))
                else:
                    with_several_columns.append((number, delimiter))
    if with_one_column:  # A quoted cell below that header may hold a line that looks like another header.
        inside_cells = _lines_inside_cells(path, first=with_one_column[0][0])
        with_several_columns = [found for found in with_several_columns if found[0] not in inside_cells]
    candidates = with_several_columns or with_one_column  # a lone word may be a title
    if not candidates:
        raise BadInput(
            f"{path}, line 1: found no header with a prompt column ({', '.join(wanted)}). Name yours with input_key."
        )
    return candidates[0]


def _lines_inside_cells(path: Path, first: int) -> set[int]:
    """Reads the table from its line `first`, and returns the early lines that continue a quoted cell."""
    inside: set[int] = set()
    reader = csv.reader(islice(read_lines(path), first, None), strict=True, skipinitialspace=True)
    start = first
    with suppress(csv.Error):
        for _ in islice(reader, _HEADER_WITHIN_LINES):
            end = first + reader.line_num
            inside.update(range(start + 1, min(end, _HEADER_WITHIN_LINES)))
            start = end
    return inside


def _check_header(cells: list[str]) -> None:
    counts = Counter(normalise_name(cell) for cell in cells if cell)
    for name, count in counts.items():
        if count > 1:
            raise ValueError(f"the column {name} appears twice.")


def _make_row(header: list[str], cells: list[str], delimiter: str) -> dict[str, str]:
    """Pairs each cell with its column's name. Cells after the last named column must be empty."""
    width = max(position for position, name in enumerate(header, start=1) if name)
    if len(cells) < width or any(cells[width:]):
        advice = f" Put a cell that holds {delimiter!r} in quotes." if len(cells) > width else ""
        raise ValueError(f"the header has {width} columns, and this row has {len(cells)}.{advice}")
    return {name: cell for name, cell in zip_longest(header, cells) if name}
