"""Closes a step's books: its metrics go to the journal, and the guards have their say."""

from rl_core.algorithm.guards import extend_streaks, find_faults, stop_cause
from rl_core.algorithm.masking import MaskedBatch
from rl_core.algorithm.metrics import Metrics, age_metrics, batch_metrics, prefixed, task_metrics
from rl_core.errors import nearest
from rl_core.rollout.collector import Rollouts
from rl_core.store.checkpoints import Progress
from tasks.runtime.messages import StepDone, say, warn
from tasks.runtime.run import Run
from tasks.runtime.stage import stage

_SHOWN = {
    "train/reward": "reward {:.3f}",
    "train/masked_fraction": "masked {:4.0%}",
    "train/token_mult_prob_error": "logprob error {:.3f}",
    "timing/train/total_step_time": "{:.1f} s",
    "validation/accuracy": "validation accuracy {:.3f}",
}


@stage()
def log_start(run: Run, validation: Metrics) -> None:
    """The first validation is step 0."""
    _record(run, 0, validation)


@stage()
def log_step(run: Run, step: int, rollouts: Rollouts, batch: MaskedBatch, metrics: Metrics) -> str | None:
    """Returns why the run must stop, if it must."""
    recipe, version = run.recipe, step - 1
    described = batch_metrics(batch, recipe) | task_metrics(batch) | age_metrics(batch, version)
    metrics = _record(run, step, prefixed("train", described) | metrics)
    faults = find_faults(batch, metrics, version, recipe.guards)
    for fault in faults.values():
        warn(f"In step {step}, {fault}.")
    ranking = recipe.checkpoint_metric
    if recipe.saves_at(step, last=rollouts.last) and recipe.checkpointing.metric_name and ranking not in metrics:
        warn(f"Step {step} has no {ranking}, so its checkpoint is not ranked.{nearest(ranking, metrics)[:200]}")
    streaks = extend_streaks(run.progress.streaks, faults)
    run.progress = Progress(step=step, position=rollouts.position, streaks=streaks, score=metrics.get(ranking))
    return rollouts.shortfall or stop_cause(streaks, faults, recipe.guards)


def _record(run: Run, step: int, metrics: Metrics) -> Metrics:
    assert run.tracker
    metrics, total = metrics | run.clock.lap(), run.checked.prompts.total_steps
    run.folder.journal.append(step, metrics)
    run.tracker.wake()
    shown = [form.format(metrics[name]) for name, form in _SHOWN.items() if name in metrics]
    say("  ".join([f"step {step:{len(str(total))}}/{total}", *shown]), done=StepDone(step, total))
    return metrics
