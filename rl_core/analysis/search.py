"""Chooses samples from a ledger by their fate, gates, text or prompt, and sorts them."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rl_core.algorithm.zeroed import REASONS as ZEROING_REASONS
from rl_core.analysis.backfill import Backfill
from rl_core.analysis.stored import gate_names
from rl_core.errors import BadInput, nearest
from rl_core.samples.sample import Flags, Floats
from rl_core.store.ledger import Ledger

FATES = ("trained", "masked", "dropped")
_NAMING_COLUMNS = ("no_gradient", "reward_error")
"""Each is a reason too, for the samples that have a value in it."""
_OTHER_REASONS = (*FATES, *_NAMING_COLUMNS, *ZEROING_REASONS)

type Place = tuple[int, int]
"""A step, and a row in its file."""


@dataclass(frozen=True)
class Search:
    """What a sample must match. A field that is None matches all."""

    reason: str | None = None
    """A fate, a gate that fired, whether or not it is on, or what zeroed tokens or penalised a reply."""
    sample: str | None = None
    """An id or a row number."""
    prompt_id: str | None = None
    text: str | None = None
    """The reply contains it, in upper or lower case."""

    def places(self, ledger: Ledger, steps: Sequence[int], backfill: Backfill) -> Iterator[Place]:
        """Yields the matching samples of each step, with a step's masked samples first."""
        for step, rows in self.rows_by_step(ledger, steps, backfill):
            yield from ((step, row) for row in rows)

    def rows_by_step(self, ledger: Ledger, steps: Sequence[int], backfill: Backfill) -> Iterator[tuple[int, list[int]]]:
        if self.reason and self.reason not in _OTHER_REASONS:
            _check_gate(ledger, steps, self.reason)
        for step in steps:
            columns = ["id", "row", "prompt_id", "fate", "zeroed_by", *_NAMING_COLUMNS, f"{self.reason}_fired"]
            table = ledger.table(step, columns)
            chosen = _with_reason(table, self.reason) if self.reason else np.ones(len(table), dtype=bool)
            if self.sample:
                numbers = table["row"].to_numpy().astype(str)
                chosen = chosen & ((table["id"].to_numpy() == self.sample) | (numbers == self.sample))
            if self.prompt_id:
                chosen = chosen & (table["prompt_id"].to_numpy() == self.prompt_id)
            if self.text and chosen.any():
                replies = _completions(ledger, step, backfill)
                chosen = chosen & pc.match_substring(replies, self.text, ignore_case=True).to_numpy()
            is_masked = _with_reason(table, "masked")
            yield step, [*np.flatnonzero(chosen & is_masked).tolist(), *np.flatnonzero(chosen & ~is_masked).tolist()]

    def first(
        self, ledger: Ledger, steps: Sequence[int], backfill: Backfill, limit: int, sort: str | None = None
    ) -> tuple[list[Place], int]:
        """Returns the first matching samples, and how many match.

        `sort` is a column or a part of the reward, after a minus for the largest first. Samples without it come last.
        """
        name = (sort or "").removeprefix("-")
        sign = 1 if name == sort else -1
        best: list[tuple[float, Place]] = []
        count = 0
        sortable: set[str] = set()
        for step, rows in self.rows_by_step(ledger, steps, backfill):
            count += len(rows)
            keys = np.full(len(rows), math.inf)
            if sort:
                columns = _sortable(ledger.schema(step))
                sortable |= columns.keys()
                if name in columns:
                    values = sign * _numbers(ledger.table(step, [columns[name]])[0], name)[rows]
                    keys = np.where(np.isnan(values), math.inf, values)
            found = [(key, (step, row)) for key, row in zip(keys.tolist(), rows, strict=True)]
            best = heapq.nsmallest(limit, best + found, key=lambda entry: entry[0])
        if sort and steps and name not in sortable:
            raise BadInput(f"The samples cannot be sorted by {name}.{nearest(name, sortable)}")
        return [place for _, place in best], count


def _check_gate(ledger: Ledger, steps: Sequence[int], name: str) -> None:
    """Refuses a gate that none of the steps recorded, because they cannot say where it would have fired."""
    recorded: dict[str, None] = {}
    for step in steps:
        recorded |= dict.fromkeys(gate_names(ledger, step))
        if name in recorded:
            return
    if steps:
        reasons = [*FATES, *recorded, *_NAMING_COLUMNS]
        raise BadInput(f"There is no reason {name} here, only {', '.join(reasons)}.")


def _with_reason(table: pa.Table, reason: str) -> Flags:
    stored = table.column_names
    if reason in FATES and "fate" in stored:
        return np.asarray(table["fate"].to_numpy() == reason)
    if f"{reason}_fired" in stored:
        return np.asarray(table[f"{reason}_fired"].to_numpy())
    if reason in _NAMING_COLUMNS and reason in stored:
        return np.asarray(table[reason].is_valid().to_numpy())
    if reason in ZEROING_REASONS and "zeroed_by" in stored:
        return np.array([reason in reasons for reasons in table["zeroed_by"].to_pylist()], dtype=bool)
    return np.zeros(len(table), dtype=bool)


def _completions(ledger: Ledger, step: int, backfill: Backfill) -> pa.ChunkedArray:
    if "completion" in ledger.schema(step).names:
        return ledger.table(step, ["completion"])[0]
    rows = ledger.table(step, ["token_ids", "turns"]).to_pylist()
    return pa.chunked_array([[backfill.completion(**row) for row in rows]], pa.large_string())


def _sortable(schema: pa.Schema) -> dict[str, str]:
    """Returns the column of each number that a sample has, by the number's name."""
    columns: dict[str, str] = {}
    for field in schema:
        if field.name == "reward_parts":
            columns |= {f"reward_parts.{part.name}": field.name for part in field.type}
        elif field.name == "advantages":
            columns["advantage"] = field.name
        elif pa.types.is_integer(field.type) or pa.types.is_floating(field.type):
            columns[field.name] = field.name
    return columns


def _numbers(column: pa.ChunkedArray, name: str) -> Floats:
    if name == "advantage":
        return np.array([values[0].as_py() if len(values) else math.nan for values in column])
    if name.startswith("reward_parts."):
        column = pc.struct_field(column, [name.removeprefix("reward_parts.")])
    return np.asarray(column.to_numpy(), dtype=np.float64)
