"""Writes a step's metrics to the journal, from which they go to MLflow."""

from prefect import task

from rl_core.algorithm.masking import MaskedBatch
from rl_core.algorithm.metrics import Metrics, age_metrics, batch_metrics, prefixed, task_metrics
from rl_core.run.clock import lap
from tasks.runtime.messages import StepDone, say
from tasks.runtime.options import RUN_ONCE
from tasks.runtime.run import Run

_PROGRESS_LINE = {
    "train/reward": "reward {:.3f}",
    "train/masked_fraction": "masked {:4.0%}",
    "train/token_mult_prob_error": "logprob error {:.3f}",
    "timing/train/total_step_time": "{:.1f} s",
    "validation/accuracy": "validation accuracy {:.3f}",
}


@task(**RUN_ONCE)
def log_start(run: Run, total_steps: int, validation: Metrics) -> None:
    """Records the validation that comes before training, as step 0."""
    _record(run, 0, total_steps, validation)


@task(**RUN_ONCE)
def log_step(run: Run, step: int, total_steps: int, batch: MaskedBatch, metrics: Metrics) -> Metrics:
    """Adds the batch's own metrics and the step's timings to `metrics`, records them all, and returns them."""
    of_batch = batch_metrics(batch, run.recipe) | task_metrics(batch) | age_metrics(batch, weight_version=step - 1)
    return _record(run, step, total_steps, prefixed("train", of_batch) | metrics)


def _record(run: Run, step: int, total_steps: int, metrics: Metrics) -> Metrics:
    metrics = metrics | run.usage.take() | lap()
    run.folder.journal.append(step, metrics)
    run.tracker.wake()
    counter = f"step {step:{len(str(total_steps))}}/{total_steps}"
    values = [template.format(metrics[name]) for name, template in _PROGRESS_LINE.items() if name in metrics]
    say("  ".join([counter, *values]), done=StepDone(step, total_steps))
    run.progress_bar.show(step, total_steps)
    return metrics
