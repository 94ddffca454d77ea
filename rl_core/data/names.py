"""Finds a row's columns by name, in any letter case and spacing."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from rl_core.data.cells import unpack
from rl_core.errors import BadInput, nearest


@lru_cache(maxsize=4096)
def normalise_name(name: str) -> str:
    """Returns the form in which column names are compared: `Expected Answer` becomes `expected_answer`."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def lookup(row: Any, name: str) -> Any:
    """Returns the value of a column. A name with dots, such as `extra.answer`, reaches a field inside a column."""
    if not isinstance(row, Mapping):
        raise BadInput(f"there is no field {name} in {row!r:.60}.")
    if name in row:
        return row[name]
    matches = [key for key in row if normalise_name(key) == normalise_name(name)]
    if len(matches) > 1:
        raise BadInput(f"{name} could be any of the columns {', '.join(matches)}.")
    if matches:
        return row[matches[0]]
    if "." in name:
        outer, inner = name.split(".", 1)
        return lookup(unpack(lookup(row, outer)), inner)
    raise BadInput(f"there is no column {name}.{nearest(name, row)}")


def first_column(row: Mapping[str, Any], names: Sequence[str]) -> str | None:
    """Returns the first of the names that the row has as a column."""
    return _first_of(tuple(row), tuple(names))


@lru_cache(maxsize=1024)
def _first_of(columns: tuple[str, ...], names: tuple[str, ...]) -> str | None:
    present = set(map(normalise_name, columns))
    return next((name for name in names if name in present), None)
