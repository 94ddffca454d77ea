"""The run that every stage is handed, from its recipe to its last status."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TYPE_CHECKING

from prefect.runtime import flow_run

from rl_core.config.recipe import Recipe
from rl_core.config.secrets import scrub
from rl_core.errors import describe
from rl_core.run.clock import Clock
from rl_core.run.event_loop import EventLoop
from rl_core.run.preflight import Preflight
from rl_core.run.resume import ResumePlan, choose_start, recipe_for
from rl_core.store.checkpoints import Checkpoint, Progress
from rl_core.store.folder import RunFolder, all_runs, find_run
from rl_core.store.manifest import Status
from tasks.runtime.host import prepare_host
from tasks.runtime.messages import copy_log_to
from tasks.runtime.summary import publish_summary
from tasks.tracking.tracker import Tracker

if TYPE_CHECKING:
    from rl_core.run.engines import Engines
    from rl_core.run.rollout_queue import RolloutQueue


class Run:
    """`prepare_dataset` and `start_engines` fill in the parts that are only declared here."""

    checked: Preflight
    checkpoint: Checkpoint | None
    engines: "Engines"
    rollouts: "RolloutQueue"

    def __init__(self, name: str, recipe: Recipe, start: ResumePlan) -> None:
        self.name, self.recipe, self.start, self.folder = name, recipe, start, start.folder
        self.progress, self.clock = Progress(), Clock()
        self.tracker: Tracker | None = None
        """Set once the run has passed its preflight."""
        self.loop = EventLoop()
        self.resources = ExitStack()

    def steps(self) -> Iterator[int]:
        self.clock.restart()
        while self.has_steps_left:
            yield self.progress.step + 1

    @property
    def has_steps_left(self) -> bool:
        limit = self.recipe.grpo.max_num_steps
        return (not limit or self.progress.step < limit) and self.checked.prompts.can_draw(self.progress.position)

    def close(self) -> None:
        """Processes stop first, because they use what is released after them."""
        with self.resources:
            self.loop.close()


@contextmanager
def open_run(recipe_name: str | None, overrides: Sequence[str], resume: str | None) -> Iterator[Run]:
    """However the block ends, every child is stopped and the folder and MLflow say how."""
    prepare_host()
    retried = run_of(str(flow_run.id)) if flow_run.run_count > 1 else None
    resumed = retried or (find_run(resume) if resume else None)
    recipe = recipe_for(recipe_name, overrides, resumed)
    start = choose_start(recipe, resumed)
    name = recipe_name or (resumed.manifest.name if resumed else "")
    with start.folder.locked(), copy_log_to(start.folder.logs / "flow.log"):
        run = Run(name, recipe, start)
        try:
            with closing(run):
                yield run
        except BaseException as error:
            logging.getLogger(__name__).warning("The run ends on this error:", exc_info=True)
            _end(run, "failed" if isinstance(error, Exception) else "cancelled", scrub(describe(error)))
            raise
        _end(run, "finished", None)


def run_of(prefect_run_id: str) -> RunFolder | None:
    return next((run for run in reversed(all_runs()) if run.manifest.prefect_run_id == prefect_run_id), None)


def _end(run: Run, status: Status, error: str | None) -> None:
    if run.tracker is None:  # refused by the preflight: a resumed run stays as it was, and a new one never was
        if run.start.is_new:
            shutil.rmtree(run.folder.path, ignore_errors=True)
        return
    try:
        if status != "cancelled":  # a cancelled process has only seconds left
            publish_summary(run.folder, status)
    finally:
        with suppress(Exception) if error else ExitStack():  # a full disk must not hide the error that it caused
            run.folder.write_manifest(run.folder.manifest.model_copy(update={"status": status, "error": error}))
        run.tracker.close()
