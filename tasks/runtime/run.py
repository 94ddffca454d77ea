"""The life cycle of a training run, from its recipe to its last status."""

import logging
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from prefect.runtime import flow_run

from rl_core.cluster import slurm
from rl_core.cluster.jobs import placed_here
from rl_core.config.recipe import Recipe
from rl_core.config.secrets import scrub
from rl_core.errors import RunFailed, describe
from rl_core.run.naming import run_name
from rl_core.run.pins import pinned_recipe
from rl_core.run.prepared import PreparedData
from rl_core.run.resume import ResumePlan, branch_step_of, choose_start, recipe_for, requeued_run
from rl_core.store.folder import RunFolder, all_runs, find_run
from rl_core.store.manifest import Status
from rl_core.system.usage import Usage
from tasks.runtime.host import prepare_host
from tasks.runtime.interruption import Cause, Interruption, RunInterrupted
from tasks.runtime.messages import copy_log_to, say
from tasks.runtime.pools import await_rehearsal
from tasks.runtime.progress_bar import ProgressBar
from tasks.runtime.summary import publish_summary
from tasks.tracking.mlflow_client import tracking_uri
from tasks.tracking.tracker import Tracker

_HANDOVER_SECONDS = 900


class Run:
    """What lasts for a whole run. All else passes from stage to stage as arguments and results."""

    data: PreparedData
    """It is set once the preflight has passed."""

    def __init__(self, recipe: Recipe, folder: RunFolder) -> None:
        self.recipe = recipe
        self.folder = folder
        self.tracker = Tracker(folder, recipe.logger)
        self.interruption = Interruption(folder.path, recipe.checkpointing.time_limit)
        self.progress_bar = ProgressBar()
        self.cleanup = ExitStack()
        self.usage = self.cleanup.enter_context(closing(Usage(folder.path)))


@dataclass(frozen=True)
class RunRequest:
    """The arguments of the training flow, resolved."""

    recipe_name: str
    recipe: Recipe
    """The recipe as it was given, and as it is stored. `Run.recipe` also has what a resumed run had chosen."""
    resume: ResumePlan
    run_name: str
    slurm_job: str | None


@dataclass(frozen=True)
class Attempt:
    """The outcome of a run that another flow has started."""

    run: RunFolder | None
    """The run's folder, or None if the run failed in its preflight."""
    error: str | None


def prepare_request(
    recipe_name: str | None,
    overrides: Sequence[str],
    resume: str | None,
    rehearse: bool = False,
    step: int | str | None = None,
) -> RunRequest:
    """Prepares the host, loads the recipe and chooses the run's folder. A run that is started again resumes itself."""
    slurm_job = slurm.job_key(recipe_name, list(overrides))  # `--resume latest` may mean another run by then.
    resumed = _earlier_start(slurm_job)
    again = resumed is not None
    if rehearse and not resumed:  # A run that has begun has passed it.
        await_rehearsal(recipe_name, overrides)
    prepare_host()
    branch_step = None
    if not resumed:
        resumed = find_run(resume) if resume else None
        branch_step = branch_step_of(resumed, step)
    recipe = recipe_for(recipe_name, overrides, resumed, branching=branch_step is not None, again=again)
    placed_here(recipe)  # These two refuse a run that is in the wrong place, before it has a folder.
    tracking_uri(recipe.logger.mlflow.tracking_uri)
    name = recipe_name or (resumed.manifest.name if resumed else "")
    start = choose_start(recipe, resumed, branch_step)
    earlier_name = None if start.is_new else start.folder.manifest.run_name
    title = recipe.logger.mlflow.run_name or earlier_name or run_name(name, overrides)
    return RunRequest(name, recipe, start, scrub(title), slurm_job)


def _earlier_start(slurm_job: str | None) -> RunFolder | None:
    """Finds the run that this flow run or this Slurm job has begun, and waits while that is still saving."""
    earlier = run_of(str(flow_run.id)) or requeued_run(slurm_job)
    if earlier and earlier.has_writer():
        say("Waiting for the run's earlier process to end.")
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while earlier.has_writer() and time.monotonic() < deadline:
            time.sleep(1)
    return earlier


@contextmanager
def open_run(request: RunRequest) -> Iterator[Run]:
    """Locks the run's folder. However the block ends, every child is stopped, and the folder and MLflow say how."""
    folder = request.resume.folder
    source = request.resume.source
    with folder.locked(), copy_log_to(folder.logs / "flow.log"):
        run = Run(placed_here(pinned_recipe(request.recipe, source) if source else request.recipe), folder)
        with run.interruption.listening():
            try:
                with run.cleanup, _blaming_interruption(run):
                    yield run
            except BaseException as error:
                logging.getLogger(__name__).warning("The run ends on this error:", exc_info=True)
                if run.tracker.started:
                    _end(run, _status_after(error), scrub(describe(error)).removeprefix("RunInterrupted: "))
                elif request.resume.is_new:  # The preflight refused it. A resumed run stays as it was.
                    shutil.rmtree(folder.path, ignore_errors=True)
                if isinstance(error, RunInterrupted):
                    run.interruption.hand_back(error)
                raise
            _end(run, "finished", error=None)


@contextmanager
def _blaming_interruption(run: Run) -> Iterator[None]:
    """An engine that dies while the run is being preempted has most likely got the same signal."""
    try:
        yield
    except RunFailed as error:
        cause = run.interruption.cause
        if cause in (Cause.TERMINATED, Cause.PREEMPTED):
            raise RunInterrupted(cause) from error
        raise


def _status_after(error: BaseException) -> Status:
    if isinstance(error, RunInterrupted) and error.cause is not Cause.CANCELLED:
        return "interrupted"
    return "failed" if isinstance(error, Exception) else "cancelled"


def run_of(prefect_run_id: str) -> RunFolder | None:
    """Finds the folder that a Prefect flow run wrote."""
    return next((run for run in reversed(all_runs()) if run.manifest.prefect_run_id == prefect_run_id), None)


def _end(run: Run, status: Status, error: str | None) -> None:
    try:
        if status in ("finished", "failed"):  # Otherwise the process has only seconds left.
            publish_summary(run.folder, status)
    finally:
        _record_status(run.folder, status, error)
        run.tracker.close()


def _record_status(folder: RunFolder, status: Status, error: str | None) -> None:
    try:
        folder.write_manifest(
            folder.manifest.model_copy(update={"status": status, "error": error, "ended": datetime.now(UTC)})
        )
    except Exception:
        if error is None:  # Otherwise a full disk would hide the error that it caused.
            raise
