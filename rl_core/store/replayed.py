"""A ledger as a replay would have written it. Its files leave out the tokens and the text, which no replay changes."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from rl_core.samples.arrays import arrays_by_name
from rl_core.store.ledger import TEXT_COLUMNS, Ledger

_OF_THE_ROLLOUT = ("token_ids", "turns", "generation_logprobs", "policy_logprobs", "reference_logprobs", "images")


class ReplayedLedger(Ledger):
    """Reads what its own files leave out from the `original`."""

    def __init__(self, folder: Path, original: Ledger) -> None:
        super().__init__(folder)
        self._original = original
        self.images = original.images

    def table(self, step: int, columns: Sequence[str] | None = None) -> pa.Table:
        table = super().table(step, columns)
        left_out = [name for name in _left_out() if columns is None or name in columns]
        rest = self._original.table(step, left_out)
        for field, column in zip(rest.schema, rest.columns, strict=True):
            table = table.append_column(field, column)
        return table

    def schema(self, step: int) -> pa.Schema:
        left_out = [field for field in self._original.schema(step) if field.name in _left_out()]
        return pa.schema([*super().schema(step), *left_out])

    def _write(self, step: int, table: pa.Table) -> None:
        super()._write(step, without_rollout(table))


def without_rollout(table: pa.Table) -> pa.Table:
    return table.drop_columns([name for name in _left_out() if name in table.column_names])


def _left_out() -> list[str]:
    arrays = [column for name in arrays_by_name() for column in (name, f"{name}_shape")]
    return [*_OF_THE_ROLLOUT, *TEXT_COLUMNS, "reference", *arrays]
