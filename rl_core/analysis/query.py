"""Runs SQL over the ledgers and journals of runs, in a DuckDB that can reach no other file."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
from duckdb.func import SPECIAL

from rl_core.analysis.backfill import Backfill
from rl_core.errors import BadInput
from rl_core.store.folder import RunFolder
from rl_core.store.ledger import Ledger, usual_columns
from rl_core.store.replayed import without_rollout

type Connection = duckdb.DuckDBPyConnection

_SETTINGS: dict[str, Any] = {
    "memory_limit": "512MiB",  # Larger sorts and joins go through a temporary folder.
    "threads": 4,  # Each needs its share of that memory.
    "enable_external_file_cache": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_persistent_secrets": False,
    "python_enable_replacements": False,
}
_TABLE_FUNCTIONS = ("generate_series", "json_each", "json_tree", "range", "unnest")
"""DuckDB would let a query write the files that it may read, and some other table functions write logs."""
_LEDGERS = {"samples": "ledger", "validation": "validation", "regraded": "regraded"}
"""For each table, the attribute of a run's folder that holds its files."""
_TURNS = 'STRUCT("start" INTEGER, "end" INTEGER)[]'


@contextmanager
def connect(*runs: RunFolder) -> Iterator[Connection]:
    """Yields a connection with the tables `samples`, `validation`, `regraded` and `metrics`, as the runs are now.

    It is for Winnow's own SQL. What a user has written goes through `select`.
    """
    distinct = list({run.path.resolve(): run for run in runs}.values())
    with (
        tempfile.TemporaryDirectory(prefix="winnow-query-") as spill,
        closing(duckdb.connect(config=_SETTINGS | {"temp_directory": spill})) as connection,
    ):
        connection.execute("CREATE SCHEMA winnow")
        files = [file for name in _LEDGERS for file in _add_view(connection, name, distinct)]
        connection.from_arrow(_metrics(distinct)).create("metrics")
        connection.execute(f"SET allowed_paths = {_list(files)}")
        connection.execute("SET enable_external_access = false")
        connection.execute("SET lock_configuration = true")
        yield connection


@contextmanager
def select(runs: Sequence[RunFolder], sql: str, batch_rows: int = 2048) -> Iterator[pa.RecordBatchReader]:
    """Yields the rows of a user's query, which are read as they are asked for. It must be one SELECT."""
    try:
        with connect(*runs) as connection:
            _check_only_reads(connection, sql)
            yield connection.sql(sql).to_arrow_reader(batch_rows)
    except (duckdb.Error, pa.ArrowException, OSError, UnicodeError) as error:
        raise BadInput(f"The query failed. {error}") from None


def query(runs: Sequence[RunFolder], sql: str) -> pa.Table:
    """Returns all rows of a user's query."""
    with select(runs, sql) as reader:
        return reader.read_all()


def metrics_table(run: RunFolder) -> pa.Table:
    """Returns a row for each step, with `step` and a column for each metric. It is null where a step lacks one."""
    history = run.journal.history()
    names = dict.fromkeys(["step", *(name for entry in history for name in entry)])
    types = {name: pa.int64() if name == "step" else pa.float64() for name in names}
    return pa.Table.from_pylist(history, pa.schema(types))


def _metrics(runs: Sequence[RunFolder]) -> pa.Table:
    tables = []
    for run in runs:
        table = metrics_table(run)
        tables.append(table.add_column(0, "run", pa.repeat(run.manifest.run_id, len(table))))
    return pa.concat_tables(tables, promote_options="default")


def _add_view(connection: Connection, name: str, runs: Sequence[RunFolder]) -> list[Path]:
    """Creates one of the tables of samples, and returns its files. It has the usual columns even if no file does."""
    usual = usual_columns(masked=name != "validation")
    connection.from_arrow(without_rollout(usual) if name == "regraded" else usual).create(f"winnow.usual_{name}")
    parts = [f"SELECT '' AS run, *, NULL AS reward_parts, '' AS reward_info FROM winnow.usual_{name}"]
    files = []
    for number, run in enumerate(runs):
        backfill = Backfill(run, "validation" if name == "validation" else "train")
        for kind, (schema, paths) in enumerate(_files_by_schema(getattr(run, _LEDGERS[name])).items()):
            columns = [f"{_text(run.manifest.run_id)} AS run", "*"]
            if name != "regraded":
                columns += _backfills(connection, backfill, schema.names, f"{name}_{number}_{kind}")
            parts.append(f"SELECT {', '.join(columns)} FROM read_parquet({_list(paths)}, hive_partitioning = false)")
            files += paths
    advantage = "" if name == "validation" else ", advantages[1] AS advantage"
    connection.execute(f"CREATE VIEW {name} AS SELECT *{advantage} FROM ({' UNION ALL BY NAME '.join(parts)})")
    return files


def _files_by_schema(ledger: Ledger) -> dict[pa.Schema, list[Path]]:
    """Sorts a ledger's files by their columns, which differ with the gates, the reward's parts and the release."""
    files = defaultdict(list)
    for step in ledger.steps():
        files[ledger.schema(step).remove_metadata()].append(ledger.path(step).absolute())
    return files


def _backfills(connection: Connection, backfill: Backfill, stored: Sequence[str], suffix: str) -> Iterator[str]:
    """Yields the SQL for each column of text that is not `stored`. It is evaluated only if a query reads the column."""
    tokens = {"token_ids": "INTEGER[]", "list_transform(turns, lambda t: {'start': t.start, 'end': t.end})": _TURNS}
    row = {"prompt_id": "VARCHAR", "environment" if "environment" in stored else "NULL": "VARCHAR"}
    for column, arguments in {"prompt": tokens, "completion": tokens, "reference": row}.items():
        if column not in stored:
            name = f"{column}_of_{suffix}"
            types: list[Any] = [connection.sqltype(kind) for kind in arguments.values()]
            connection.create_function(name, getattr(backfill, column), types, "VARCHAR", null_handling=SPECIAL)
            yield f"{name}({', '.join(arguments)}) AS {column}"


def _check_only_reads(connection: Connection, sql: str) -> None:
    kinds = [statement.type for statement in connection.extract_statements(sql)]
    if kinds != [duckdb.StatementType.SELECT]:
        raise BadInput("A query only reads, so it must be one SELECT, DESCRIBE or SUMMARIZE.")
    ((text,),) = connection.execute("SELECT json_serialize_sql(?)", [sql]).fetchall()

    def check(node: dict[str, Any]) -> dict[str, Any]:
        if node.get("error") is True:
            raise BadInput(f"The query cannot be run: {node.get('error_message')}")
        if node.get("type") == "TABLE_FUNCTION" and node["function"]["function_name"] not in _TABLE_FUNCTIONS:
            raise BadInput(
                f"A query cannot call {node['function']['function_name']}. It reads the tables {', '.join(_LEDGERS)} "
                f"and metrics, and these table functions: {', '.join(_TABLE_FUNCTIONS)}."
            )
        return node

    json.loads(text, object_hook=check)


def _list(paths: Sequence[Path]) -> str:
    return f"[{', '.join(_text(str(path)) for path in paths)}]"


def _text(value: str) -> str:
    """Returns a string literal."""
    return "'" + value.replace("'", "''") + "'"
