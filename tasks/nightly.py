"""Checks a nightly suite's runs, compares them with baselines from MLflow, and publishes the result."""

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from prefect import task
from prefect.artifacts import create_markdown_artifact

from rl_core.cluster.project import commits_between
from rl_core.config.operation.logger import Mlflow
from rl_core.config.recipe import Recipe
from rl_core.config.secrets import scrub
from rl_core.config.stages import recipes_of
from rl_core.experiments.nightly.checks import CheckOutcome, Values, run_check
from rl_core.experiments.nightly.findings import check_findings
from rl_core.experiments.nightly.regression import CheckResult, NightlyResult, against_baseline, baseline_key
from rl_core.experiments.nightly.suite import BaselineComparison, Entry
from rl_core.reports.formatting import markdown
from rl_core.store.folder import RunFolder
from rl_core.store.manifest import MlflowLink
from rl_core.store.night import Night, last_good_night
from rl_core.system.files import hash_json, write_text
from rl_core.system.machine import Places
from tasks.runtime.events import REGRESSION, emit
from tasks.runtime.options import RUN_ONCE
from tasks.tracking.mlflow_client import connect, experiment_id, explain_failure, tracking_uri
from tasks.tracking.parent_run import finish_parent, unless_mlflow_is_down

if TYPE_CHECKING:
    from mlflow import MlflowClient

BASELINE_TAG = "winnow.baseline"
"""The MLflow tag of a run that passed its checks. Its value is a hash of the recipe and the hardware."""
_MAX_BASELINE_RUNS = 30
_MAX_COMMITS = 20


@task(**RUN_ONCE)
def check_run(entry: Entry, run: RunFolder) -> list[CheckResult]:
    """Runs a suite entry's checks and comparisons, and tags the run as a baseline if they all pass."""
    recipe = recipes_of(entry.recipe, entry.overrides)[-1]
    series = run.journal.series()
    key = hash_json([baseline_key(recipe), run.manifest.hardware])[:16]
    outcomes = [(check, run_check(check, series)) for check in entry.checks]
    outcomes += check_findings(entry.fail_on, run)
    outcomes += _compare_with_baselines(entry.compare, recipe, key, series)
    passed = all(outcome.passed for _, outcome in outcomes)
    if passed and run.mlflow and run.mlflow.run_id:
        with unless_mlflow_is_down("this night as a baseline"):
            client = connect(tracking_uri(recipe.logger.mlflow.tracking_uri))
            client.set_tag(run.mlflow.run_id, BASELINE_TAG, key)
    return [CheckResult(entry.label, check, outcome.passed, outcome.detail) for check, outcome in outcomes]


def changes_since_good_night(night: Night, project_url: str | None) -> list[str]:
    """Names the project's commits between the suite's last good night and this one."""
    good = last_good_night(night.suite)
    if not (good and good.commit and night.commit):
        return []
    if good.commit == night.commit:
        return [f"The last good night, {good.id}, had the same commit of the project, {night.commit[:12]}."]
    commits = commits_between(Places().project, project_url, good.commit, night.commit)
    lines = [f"Since the last good night, {good.id}, the project has had {good.commit[:12]}..{night.commit[:12]}:"]
    lines += [f"  {scrub(commit)[:120]}" for commit in commits[:_MAX_COMMITS]]
    if len(commits) > _MAX_COMMITS:
        lines.append(f"  and {len(commits) - _MAX_COMMITS} more")
    return lines


@task(**RUN_ONCE)
def publish_nightly_result(result: NightlyResult, parent: MlflowLink | None, settings: Mlflow) -> None:
    """Writes the JUnit file and the table of checks, and publishes the result in Prefect and MLflow."""
    junit = result.folder / "junit.xml"
    table = result.folder / "checks.json"
    write_text(junit, result.junit())
    write_text(table, json.dumps({"columns": result.HEADER, "data": result.rows()}))
    summary = markdown(result.summary().splitlines(), result.HEADER, result.rows())
    create_markdown_artifact(summary, description="The night's checks")
    failed_checks = [vars(check) for check in result.checks if not check.passed]
    if failed_checks:
        emit(REGRESSION, {"suite": result.suite, "failed": failed_checks, "changes": result.changes})
    finish_parent(
        parent,
        settings,
        failed=not result.passed,
        tags={
            "winnow.suite": result.suite,
            "winnow.passed": str(result.passed).lower(),
            "mlflow.note.content": summary,
        },
        metrics={"nightly/checks": len(result.checks), "nightly/failed": len(failed_checks)},
        files=[junit, table],
    )


def _compare_with_baselines(
    comparisons: Sequence[BaselineComparison], recipe: Recipe, key: str, series: dict[str, dict[int, float]]
) -> Iterator[tuple[str, CheckOutcome]]:
    """Yields each comparison's name and outcome. A comparison fails if MLflow cannot be asked for its baseline."""
    for comparison in comparisons:
        try:
            client = connect(tracking_uri(recipe.logger.mlflow.tracking_uri))
            earlier = _baseline_histories(client, recipe, key, comparison)
        except Exception as error:
            outcome = CheckOutcome(False, f"MLflow gave no baseline. {explain_failure(error)}")
        else:
            outcome = against_baseline(comparison, series, earlier)
        yield f"{comparison.statistic} {comparison.metric} holds", outcome


def _baseline_histories(
    client: "MlflowClient", recipe: Recipe, key: str, comparison: BaselineComparison
) -> list[Values]:
    """Returns the metric's values by step for the pinned run, or else for each recent baseline run."""
    if comparison.pinned_run:
        runs = [client.get_run(comparison.pinned_run)]
    else:
        experiment = experiment_id(client, recipe.logger.mlflow.experiment_name)
        runs = client.search_runs([experiment], f"tags.`{BASELINE_TAG}` = '{key}'", max_results=_MAX_BASELINE_RUNS)
    histories: list[Values] = []
    for run in runs:
        points = client.get_metric_history(run.info.run_id, comparison.metric)
        histories.append({point.step: point.value for point in points})
    return histories
