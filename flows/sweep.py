"""The flow of a sweep, which trains every combination of some settings with the same seeds."""

from typing import Any

from prefect import flow

from flows.children import ChildRun, train_children
from flows.in_turn import InTurn, as_subflow
from flows.side_by_side import SideBySide
from rl_core.errors import RunFailed
from rl_core.experiments.sweep import plan_sweep
from rl_core.store.sweep import Sweep, open_sweep
from tasks.runtime.host import prepare_host
from tasks.runtime.pools import require_deployment
from tasks.sweep import publish_sweep, record
from tasks.tracking.parent_run import nesting_tag, start_parent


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
    if deployment:
        require_deployment(deployment)
    runner = SideBySide(deployment, lambda _: job_variables) if deployment else InTurn(as_subflow)
    mlflow = plan.recipes[0].logger.mlflow
    with open_sweep(plan.sweep) as opened:
        opened.mlflow = opened.mlflow or start_parent(f"sweep of {', '.join(opened.runs[0].settings)}", mlflow)
        opened.save()
        children = [_child_run(opened, index, recipe, overrides or []) for index in range(len(opened.runs))]
        for index, outcome in train_children(children, runner):
            record(opened, opened.runs[index], outcome.run, outcome.error)
        publish_sweep(opened, mlflow)
        opened.is_finished = not any(run.error for run in opened.runs)
        opened.save()
    if not opened.is_finished:
        raise SweepFailed(opened)
    return opened


def _child_run(opened: Sweep, index: int, recipe: str, overrides: list[str]) -> ChildRun:
    run = opened.runs[index]

    def on_submit(flow_run_id: str) -> None:
        run.flow_run_id = flow_run_id
        opened.save()

    return ChildRun(
        trial=f"{opened.id}/{index}",
        name=run.name,
        announcement=f"Run {index + 1} of {len(opened.runs)}: {run.name}",
        recipe=recipe,
        overrides=[*overrides, *run.overrides],
        tags=nesting_tag(opened.mlflow),
        flow_run_id=run.flow_run_id,
        on_submit=on_submit,
    )
