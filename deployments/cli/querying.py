"""The command `winnow query`."""

from collections import Counter
from decimal import Decimal
from itertools import islice
from typing import Annotated, Any

import typer
from rich.console import RenderableType

from deployments.cli.arguments import Json
from deployments.cli.output import show, show_rows, table
from rl_core.errors import BadInput
from rl_core.reports.formatting import cell, shortened

_MAX_TABLE_COLUMNS = 10
_MAX_CELL_CHARACTERS = 400


def query(
    runs: Annotated[
        list[str],
        typer.Argument(metavar="RUN...", help="Each is a run's id, a prefix, a folder, an MLflow id or `latest`."),
    ],
    sql: Annotated[
        str, typer.Argument(metavar="SQL", help="One SELECT in DuckDB's dialect. `DESCRIBE samples` lists the columns.")
    ],
    limit: Annotated[
        int | None, typer.Option(min=1, help="The most rows to print. The default is 100, and with --json all.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run SQL over the tables samples, validation, metrics and regraded of one run or several.

    Example: winnow query latest "SELECT completion, reference FROM samples WHERE correct LIMIT 5"
    """
    from rl_core.analysis.query import select
    from tasks.tracking.lookup import locate_run

    with select(list(map(locate_run, runs)), sql) as reader:
        columns = reader.schema.names
        if repeated := [name for name, count in Counter(columns).items() if count > 1]:
            raise BadInput(f"The query gives several columns the name {repeated[0]}. Rename them with AS.")
        rows = (_with_numbers(row) for batch in reader for row in batch.to_pylist())
        if as_json:
            show_rows({"columns": columns}, islice(rows, limit))
            return
        shown = list(islice(rows, limit or 100))
        has_more = next(rows, None) is not None
    count = f"{len(shown):,} row{'' if len(shown) == 1 else 's'}"
    ending = f"These are the first {count}. --limit shows more, and --json all." if has_more else f"{count}."
    show(as_json, None, [*_tables(columns, shown), ending])


def _with_numbers(value: Any) -> Any:
    """Replaces decimals, which a sum of integers is too, because JSON would get them as text."""
    if isinstance(value, Decimal):
        return int(value) if value.as_tuple().exponent == 0 else float(value)
    if isinstance(value, dict):
        return {name: _with_numbers(item) for name, item in value.items()}
    return list(map(_with_numbers, value)) if isinstance(value, list | tuple) else value


def _tables(columns: list[str], rows: list[dict[str, Any]]) -> list[RenderableType]:
    """Returns one table, or one for each row if the columns are too many to stand side by side."""
    if len(columns) <= _MAX_TABLE_COLUMNS:
        return [table(columns, [list(map(_short, row.values())) for row in rows])]
    return [
        table([f"row {number}", ""], [(name, cell(_short(value))) for name, value in row.items()])
        for number, row in enumerate(rows, start=1)
    ]


def _short(value: Any) -> Any:
    return value if isinstance(value, int | float | None) else shortened(str(value), _MAX_CELL_CHARACTERS)
