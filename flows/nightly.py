"""The regression suite: trains each recipe, checks its metrics, and compares them with earlier nights."""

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
from tasks.nightly import check_run, publish_night
from tasks.runtime.host import prepare_host
from tasks.runtime.messages import say
from tasks.tracking.parent_run import nesting_tag, start_parent


class NightFailed(RunFailed):
    def __init__(self, night: NightlyResult) -> None:
        super().__init__(night.summary())
        self.night = night


@flow(name="nightly", persist_result=False)
def nightly(suite: str = "smoke", overrides: list[str] | None = None) -> NightlyResult:
    """Runs every recipe of a suite, and fails if any of them or any check does.

    Args:
        suite: A YAML file, or a bundled name: `smoke` or `gpu`.
        overrides: Settings for every recipe.
    """
    prepare_host()
    entries, settings = load_suite(suite, overrides or []), Mlflow()
    with suppress(BadInput):  # that recipe's own run will say what is wrong
        settings = load_recipe(entries[0].recipe, entries[0].overrides).logger.mlflow
    night = NightlyResult(suite, home() / "nights" / new_id())
    parent = start_parent(f"nightly {suite}", settings)
    for entry in entries:
        say(f"Recipe {entry.label}")
        done = attempt(entry.label, entry.recipe, entry.overrides, nesting_tag(parent), timeout_s=entry.timeout_s)
        night.checks.append(CheckResult(entry.label, "the run finishes", not done.error, done.error or ""))
        if done.run:
            night.runs[entry.label] = done.run.path
        if done.run and not done.error:
            night.checks += check_run(entry, done.run)
    publish_night(night, parent, settings)
    if not night.passed:
        raise NightFailed(night)
    return night
