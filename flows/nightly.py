"""The flow of a regression suite: it trains each recipe, checks its metrics, and compares them with earlier runs."""

from collections.abc import Sequence
from contextlib import suppress

from prefect import flow
from prefect.runtime import flow_run

from flows.children import ChildRun, Runner, train_children
from flows.in_turn import InTurn, in_own_process
from flows.side_by_side import SideBySide
from rl_core.cluster.layout import gpus_of_flow
from rl_core.cluster.project import commit_of
from rl_core.config.operation.logger import Mlflow
from rl_core.config.stages import recipes_of
from rl_core.errors import BadInput, RunFailed
from rl_core.experiments.nightly.metric_names import check_metric_names
from rl_core.experiments.nightly.regression import CheckResult, NightlyResult
from rl_core.experiments.nightly.suite import Entry, load_suite
from rl_core.store.night import Night, open_night
from rl_core.system.machine import Places
from tasks.nightly import changes_since_good_night, check_run, publish_nightly_result
from tasks.runtime.host import prepare_host
from tasks.tracking.parent_run import nesting_tag, start_parent


class NightFailed(RunFailed):
    """Raised when a recipe or a check of a suite has failed. Its `night` attribute holds the suite's result."""

    def __init__(self, result: NightlyResult) -> None:
        super().__init__(result.summary())
        self.night = result


@flow(name="nightly", persist_result=False)
def nightly(suite: str = "smoke", overrides: list[str] | None = None, deployment: str | None = None) -> NightlyResult:
    """Runs every recipe of a suite, and fails if any of them or any check does.

    Args:
        suite: The suite to run, as a YAML file or a bundled name: `smoke`, `objectives`, `gpu` or `cluster`.
        overrides: Settings for every recipe, each as `a.b=value`.
        deployment: The deployment that trains recipes side by side, such as `grpo/gpu`. Without one, they take turns.
    """
    project_url = prepare_host(needs_gpus=deployment is None)
    entries = load_suite(suite, overrides or [])
    check_metric_names(entries)
    settings = Mlflow()
    with suppress(BadInput):  # if the first recipe is bad, its own run reports that
        settings = recipes_of(entries[0].recipe, entries[0].overrides)[-1].logger.mlflow
    night = open_night(suite, str(flow_run.id), commit_of(Places().project))
    night.mlflow = night.mlflow or start_parent(f"nightly {suite}", settings)
    night.save()

    result = NightlyResult(suite, night.folder)
    children = [_child_run(night, entry) for entry in entries]
    for index, outcome in train_children(children, _runner(night, children, deployment)):
        entry = entries[index]
        result.checks.append(CheckResult(entry.label, "the run finishes", not outcome.error, outcome.error or ""))
        if outcome.run:
            result.runs[entry.label] = outcome.run.path
        if outcome.run and not outcome.error:
            result.checks += check_run(entry, outcome.run)
    labels = [entry.label for entry in entries]
    result.checks.sort(key=lambda check: labels.index(check.recipe))

    if not result.passed:
        result.changes = changes_since_good_night(night, project_url)
    night.passed = result.passed
    night.save()
    publish_nightly_result(result, night.mlflow, settings)
    if not result.passed:
        raise NightFailed(result)
    return result


def _child_run(night: Night, entry: Entry) -> ChildRun:
    def on_submit(flow_run_id: str) -> None:
        night.submitted[entry.label] = flow_run_id
        night.save()

    return ChildRun(
        trial=f"night-{night.id}/{entry.label}",
        name=entry.label,
        announcement=f"Recipe {entry.label}",
        recipe=entry.recipe,
        overrides=entry.overrides,
        tags=nesting_tag(night.mlflow),
        timeout_s=entry.timeout_s,
        flow_run_id=night.submitted.get(entry.label),
        on_submit=on_submit,
    )


def _runner(night: Night, children: Sequence[ChildRun], deployment: str | None) -> Runner:
    """Keeps the recipes apart from each other, so that one crash fails one recipe."""
    if not deployment:
        return InTurn(lambda child: in_own_process(child, night.folder / f"recipe-{children.index(child)}.log"))

    def job_variables(child: ChildRun) -> dict[str, int]:
        gpus = max(map(gpus_of_flow, recipes_of(child.recipe, child.overrides)))
        return {} if deployment.endswith("/cpu") else {"gpus": gpus}

    return SideBySide(deployment, job_variables, begin_within_s=sum(child.timeout_s or 0 for child in children))
