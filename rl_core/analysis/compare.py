"""How two runs differ, and the first step and stage at which they part ways."""

import filecmp
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa

from rl_core.config.base import changed_keys, flatten
from rl_core.store.folder import RunFolder
from rl_core.store.ledger import arrays_of

STAGES = {
    "prompts": "token_ids",
    "tokens": "token_ids",
    "rewards": "shaped_reward",
    "masks": "fate",
    "advantages": "advantages",
}
"""The stages that the ledger shows, in a step's order, each with its column."""


@dataclass(frozen=True)
class Divergence:
    step: int
    stage: str
    rows: list[int]


@dataclass(frozen=True)
class Comparison:
    """Each difference is a pair of the first run's value and the second's."""

    recipe: dict[str, tuple[Any, Any]]
    data: dict[str, tuple[Any, Any]]
    versions: dict[str, tuple[Any, Any]]
    common_steps: int
    divergence: Divergence | None
    metrics: dict[str, dict[str, list[float | None]]]
    """Each metric's `mean` and `last` value in the two runs."""


def compare(first: RunFolder, second: RunFolder) -> Comparison:
    runs = first, second
    settings = [{key: value for key, value in run.settings.items() if key != "logger"} for run in runs]
    series = [run.journal.series() for run in runs]
    metrics = {
        name: {
            "mean": [fmean(side[name].values()) if name in side else None for side in series],
            "last": [side[name][max(side[name])] if name in side else None for side in series],
        }
        for name in series[0] | series[1]
    }
    machine = [flatten(run.manifest.model_dump(include={"hardware", "precision", "backend"})) for run in runs]
    return Comparison(
        recipe=_differences(*settings),
        data=_differences(*map(inputs_of, runs)),
        versions=_differences(*(run.manifest.versions | facts for run, facts in zip(runs, machine, strict=True))),
        common_steps=len(set(first.ledger.steps()) & set(second.ledger.steps())),
        divergence=first_divergence(first, second),
        metrics=metrics,
    )


def inputs_of(run: RunFolder) -> dict[str, str]:
    """The hashes of a run's data and reward code."""
    manifest = run.manifest
    data = {f"{dataset.split} set {dataset.name}": dataset.content_hash[:12] for dataset in manifest.datasets}
    return data | {f"code of env.{name}": digest[:12] for name, digest in manifest.reward_hashes.items()}


def first_divergence(first: RunFolder, second: RunFolder) -> Divergence | None:
    """Null if every step that both runs have is the same to the last bit."""
    runs, steps = (first, second), [run.ledger.steps() for run in (first, second)]
    norms = [run.journal.series().get("train/grad_norm", {}) for run in runs]
    for step in sorted(set(steps[0]) & set(steps[1])):
        tables = [run.ledger.table(step, ["turns", *dict.fromkeys(STAGES.values())]) for run in runs]
        for stage in STAGES:
            ours, theirs = (_values(table, stage) for table in tables)
            if rows := [row for row, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]]:
                return Divergence(step, stage, rows)
        if len(tables[0]) != len(tables[1]):
            return Divergence(step, "prompts", list(range(*sorted(map(len, tables)))))
        if all(step in side for side in norms) and repr(norms[0][step]) != repr(norms[1][step]):  # NaN equals NaN
            return Divergence(step, "gradient norm", [])
    if steps[0] and steps[0][-1:] == steps[1][-1:] and first.final.exists() and second.final.exists():
        names = [file.name for file in first.final.glob("*.safetensors")]
        if any(filecmp.cmpfiles(first.final, second.final, names, shallow=False)[1:]):
            return Divergence(steps[0][-1], "final weights", [])
    return None


def _values(table: pa.Table, stage: str) -> list[Any]:
    column = table[STAGES[stage]]
    if not pa.types.is_list(column.type):
        return list(map(repr, column.to_pylist()))
    arrays = arrays_of(column)
    if stage == "prompts":
        starts = [turns[0]["start"] if turns else None for turns in table["turns"].to_pylist()]
        arrays = [ids[:start] for ids, start in zip(arrays, starts, strict=True)]
    return [np.add(array, 0).tobytes() for array in arrays]  # adding makes -0.0 into 0.0


def _differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    ours, theirs = flatten(first), flatten(second)
    return {key: (ours.get(key), theirs.get(key)) for key in changed_keys(first, second)}
