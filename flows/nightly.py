"""The flow of a regression suite: it trains each recipe, checks its metrics, and compares them with earlier runs."""

from contextlib import suppress

from prefect import flow

from flows.attempt import attempt
from rl_core.config.loading import load_recipe
from rl_core.config.recipe import Mlflow
from rl_core.errors import BadInput, RunFailed
from rl_core.experiments.nightly.regression import CheckResult, NightlyResult
from rl_core.experiments.nightly.suite import load_suite
from rl_core.store.folder import new_id
from rl_core.system.machine import home
from tasks.nightly import check_run, publish_nightly_result
from tasks.runtime.host import prepare_host
from tasks.runtime.messages import say
from tasks.tracking.parent_run import nesting_tag, start_parent


class NightFailed(RunFailed):
    """Raised when a recipe or a check of a suite has failed. Its `night` attribute holds the suite's result."""

    def __init__(self, result: NightlyResult) -> None:
        super().__init__(result.summary())
        self.night = result


@flow(name="nightly", persist_result=False)
def nightly(suite: str = "smoke", overrides: list[str] | None = None) -> NightlyResult:
    """Runs every recipe of a suite, and fails if any of them or any check does.

    Args:
        suite: The suite to run, as a YAML file or a bundled name: `smoke` or `gpu`.
        overrides: Settings for every recipe, each as `a.b=value`.
    """
    prepare_host()
    entries = load_suite(suite, overrides or [])
    settings = Mlflow()
    with suppress(BadInput):  # if the first recipe is bad, its own run reports that
        settings = load_recipe(entries[0].recipe, entries[0].overrides).logger.mlflow
    result = NightlyResult(suite, home() / "nights" / new_id())
    parent = start_parent(f"nightly {suite}", settings)
    for entry in entries:
        say(f"Recipe {entry.label}")
        outcome = attempt(entry.label, entry.recipe, entry.overrides, nesting_tag(parent), timeout_s=entry.timeout_s)
        result.checks.append(CheckResult(entry.label, "the run finishes", not outcome.error, outcome.error or ""))
        if outcome.run:
            result.runs[entry.label] = outcome.run.path
        if outcome.run and not outcome.error:
            result.checks += check_run(entry, outcome.run)
    publish_nightly_result(result, parent, settings)
    if not result.passed:
        raise NightFailed(result)
    return result
