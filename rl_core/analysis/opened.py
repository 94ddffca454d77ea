"""Implements `rl_core.open_run`: a run's samples and metrics as Arrow tables."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

import pyarrow as pa

from rl_core.analysis.audit.finding import Audit
from rl_core.analysis.best import resolve_step
from rl_core.analysis.query import metrics_table, query
from rl_core.chat.replies import ReplyParser
from rl_core.chat.texts import stored_parser, texts_of
from rl_core.errors import BadInput, nearest
from rl_core.samples.sample import Turn
from rl_core.store.folder import RunFolder
from rl_core.store.ledger import TEXT_COLUMNS, Ledger


class OpenedRun:
    """A run, which may still be going. Each call reads what its folder holds by then."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.id: str = folder.manifest.run_id
        self.path: Path = folder.path

    def __repr__(self) -> str:
        return f"<run {self.id}, {self._folder.status}, in {self.path}>"

    def samples(
        self,
        step: int | str | Iterable[int] | None = None,
        columns: Sequence[str] | None = None,
        split: Literal["train", "validation"] = "train",
    ) -> pa.Table:
        """Returns a row for each sample, with the ledger's columns and the decoded `prompt` and `completion`.

        `step` is a number, `"best"` or several numbers. Only the steps and the columns that are named are read.
        """
        if split not in ("train", "validation"):
            raise BadInput(f"split is train or validation, not {split!r}.")
        ledger = self._folder.ledger if split == "train" else self._folder.validation
        if step is None:
            steps = ledger.steps()
        else:
            named = step if isinstance(step, Iterable) and not isinstance(step, str) else [step]
            steps = [resolve_step(self._folder, each) for each in named]
        wanted = [columns] if isinstance(columns, str) else columns
        if not steps:
            return pa.table({name: [] for name in wanted or []})
        tables = [self._read(ledger, each, wanted) for each in steps]
        table = pa.concat_tables(tables, promote_options="permissive").replace_schema_metadata()
        for name in wanted or []:
            if name not in table.column_names:
                known = [*ledger.table(steps[-1]).column_names, *TEXT_COLUMNS]
                raise BadInput(f"The samples have no column {name}.{nearest(name, known)}")
        return table if wanted is None else table.select(wanted)

    def metrics(self) -> pa.Table:
        """Returns a row for each step, with `step` and a column for each metric. It is null where a step lacks one."""
        return metrics_table(self._folder)

    def query(self, sql: str, *others: "OpenedRun") -> pa.Table:
        """Runs one SELECT over the tables of this run and of `others`, as `winnow query` does."""
        return query([run._folder for run in (self, *others)], sql)

    def audit(self) -> Audit:
        """Returns what `winnow audit` does: ranked `findings`, and `notes`."""
        from rl_core.analysis.audit.examine import audit  # loads SciPy and the graders

        return audit(self._folder)

    @cached_property
    def _parser(self) -> ReplyParser:
        return stored_parser(self._folder.tokenizer)

    def _read(self, ledger: Ledger, step: int, columns: Sequence[str] | None) -> pa.Table:
        if not set(TEXT_COLUMNS).intersection(columns or TEXT_COLUMNS).difference(ledger.schema(step).names):
            return ledger.table(step, columns and list(dict.fromkeys(["row", *columns])))
        needed = None if columns is None else list(dict.fromkeys([*columns, "token_ids", "turns"]))
        return with_texts(ledger.table(step, needed), self._parser)


def with_texts(table: pa.Table, parser: ReplyParser) -> pa.Table:
    """Adds the columns `prompt` and `completion` to a table of samples, unless it has them."""
    if set(TEXT_COLUMNS).issubset(table.column_names):
        return table
    texts = [
        texts_of(ids.as_py(), [Turn(**turn) for turn in turns.as_py()], parser)
        for ids, turns in zip(table["token_ids"], table["turns"], strict=True)
    ]
    for name in TEXT_COLUMNS:
        table = table.append_column(name, pa.array([getattr(text, name) for text in texts], pa.large_string()))
    return table
