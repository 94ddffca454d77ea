"""The life cycle of a training run, from its recipe to its last status."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from prefect.runtime import flow_run

from rl_core.config.recipe import Recipe
from rl_core.config.secrets import scrub
from rl_core.errors import describe
from rl_core.run.pins import pinned_recipe
from rl_core.run.resume import ResumePlan, choose_start, recipe_for
from rl_core.store.folder import RunFolder, all_runs, find_run
from rl_core.store.manifest import Status
from tasks.runtime.host import prepare_host
from tasks.runtime.messages import copy_log_to
from tasks.runtime.pools import await_rehearsal
from tasks.runtime.summary import publish_summary
from tasks.tracking.tracker import Tracker


class Run:
    """What lasts for a whole run. All else passes from stage to stage as arguments and results."""

    def __init__(self, recipe: Recipe, folder: RunFolder) -> None:
        self.recipe = recipe
        self.folder = folder
        self.tracker = Tracker(folder, recipe.logger.mlflow.tracking_uri)
        self.cleanup = ExitStack()


@dataclass(frozen=True)
class RunRequest:
    """The arguments of the training flow, resolved."""

    recipe_name: str
    recipe: Recipe
    """The recipe as it was given, and as it is stored. `Run.recipe` also has what a resumed run had chosen."""
    resume: ResumePlan


def prepare_request(
    recipe_name: str | None, overrides: Sequence[str], resume: str | None, rehearse: bool = False
) -> RunRequest:
    """Prepares the host, loads the recipe and chooses the run's folder. A retried flow run resumes itself."""
    if rehearse and not run_of(str(flow_run.id)):  # A run that has begun has passed it.
        await_rehearsal(recipe_name, overrides)
    prepare_host()
    resumed = run_of(str(flow_run.id)) if flow_run.run_count > 1 else None
    if resume and not resumed:
        resumed = find_run(resume)
    recipe = recipe_for(recipe_name, overrides, resumed)
    name = recipe_name or (resumed.manifest.name if resumed else "")
    return RunRequest(name, recipe, choose_start(recipe, resumed))


@contextmanager
def open_run(request: RunRequest) -> Iterator[Run]:
    """Locks the run's folder. However the block ends, every child is stopped, and the folder and MLflow say how."""
    folder = request.resume.folder
    with folder.locked(), copy_log_to(folder.logs / "flow.log"):
        source = request.resume.source
        run = Run(pinned_recipe(request.recipe, source) if source else request.recipe, folder)
        try:
            with run.cleanup:
                yield run
        except BaseException as error:
            logging.getLogger(__name__).warning("The run ends on this error:", exc_info=True)
            if run.tracker.started:
                _end(run, "failed" if isinstance(error, Exception) else "cancelled", scrub(describe(error)))
            elif request.resume.is_new:  # The preflight refused it. A resumed run stays as it was.
                shutil.rmtree(folder.path, ignore_errors=True)
            raise
        _end(run, "finished", error=None)


def run_of(prefect_run_id: str) -> RunFolder | None:
    """Finds the folder that a Prefect flow run wrote."""
    return next((run for run in reversed(all_runs()) if run.manifest.prefect_run_id == prefect_run_id), None)


def _end(run: Run, status: Status, error: str | None) -> None:
    try:
        if status != "cancelled":  # A cancelled process has only seconds left.
            publish_summary(run.folder, status)
    finally:
        _record_status(run.folder, status, error)
        run.tracker.close()


def _record_status(folder: RunFolder, status: Status, error: str | None) -> None:
    try:
        folder.write_manifest(folder.manifest.model_copy(update={"status": status, "error": error}))
    except Exception:
        if error is None:  # Otherwise a full disk would hide the error that it caused.
            raise
