"""The ledger: a Parquet file for each step, with a row for every sample that was generated."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rl_core.algorithm.masking import MaskedBatch, mask_batch
from rl_core.algorithm.zeroed import Zeroed
from rl_core.config.recipe import Algorithm
from rl_core.errors import BadInput
from rl_core.samples.arrays import TokenArrays, arrays_by_name
from rl_core.samples.images import PlacedImage
from rl_core.samples.sample import Sample, Turn
from rl_core.system.files import atomic
from rl_core.system.images import ImageStore, image_cache

_TURN = pa.struct(
    {
        "start": pa.int32(),
        "end": pa.int32(),
        "finish_reason": pa.string(),
        "weight_version": pa.int32(),
        "invalid_tool_call": pa.bool_(),
        "malformed_thinking": pa.bool_(),
        "context_start": pa.int32(),
    }
)
_IMAGE = pa.struct({"hash": pa.string(), "start": pa.int32(), "end": pa.int32()})
# These columns hold the sample's attributes of the same names.
_SAMPLE_COLUMNS = {
    **dict.fromkeys(["id", "group_id", "task", "prompt_id", "failure", "dropped", "reward_error"], pa.string()),
    **dict.fromkeys(["environment", "data_source"], pa.string()),
    **dict.fromkeys(["seed", "length", "weight_version"], pa.int64()),
    **dict.fromkeys(["truncated", "flagged", "correct", "stated_correct", "had_outage", "preferred"], pa.bool_()),
    "reward": pa.float64(),
    "token_ids": pa.list_(pa.int32()),
    **dict.fromkeys(["generation_logprobs", "policy_logprobs", "reference_logprobs"], pa.list_(pa.float32())),
}
# So do these, as JSON. They are written only if some sample has a value.
_JSON_COLUMNS = ("reward_info", "gate_results")
# So do these, so that a search need not decode tokens. They are written only if every sample has its text.
TEXT_COLUMNS = ("prompt", "completion")
_LONGEST_REFERENCE = 4000
"""A reference may be a program's tests, which can have megabytes."""


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.images = ImageStore(folder.parent / "images")

    def steps(self) -> list[int]:
        return sorted(int(path.stem.removeprefix("step-")) for path in self.folder.glob("step-*.parquet"))

    def write(self, step: int, batch: MaskedBatch) -> None:
        """Writes the step's file atomically, in the place of any earlier one."""
        keep_images(batch.samples, self.images)
        self._write(step, _step_table(step, batch))

    def record_zeroed(self, step: int, zeroed: Mapping[int, Zeroed]) -> None:
        """Fills in, by row number, the columns that are known only after the step's update."""
        table = self.table(step)
        for name, column in _zeroed_columns(zeroed, len(table)).items():
            table = table.set_column(table.column_names.index(name), name, column)
        self._write(step, table)

    def write_samples(self, step: int, samples: Sequence[Sample]) -> None:
        """Writes samples that meet no gate and get no advantage, such as those of a validation."""
        keep_images(samples, self.images)
        self._write(step, samples_table(step, samples))

    def _write(self, step: int, table: pa.Table) -> None:
        with atomic(self.path(step)) as partial:
            pq.write_table(table, partial, compression="zstd", use_dictionary=["task", "fate", "prompt"])

    def table(self, step: int, columns: Sequence[str] | None = None) -> pa.Table:
        with self._opened(step) as file:
            return file.read(columns)

    def schema(self, step: int) -> pa.Schema:
        with self._opened(step) as file:
            return file.schema_arrow

    @contextmanager
    def _opened(self, step: int) -> Iterator[pq.ParquetFile]:
        if not self.path(step).exists():
            steps = self.steps()
            available = f"{steps[0]} to {steps[-1]}" if steps else "none yet"
            raise BadInput(f"The ledger has no step {step}; it has {available}.")
        try:
            with pq.ParquetFile(self.path(step)) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise BadInput(f"{self.path(step)} is damaged: {error}") from None

    def set_aside_after(self, step: int, folder: Path) -> None:
        """Moves the later steps to `folder`. A resume undoes them, but they may explain why the run crashed."""
        for later in self.steps():
            if later > step:
                path = self.path(later)
                folder.mkdir(parents=True, exist_ok=True)
                path.rename(folder / f"{path.name}.undone")

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06}.parquet"


def keep_images(samples: Sequence[Sample], store: ImageStore) -> None:
    """Copies the samples' images out of the cache. Call it before writing rows that name them."""
    if hashes := {image.hash for sample in samples for image in sample.images}:
        store.copy_from(image_cache(), hashes)


def samples_table(step: int, samples: Sequence[Sample]) -> pa.Table:
    return pa.table(_sample_columns(step, samples))


def usual_columns(*, masked: bool) -> pa.Table:
    """Returns a table without rows, of the columns that this release always writes. `masked` adds a training step's."""
    sample = Sample("", "", np.arange(2), (Turn(1, 2),), np.zeros(1, np.float32), 0.0, prompt="", completion="")
    table = _step_table(0, mask_batch([sample], Algorithm())) if masked else samples_table(0, [sample])
    return table.slice(0, 0)


def _step_table(step: int, batch: MaskedBatch) -> pa.Table:
    columns = _sample_columns(step, batch.samples) | _masking_columns(batch)
    columns |= _zeroed_columns({}, len(batch.samples))
    columns["age"] = pa.array([_age(sample, step) for sample in batch.samples], pa.int64())
    gates = {name: {"enabled": gate.enabled, "threshold": gate.threshold} for name, gate in batch.gates.items()}
    return pa.table(columns, metadata={"gates": json.dumps(gates)})


def kept_reference(reference: str | None) -> str | None:
    """Returns as much of a reference as the ledger keeps, as valid text."""
    if reference is None:
        return None
    ending = "…" if len(reference) > _LONGEST_REFERENCE else ""
    return reference[:_LONGEST_REFERENCE].encode(errors="replace").decode() + ending


def samples_of(table: pa.Table) -> list[Sample]:
    """Rebuilds the samples from the rows of a ledger file. Those of an earlier release lack some columns."""
    columns = {}
    stored = set(table.column_names)
    for name in (field.name for field in fields(Sample) if field.name in stored & _SAMPLE_COLUMNS.keys()):
        is_list = pa.types.is_list(_SAMPLE_COLUMNS[name])
        columns[name] = arrays_of(table[name]) if is_list else table[name].to_pylist()
    columns["turns"] = [tuple(Turn(**turn) for turn in turns) for turns in table["turns"].to_pylist()]
    columns["arrays"] = _token_arrays_of(table)
    for name in stored.intersection(_JSON_COLUMNS):
        columns[name] = [json.loads(text or "{}") for text in table[name].to_pylist()]
    if "images" in stored:
        columns["images"] = [tuple(PlacedImage(**image) for image in row) for row in table["images"].to_pylist()]
    for name in stored & {*TEXT_COLUMNS, "reference"}:
        columns[name] = table[name].to_pylist()
    if "reward_parts" in stored:
        columns["reward_parts"] = [parts or {} for parts in table["reward_parts"].to_pylist()]
    samples = [Sample(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]
    return list(map(_before_own_gates, samples))


def _before_own_gates(sample: Sample) -> Sample:
    """Takes back a failure that a gate caused. Masking fails the sample again, unless the gate is now off."""
    if sample.failure and sample.failure in sample.gate_results.values():
        return replace(sample, failure=None)
    return sample


def arrays_of(column: pa.ChunkedArray) -> list[Any]:
    """Returns a column of lists as NumPy views of its memory, with None for a null."""
    arrays: list[Any] = []
    for chunk in column.chunks:
        values = chunk.values.to_numpy()
        bounds = pairwise(chunk.offsets.to_pylist())
        for (start, end), is_valid in zip(bounds, chunk.is_valid().to_pylist(), strict=True):
            arrays.append(values[start:end] if is_valid else None)
    return arrays


def gate_settings(table: pa.Table) -> dict[str, dict[str, Any]]:
    """Returns the `enabled` and `threshold` that each gate had in the table's step. A validation has no gates."""
    return dict(json.loads((table.schema.metadata or {}).get(b"gates", "{}")))


def _sample_columns(step: int, samples: Sequence[Sample]) -> dict[str, Any]:
    columns: dict[str, Any] = {"step": np.full(len(samples), step), "row": np.arange(len(samples))}
    for name, kind in _SAMPLE_COLUMNS.items():
        columns[name] = pa.array([getattr(sample, name) for sample in samples], kind)
    turns = [[vars(turn) for turn in sample.turns] for sample in samples]
    finish_reasons = [sample.turns[-1].finish_reason if sample.turns else None for sample in samples]
    columns["turns"] = pa.array(turns, pa.list_(_TURN))
    columns["finish_reason"] = pa.array(finish_reasons, pa.string())
    columns["reference"] = pa.array([kept_reference(sample.reference) for sample in samples], pa.string())
    return columns | _optional_columns(samples) | _token_array_columns(samples)


def _age(sample: Sample, step: int) -> int | None:
    """Counts the steps that have trained since the sample's oldest turn began."""
    return None if sample.weight_version is None else step - 1 - sample.weight_version


def _optional_columns(samples: Sequence[Sample]) -> dict[str, Any]:
    columns = {}
    if parts := {name: pa.float64() for sample in samples for name in sample.reward_parts}:
        columns["reward_parts"] = pa.array([sample.reward_parts or None for sample in samples], pa.struct(parts))
    if any(sample.images for sample in samples):
        columns["images"] = pa.array([list(map(vars, sample.images)) for sample in samples], pa.list_(_IMAGE))
    for name in TEXT_COLUMNS:
        texts = [getattr(sample, name) for sample in samples]
        if None not in texts:
            columns[name] = pa.array(texts, pa.large_string())
    for name in _JSON_COLUMNS:
        values = [getattr(sample, name) for sample in samples]
        if any(values):
            columns[name] = pa.array([json.dumps(value) if value else None for value in values], pa.string())
    return columns


def _masking_columns(batch: MaskedBatch) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for name, reading in batch.gates.items():
        columns[f"{name}_value"] = reading.values
        columns[f"{name}_fired"] = reading.fired
    advantages = batch.advantages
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


def _zeroed_columns(zeroed: Mapping[int, Zeroed], rows: int) -> dict[str, Any]:
    entries = [zeroed.get(row, Zeroed({}, is_whole=False)) for row in range(rows)]
    first_reasons = [next(iter(entry.tokens)) if entry.is_whole else None for entry in entries]
    return {
        "zeroed_tokens": pa.array([sum(entry.tokens.values()) for entry in entries], pa.int64()),
        "zeroed_by": pa.array([list(entry.tokens) for entry in entries], pa.list_(pa.string())),
        "no_gradient": pa.array(first_reasons, pa.string()),
    }


def _token_array_columns(samples: Sequence[Sample]) -> dict[str, Any]:
    """Stores each per-token array flattened, with its shape in the column `NAME_shape`."""
    columns = {}
    for name, array in arrays_by_name().items():
        rows = [sample.arrays.get(array) for sample in samples]
        if array.in_ledger and any(values is not None for values in rows):
            flattened = [None if values is None else values.ravel() for values in rows]
            shapes = [None if values is None else values.shape for values in rows]
            columns[name] = pa.array(flattened, pa.list_(pa.from_numpy_dtype(array.dtype)))
            columns[f"{name}_shape"] = pa.array(shapes, pa.list_(pa.int32()))
    return columns


def _token_arrays_of(table: pa.Table) -> list[TokenArrays]:
    rows: list[TokenArrays] = [{} for _ in range(len(table))]
    for name, array in arrays_by_name().items():
        if name not in table.column_names:
            continue
        for row, (stored, shape) in enumerate(zip(table[name], table[f"{name}_shape"].to_pylist(), strict=True)):
            if stored.is_valid:
                values = stored.values.to_numpy(zero_copy_only=False).reshape(shape)
                rows[row] = {**rows[row], array: values}
    return rows
