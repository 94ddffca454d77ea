"""The ledger: a Parquet file a step, with a row for every sample that was generated."""

import json
from collections.abc import Sequence
from dataclasses import fields
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rl_core.algorithm.masking import MaskedBatch
from rl_core.errors import BadInput
from rl_core.samples.sample import Sample, Turn
from rl_core.system.files import atomic

_TURN = pa.struct(
    {"start": pa.int32(), "end": pa.int32(), "finish_reason": pa.string(), "weight_version": pa.int32()}
    | {"invalid_tool_call": pa.bool_(), "malformed_thinking": pa.bool_()}
)
# Columns that are a sample's attributes, under the same names. Those that are its fields can rebuild it.
_FACTS = {
    **dict.fromkeys(["id", "group_id", "task", "prompt_id", "failure", "dropped"], pa.string()),
    **dict.fromkeys(["seed", "length", "weight_version"], pa.int64()),
    **dict.fromkeys(["truncated", "flagged", "correct"], pa.bool_()),
    "reward": pa.float64(),
    "token_ids": pa.list_(pa.int32()),
    **dict.fromkeys(["generation_logprobs", "policy_logprobs", "reference_logprobs"], pa.list_(pa.float32())),
}


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        return sorted(int(path.stem.removeprefix("step-")) for path in self.folder.glob("step-*.parquet"))

    def write(self, step: int, batch: MaskedBatch) -> None:
        samples = batch.samples
        columns = {"step": np.full(len(samples), step), "row": np.arange(len(samples))}
        columns |= {name: pa.array([getattr(s, name) for s in samples], kind) for name, kind in _FACTS.items()}
        gates = {name: {"enabled": gate.enabled, "threshold": gate.threshold} for name, gate in batch.gates.items()}
        table = pa.table(columns | _turns(samples) | _verdicts(batch), metadata={"gates": json.dumps(gates)})
        with atomic(self._path(step)) as partial:
            pq.write_table(table, partial, compression="zstd", use_dictionary=["task", "fate"])

    def table(self, step: int, columns: Sequence[str] | None = None) -> pa.Table:
        if not self._path(step).exists():
            steps = self.steps()
            raise BadInput(
                f"The ledger has no step {step}; it has {f'{steps[0]} to {steps[-1]}' if steps else 'none yet'}."
            )
        try:
            with pq.ParquetFile(self._path(step)) as file:
                return file.read(columns)
        except (pa.ArrowException, OSError) as error:
            raise BadInput(f"{self._path(step)} is damaged: {error}") from None

    def set_aside_after(self, step: int, folder: Path) -> None:
        """A resume undoes these steps. They leave the ledger, and are kept because they may explain a crash."""
        for path in (self._path(later) for later in self.steps() if later > step):
            folder.mkdir(parents=True, exist_ok=True)
            path.rename(folder / f"{path.name}.undone")

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:06}.parquet"


def samples_of(table: pa.Table) -> list[Sample]:
    columns = {
        name: arrays_of(table[name]) if pa.types.is_list(_FACTS[name]) else table[name].to_pylist()
        for field in fields(Sample)
        if (name := field.name) in _FACTS
    }
    columns["turns"] = [tuple(Turn(**turn) for turn in turns) for turns in table["turns"].to_pylist()]
    return [Sample(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]


def arrays_of(column: pa.ChunkedArray) -> list[Any]:
    """A column of lists as views of its memory, with None for a null."""
    arrays: list[Any] = []
    for chunk in column.chunks:
        values, bounds = chunk.values.to_numpy(), pairwise(chunk.offsets.to_pylist())
        arrays += [
            values[a:b] if valid else None for (a, b), valid in zip(bounds, chunk.is_valid().to_pylist(), strict=True)
        ]
    return arrays


def gate_settings(table: pa.Table) -> dict[str, dict[str, Any]]:
    """Each gate's `enabled` and `threshold` in that step."""
    return dict(json.loads(table.schema.metadata[b"gates"]))


def _turns(samples: Sequence[Sample]) -> dict[str, Any]:
    return {
        "turns": pa.array([[vars(turn) for turn in sample.turns] for sample in samples], pa.list_(_TURN)),
        "finish_reason": pa.array([s.turns[-1].finish_reason if s.turns else None for s in samples], pa.string()),
    }


def _verdicts(batch: MaskedBatch) -> dict[str, Any]:
    advantages = batch.advantages
    columns: dict[str, Any] = {}
    for name, reading in batch.gates.items():
        columns |= {f"{name}_value": reading.values, f"{name}_fired": reading.fired}
    offsets = pa.array(advantages.offsets, pa.int32())
    return columns | {
        "worst_logprob_gap": np.array([sample.disagreement.worst_gap for sample in batch.samples]),
        "shaped_reward": batch.rewards,
        "advantages": pa.ListArray.from_arrays(offsets, advantages.values),
        "advantages_unclipped": pa.ListArray.from_arrays(offsets, advantages.unclipped),
        "advantage_clip_fired": advantages.clipped,
        "reasons": pa.array(batch.reasons, pa.list_(pa.string())),
        "fate": pa.array([batch.fate(row) for row in range(len(batch.samples))], pa.string()),
    }
