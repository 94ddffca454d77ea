"""Finds how two runs differ, and the first step and stage at which they diverge."""

import filecmp
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa

from rl_core.config.base import changed_keys, flatten
from rl_core.config.recipe import Recipe
from rl_core.store.folder import RunFolder
from rl_core.store.ledger import arrays_of

STAGES = {
    "prompts": "token_ids",
    "tokens": "token_ids",
    "rewards": "shaped_reward",
    "masks": "fate",
    "advantages": "advantages",
}
"""The stages of a step that the ledger records, in order, each with the column that holds its result."""


@dataclass(frozen=True)
class Divergence:
    """The first step and stage at which two runs differ, and the ledger rows that differ there."""

    step: int
    stage: str
    rows: list[int]


@dataclass(frozen=True)
class Comparison:
    """The differences between two runs. Each one is a pair of the first run's value and the second's."""

    recipe: dict[str, tuple[Any, Any]]
    data: dict[str, tuple[Any, Any]]
    versions: dict[str, tuple[Any, Any]]
    common_steps: int
    divergence: Divergence | None
    metrics: dict[str, dict[str, list[float | None]]]
    """Each metric's `mean` and `last` value in the two runs."""


def compare(first: RunFolder, second: RunFolder) -> Comparison:
    return Comparison(
        recipe=_differences(_settings_without_logger(first), _settings_without_logger(second)),
        data=_differences(inputs_of(first), inputs_of(second)),
        versions=_differences(_versions_and_hardware(first), _versions_and_hardware(second)),
        common_steps=len(set(first.ledger.steps()) & set(second.ledger.steps())),
        divergence=first_divergence(first, second),
        metrics=_compare_metrics(first, second),
    )


def inputs_of(run: RunFolder) -> dict[str, str]:
    """Returns the hashes of a run's data and reward code, each under a label for people."""
    manifest = run.manifest
    data = {f"{dataset.split} set {dataset.name}": dataset.content_hash[:12] for dataset in manifest.datasets}
    for dataset in manifest.datasets:
        if dataset.prompt_files_hash:
            data[f"prompt files of {dataset.split} set {dataset.name}"] = dataset.prompt_files_hash[:12]
    data |= {f"code of grpo.gates.{name}": _shortened(digest) for name, digest in manifest.gate_hashes.items()}
    return data | {f"code of env.{name}": _shortened(digest) for name, digest in manifest.reward_hashes.items()}


def _shortened(hashes: str) -> str:
    return "+".join(digest[:12] for digest in hashes.split("+"))


def first_divergence(first: RunFolder, second: RunFolder) -> Divergence | None:
    """Returns where the runs first differ, or None if every step that both have is the same to the last bit."""
    first_steps = first.ledger.steps()
    second_steps = second.ledger.steps()
    first_norms = first.journal.series().get("train/grad_norm", {})
    second_norms = second.journal.series().get("train/grad_norm", {})
    for step in sorted(set(first_steps) & set(second_steps)):
        if divergence := _ledger_divergence(first, second, step):
            return divergence
        both_have_norm = step in first_norms and step in second_norms
        if both_have_norm and repr(first_norms[step]) != repr(second_norms[step]):  # As text, NaN equals NaN.
            return Divergence(step, "gradient norm", [])
    same_last_step = first_steps and second_steps and first_steps[-1] == second_steps[-1]
    if same_last_step and _final_weights_differ(first, second):
        return Divergence(first_steps[-1], "final weights", [])
    return None


def _ledger_divergence(first: RunFolder, second: RunFolder, step: int) -> Divergence | None:
    columns = ["turns", *dict.fromkeys(STAGES.values())]
    first_table = first.ledger.table(step, columns)
    second_table = second.ledger.table(step, columns)
    common_rows = min(len(first_table), len(second_table))
    for stage in STAGES:
        first_values = _comparable_values(first_table, stage)
        second_values = _comparable_values(second_table, stage)
        if rows := [row for row in range(common_rows) if first_values[row] != second_values[row]]:
            return Divergence(step, stage, rows)
    if extra_rows := range(common_rows, max(len(first_table), len(second_table))):
        return Divergence(step, "prompts", list(extra_rows))
    return None


def _final_weights_differ(first: RunFolder, second: RunFolder) -> bool:
    """Compares the final weight files, byte for byte. It returns False if either run has none."""
    if not (first.final.exists() and second.final.exists()):
        return False
    names = [file.name for file in first.final.glob("*.safetensors")]
    _, different, unreadable = filecmp.cmpfiles(first.final, second.final, names, shallow=False)
    return bool(different or unreadable)


def _settings_without_logger(run: RunFolder) -> dict[str, Any]:
    """A key that is newer than the run counts as having its default."""
    return Recipe.model_validate(run.settings).model_dump(mode="json", exclude={"logger"})


def _versions_and_hardware(run: RunFolder) -> dict[str, Any]:
    manifest = run.manifest
    return manifest.versions | flatten(manifest.model_dump(include={"hardware", "precision", "backend"}))


def _compare_metrics(first: RunFolder, second: RunFolder) -> dict[str, dict[str, list[float | None]]]:
    first_series = first.journal.series()
    second_series = second.journal.series()
    metrics = {}
    for name in first_series | second_series:
        values_by_run = [first_series.get(name), second_series.get(name)]
        metrics[name] = {
            "mean": [fmean(values.values()) if values else None for values in values_by_run],
            "last": [values[max(values)] if values else None for values in values_by_run],
        }
    return metrics


def _comparable_values(table: pa.Table, stage: str) -> list[Any]:
    """Returns each row's result of a stage, as text or bytes, so that `==` is exact and NaN equals NaN."""
    column = table[STAGES[stage]]
    if not pa.types.is_list(column.type):
        return list(map(repr, column.to_pylist()))
    arrays = arrays_of(column)
    if stage == "prompts":
        starts = [turns[0]["start"] if turns else None for turns in table["turns"].to_pylist()]
        arrays = [ids[:start] for ids, start in zip(arrays, starts, strict=True)]
    return [np.add(array, 0).tobytes() for array in arrays]  # Adding 0 turns -0.0 into 0.0.


def _differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    first_flat = flatten(first)
    second_flat = flatten(second)
    return {key: (first_flat.get(key), second_flat.get(key)) for key in changed_keys(first, second)}
