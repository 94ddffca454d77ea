"""Writes a step's metrics to the journal, from which they go to MLflow."""

from prefect import task

from rl_core.algorithm.masking import MaskedBatch
from rl_core.algorithm.metrics import Metrics, age_metrics, batch_metrics, prefixed, task_metrics
from rl_core.reports.summary import reward_parts
from rl_core.step.clock import lap, step_parts
from rl_core.store.checkpoints import Checkpoint
from tasks.runtime.messages import StepDone, say
from tasks.runtime.options import RUN_ONCE
from tasks.runtime.run import Run

_PROGRESS_LINE = {
    "train/reward": "reward {:.3f}",
    "train/on_policy_distillation/teacher_student_logprob_gap_mean": "gap to the teacher {:.3f}",
    "train/masked_fraction": "masked {:4.0%}",
    "train/token_mult_prob_error": "logprob error {:.3f}",
    "timing/train/total_step_time": "{:.1f} s",
    "validation/accuracy": "validation accuracy {:.3f}",
}
_STORED_PROGRESS_LINE = {
    "train/loss": "loss {:.4f}",
    "train/accuracy": "accuracy {:.3f}",
    "train/masked_fraction": "masked {:4.0%}",
    "timing/train/total_step_time": "{:.1f} s",
    "validation/loss": "validation loss {:.4f}",
}


@task(**RUN_ONCE)
def log_start(run: Run, step: int, validation: Metrics) -> None:
    """Records the validation that comes before training, under the step from which the run starts."""
    _record(run, step, validation)


@task(**RUN_ONCE)
def log_step(run: Run, step: int, batch: MaskedBatch, metrics: Metrics) -> Metrics:
    """Adds the batch's own metrics and the step's timings to `metrics`, records them all, and returns them."""
    of_batch = batch_metrics(batch, run.recipe) | task_metrics(batch) | age_metrics(batch, weight_version=step - 1)
    return _record(run, step, prefixed("train", of_batch) | metrics)


def lacks_validation(run: Run, step: int, *, last: bool) -> bool:
    """Tells whether the run's latest step is `step`, and ended without the validation that was due after it."""
    entries, _ = run.folder.journal.read()
    if not entries or entries[-1].step != step:
        return False
    return run.recipe.validates_at(step, last=last) and run.recipe.validation_metric not in entries[-1].metrics


@task(**RUN_ONCE)
def log_late_validation(run: Run, checkpoint: Checkpoint, validation: Metrics) -> None:
    """Adds a validation to the step from which the run has resumed, and ranks that step's checkpoint by it."""
    score = validation.get(run.recipe.checkpoint_metric)
    if score is not None:
        run.folder.checkpoints.rank(checkpoint, score, run.recipe.ranking)
    run.folder.journal.add_to_last(validation | lap())
    run.tracker.wake()
    metric = run.recipe.validation_metric
    if metric in validation:
        name = metric.replace("/", " ")
        say(f"Step {checkpoint.progress.step} had not been validated. Its {name} is {validation[metric]:.3f}.")


def _record(run: Run, step: int, metrics: Metrics) -> Metrics:
    metrics = metrics | run.usage.take() | lap()
    metrics |= step_parts(metrics)
    run.folder.journal.append(step, metrics)
    run.tracker.wake()
    total_steps = run.data.prompts.total_steps
    counter = f"step {step:{len(str(total_steps))}}/{total_steps}"
    line = _PROGRESS_LINE if run.recipe.generates else _STORED_PROGRESS_LINE
    values = [template.format(metrics[name]) for name, template in line.items() if name in metrics]
    if parts := reward_parts(metrics):  # The reward comes first.
        values[0] += f" ({', '.join(f'{name} {mean:.3f}' for name, mean in parts.items())})"
    say("  ".join([counter, *values]), done=StepDone(step, total_steps))
    run.progress_bar.show(step, total_steps)
    return metrics
