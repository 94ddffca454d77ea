"""Plans a sweep over every combination of some settings, and sums up its runs."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, product
from pathlib import Path
from typing import Any

from rl_core.config.loading import load_recipe
from rl_core.config.recipe import Recipe
from rl_core.config.references import identifying_settings
from rl_core.config.yaml_text import split_values
from rl_core.errors import BadInput
from rl_core.experiments.ab.paired import paired_difference
from rl_core.experiments.ab.plan import common_seed_key, default_metric
from rl_core.store.folder import new_id
from rl_core.store.sweep import Sweep, SweepRun
from rl_core.system.files import hash_json

MAX_RUNS = 1000


@dataclass(frozen=True)
class SweepPlan:
    sweep: Sweep
    recipes: list[Recipe]
    """The recipe of each combination."""


@dataclass(frozen=True)
class SweepRow:
    """One combination's result over its seeds. Runs that failed are left out of the mean."""

    settings: dict[str, Any]
    mean: float | None
    interval: tuple[float, float] | None
    """Student's 95% interval for the mean, if the scores can estimate their spread."""
    scores: list[float | None]
    runs: list[Path | None]
    failed: int


def plan_sweep(
    recipe: str, overrides: Sequence[str], vary: Sequence[str], seeds: int, metric: str | None, higher_is_better: bool
) -> SweepPlan:
    """Checks the arguments and every combination's recipe. Each entry of `vary` has the form `KEY=A,B`."""
    values = _values_by_key(vary)
    if seeds < 1:
        raise BadInput("--seeds must be at least 1.")
    total = seeds * math.prod(map(len, values.values()))
    if total > MAX_RUNS:
        raise BadInput(f"This sweep has {total:,} runs, and the limit is {MAX_RUNS:,}.")
    combinations = [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]
    recipes = [load_recipe(recipe, [*overrides, *map("=".join, each.items())]) for each in combinations]
    seed_key = common_seed_key(recipes)
    if seed_key in values:
        raise BadInput(f"Use --seeds to vary {seed_key}.")
    if metric is None:
        metric = default_metric(recipes)
        higher_is_better = higher_is_better and recipes[0].generates
    first_seed = recipes[0].course.seed
    sweep = Sweep(
        id=f"sweep-{new_id()}",
        plan_hash=hash_json([list(map(identifying_settings, recipes)), seeds, metric, higher_is_better]),
        metric=metric,
        higher_is_better=higher_is_better,
        runs=[
            SweepRun(settings=each, seed=first_seed + number, seed_key=seed_key)
            for each in combinations
            for number in range(seeds)
        ],
    )
    return SweepPlan(sweep, recipes)


def _values_by_key(vary: Sequence[str]) -> dict[str, list[str]]:
    by_key: dict[str, list[str]] = {}
    for setting in vary:
        key, values = split_values(setting, "--vary")
        key = key.lstrip("+")
        if key in by_key or len(set(values)) < len(values):
            raise BadInput(f"--vary names {key}, or one of its values, twice.")
        by_key[key] = values
    if not by_key:
        raise BadInput("A sweep needs at least one --vary KEY=A,B.")
    return by_key


def sweep_rows(sweep: Sweep) -> list[SweepRow]:
    rows = []
    for settings, own_runs in groupby(sweep.runs, key=lambda run: run.settings):
        runs = list(own_runs)
        scores = [run.score for run in runs if run.score is not None]
        estimate = paired_difference(scores) if scores else None
        row = SweepRow(
            settings={key: json.loads(value) for key, value in settings.items()},
            mean=estimate.mean if estimate else None,
            interval=estimate.interval if estimate else None,
            scores=[run.score for run in runs],
            runs=[run.run_dir for run in runs],
            failed=len(runs) - len(scores),
        )
        rows.append(row)
    return rows


def sweep_table(sweep: Sweep) -> tuple[list[str], list[list[Any]]]:
    """Returns a header, and a row for each combination, with the best first."""
    sign = -1 if sweep.higher_is_better else 1
    ranked = sorted(sweep_rows(sweep), key=lambda row: math.inf if row.mean is None else sign * row.mean)
    header = [*sweep.runs[0].settings, sweep.metric, "95% interval", "runs", "failed"]
    rows = []
    for row in ranked:
        values = [json.dumps(value, ensure_ascii=False) for value in row.settings.values()]
        interval = "{:.3f} to {:.3f}".format(*row.interval) if row.interval else None
        rows.append([*values, row.mean, interval, len(row.runs), row.failed])
    return header, rows
