"""Finds a run's best step, by the metric that ranks its checkpoints."""

import math
from collections.abc import Mapping

from rl_core.config.recipe import Recipe
from rl_core.errors import BadInput
from rl_core.store.folder import RunFolder
from rl_core.store.journal import metric_name


def resolve_step(run: RunFolder, step: int | str) -> int:
    """Takes a step's number, also as text, or `best`."""
    if step == "best":
        return best_step(run)
    try:
        return int(step)
    except ValueError:
        raise BadInput(f"A step is a number or `best`, not {step!r:.60}.") from None


def best_step(run: RunFolder) -> int:
    """A tie goes to a step that has a checkpoint, and then to the later one.

    A training metric is noisy and only ranks the periodic checkpoints, so its best step is the best of those.
    """
    recipe = Recipe.model_validate(run.settings)
    metric = recipe.checkpoint_metric
    values = run.journal.series().get(metric_name(metric), {})
    first_step = run.manifest.first_step
    steps = {step for step, value in values.items() if step >= first_step and math.isfinite(value)}
    if not steps:
        raise BadInput(f"The run {run.path.name} has no best step, because no step of it has {metric}.")
    saved = {checkpoint.progress.step for checkpoint in run.checkpoints.all()}
    if not metric.startswith("validation/"):
        steps = (steps & saved) or steps
    sign = recipe.ranking.sign
    return max(steps, key=lambda step: (sign * values[step], step in saved, step))


def incomplete_validation(series: Mapping[str, Mapping[int, float]]) -> str | None:
    """Says so if an outage spoiled a run's last validation. An earlier one must not be taken for its result."""
    unscored = series.get("validation/num_unscored", {})
    last = max(unscored, default=0)
    if not unscored.get(last):
        return None
    return f"An outage left {unscored[last]:g} samples of its last validation unscored, at step {last}."
