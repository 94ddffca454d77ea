"""The end of a step: the guards check it, and the run's progress moves past it."""

from dataclasses import dataclass

from prefect import task

from rl_core.algorithm.guards import extend_streaks, find_faults, stop_cause
from rl_core.algorithm.masking import MaskedBatch
from rl_core.algorithm.metrics import Metrics
from rl_core.config.recipe import Recipe
from rl_core.config.secrets import scrub
from rl_core.errors import nearest
from rl_core.rollout.source import Draw
from rl_core.store.checkpoints import Progress
from tasks.runtime.events import GUARD_TRIPPED, emit
from tasks.runtime.messages import warn
from tasks.runtime.options import RUN_ONCE


@dataclass(frozen=True)
class GuardCheck:
    streaks: dict[str, int]
    """For each guard that found this step bad, the number of bad steps in a row."""
    stop_cause: str | None
    """Says why the run must stop, if a streak has reached `guards.patience`."""


@task(**RUN_ONCE)
def check_guards(progress: Progress, batch: MaskedBatch, metrics: Metrics, recipe: Recipe) -> GuardCheck:
    """Warns of whatever the guards find wrong with the step after `progress`."""
    faults = find_faults(batch, metrics, progress.step, recipe.guards)
    for fault in faults.values():
        warn(f"In step {progress.step + 1}, {fault}.")
    streaks = extend_streaks(progress.streaks, faults)
    cause = stop_cause(streaks, faults, recipe.guards)
    if cause:
        tripped = [guard for guard in faults if streaks[guard] >= recipe.guards.patience]
        emit(GUARD_TRIPPED, {"guards": tripped, "step": progress.step + 1, "message": scrub(cause)})
    return GuardCheck(streaks, cause)


def advance(progress: Progress, draw: Draw, guards: GuardCheck, metrics: Metrics, recipe: Recipe) -> Progress:
    """Returns where the run stands one step after `progress`."""
    step = progress.step + 1
    ranking = recipe.checkpoint_metric
    if recipe.checkpointing.metric_name and recipe.saves_at(step, last=draw.last) and ranking not in metrics:
        warn(f"Step {step} has no {ranking}, so its checkpoint is not ranked.{nearest(ranking, metrics)[:200]}")
    is_empty_loss = ranking == "train/loss" and metrics.get("train/skipped_empty_updates")  # It is 0, and not the best.
    score = None if is_empty_loss else metrics.get(ranking)
    return Progress(step=step, position=draw.position, unfinished=draw.unfinished, streaks=guards.streaks, score=score)
