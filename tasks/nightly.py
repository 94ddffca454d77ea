"""A night's checks, its baselines from MLflow, and its records."""

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from prefect import task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE

from rl_core.config.loading import load_recipe
from rl_core.config.recipe import Mlflow, Recipe
from rl_core.config.secrets import scrub
from rl_core.errors import describe
from rl_core.experiments.nightly.checks import CheckOutcome, Values, run_check
from rl_core.experiments.nightly.regression import CheckResult, NightlyResult, against_baseline, baseline_key
from rl_core.experiments.nightly.suite import BaselineComparison, Entry
from rl_core.reports.formatting import markdown
from rl_core.store.folder import RunFolder
from rl_core.store.manifest import MlflowLink
from rl_core.system.files import hash_json, write_text
from tasks.tracking.mlflow_client import connect, experiment_id, tracking_uri
from tasks.tracking.parent_run import finish_parent, unless_mlflow_is_down

if TYPE_CHECKING:
    from mlflow import MlflowClient

BASELINE_TAG = "winnow.baseline"
"""Only a run that passed has it. It stands for the recipe and the hardware."""
_NIGHTS = 30


@task(cache_policy=NO_CACHE, persist_result=False)
def check_run(entry: Entry, run: RunFolder) -> list[CheckResult]:
    recipe, series = load_recipe(entry.recipe, entry.overrides), run.journal.series()
    key = hash_json([baseline_key(recipe), run.manifest.hardware])[:16]
    outcomes = [(check, run_check(check, series)) for check in entry.checks]
    outcomes += _compare(entry.compare, recipe, key, series)
    if all(outcome.passed for _, outcome in outcomes) and run.mlflow and run.mlflow.run_id:
        with unless_mlflow_is_down("this night as a baseline"):
            connect(tracking_uri(recipe.logger.mlflow.tracking_uri)).set_tag(run.mlflow.run_id, BASELINE_TAG, key)
    return [CheckResult(entry.label, check, outcome.passed, outcome.detail) for check, outcome in outcomes]


@task(cache_policy=NO_CACHE, persist_result=False)
def publish_night(night: NightlyResult, parent: MlflowLink | None, settings: Mlflow) -> None:
    junit, table = night.folder / "junit.xml", night.folder / "checks.json"
    write_text(junit, night.junit())
    write_text(table, json.dumps({"columns": night.HEADER, "data": night.rows()}))
    summary = markdown([night.summary()], night.HEADER, night.rows())
    create_markdown_artifact(summary, description="The night's checks")
    finish_parent(
        parent,
        settings,
        failed=not night.passed,
        tags={"winnow.suite": night.suite, "winnow.passed": str(night.passed).lower(), "mlflow.note.content": summary},
        metrics={"nightly/checks": len(night.checks), "nightly/failed": sum(not c.passed for c in night.checks)},
        files=[junit, table],
    )


def _compare(
    metrics: Sequence[BaselineComparison], recipe: Recipe, key: str, series: dict[str, dict[int, float]]
) -> Iterator[tuple[str, CheckOutcome]]:
    """A comparison that could not be made has not passed."""
    for watched in metrics:
        try:
            earlier = _history(connect(tracking_uri(recipe.logger.mlflow.tracking_uri)), recipe, key, watched)
        except Exception as error:
            outcome = CheckOutcome(False, scrub(f"MLflow gave no baseline: {describe(error)[:300]}"))
        else:
            outcome = against_baseline(watched, series, earlier)
        yield f"{watched.statistic} {watched.metric} holds", outcome


def _history(client: "MlflowClient", recipe: Recipe, key: str, watched: BaselineComparison) -> list[Values]:
    if watched.pinned_run:
        runs = [client.get_run(watched.pinned_run)]
    else:
        experiment = experiment_id(client, recipe.logger.mlflow.experiment_name)
        runs = client.search_runs([experiment], f"tags.`{BASELINE_TAG}` = '{key}'", max_results=_NIGHTS)
    return [{m.step: m.value for m in client.get_metric_history(run.info.run_id, watched.metric)} for run in runs]
