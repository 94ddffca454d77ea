"""The flow of a sweep, which trains every combination of some settings with the same seeds."""

from typing import Any

from prefect import flow

from flows.attempt import attempt
from rl_core.errors import RunFailed
from rl_core.experiments.sweep import plan_sweep
from rl_core.store.sweep import Sweep, open_sweep
from tasks.runtime.host import prepare_host
from tasks.runtime.messages import say
from tasks.sweep import folder_of, publish_sweep, record, record_if_finished, run_side_by_side, run_tags
from tasks.tracking.parent_run import start_parent


class SweepFailed(RunFailed):
    """Raised when a run of a sweep has failed. It holds the sweep, so that callers can show the result."""

    def __init__(self, sweep: Sweep) -> None:
        errors = [run.error for run in sweep.runs if run.error]
        super().__init__(f"{len(errors)} of the sweep's runs failed. The first: {errors[0]}")
        self.sweep = sweep


@flow(name="sweep", persist_result=False)
def sweep(
    recipe: str,
    vary: list[str],
    seeds: int = 3,
    overrides: list[str] | None = None,
    metric: str | None = None,
    higher_is_better: bool = True,
    deployment: str | None = None,
    job_variables: dict[str, Any] | None = None,
) -> Sweep:
    """Trains each combination with each seed. Running it again continues a sweep that was stopped or that failed.

    Args:
        recipe: The recipe to train, as a YAML file or a bundled name.
        vary: The settings to vary, each as `KEY=A,B`.
        seeds: The number of seeds, counted up from `grpo.seed`.
        overrides: Settings for every run, each as `a.b=value`.
        metric: The metric to compare. The default is `validation/accuracy`, or `train/reward` without validation.
        higher_is_better: Whether a higher value of `metric` is better.
        deployment: The deployment that trains the runs side by side, such as `grpo/gpu`. Without one, they take turns.
        job_variables: The job variables of each of those runs, such as `{"gpus": 8}`.
    """
    prepare_host()
    plan = plan_sweep(recipe, overrides or [], vary, seeds, metric, higher_is_better)
    mlflow = plan.recipes[0].logger.mlflow
    with open_sweep(plan.sweep) as opened:
        opened.mlflow = opened.mlflow or start_parent(f"sweep of {', '.join(opened.runs[0].settings)}", mlflow)
        opened.save()
        if deployment:
            run_side_by_side(opened, recipe, overrides or [], deployment, job_variables)
        else:
            _run_in_turn(opened, recipe, overrides or [])
        publish_sweep(opened, mlflow)
        opened.is_finished = not any(run.error for run in opened.runs)
        opened.save()
    if not opened.is_finished:
        raise SweepFailed(opened)
    return opened


def _run_in_turn(opened: Sweep, recipe: str, overrides: list[str]) -> None:
    for number, run in enumerate(opened.runs, start=1):
        if not record_if_finished(opened, run):
            say(f"Run {number} of {len(opened.runs)}: {run.name}")
            changes = [*overrides, *run.overrides]
            outcome = attempt(run.name, recipe, changes, run_tags(opened, run), resume=folder_of(opened, run))
            record(opened, run, outcome.run, outcome.error)
