"""Saves a run's checkpoints when they are due, and its last finished step when it ends early."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from rl_core.errors import RunFailed, describe
from rl_core.rollout.source import SampleSource
from rl_core.store.checkpoints import Progress
from tasks.checkpoints import BackgroundSave, is_checkpoint_due, save_checkpoint, take_snapshot, write_snapshot
from tasks.runtime.interruption import Cause, RunInterrupted
from tasks.runtime.messages import say, warn
from tasks.runtime.run import Run

if TYPE_CHECKING:
    from rl_core.run.engines import Engines

_CANCELLED_WAIT_SECONDS = 10
"""Prefect soon kills a run that it has cancelled, and the run must still record its end."""


class Savepoint:
    """Follows the last finished step. A block that it guards saves that step if it fails or is interrupted."""

    def __init__(self, run: Run, engines: "Engines", source: SampleSource, progress: Progress) -> None:
        self._run = run
        self._engines = engines
        self._source = source
        self._background = BackgroundSave()
        self._postponed: BaseException | None = None
        self.reach(progress, source_state={})  # The step from which a run starts is never saved again.

    def reach(self, progress: Progress, source_state: Mapping[str, int]) -> None:
        """Records a finished step."""
        self.progress = progress
        self._source_state = source_state
        self._trainer_holds_it = True

    def leave(self) -> None:
        """Records that the weights are about to change. Nothing can be saved until the next `reach`."""
        self._trainer_holds_it = False

    def stop_or_save(self, stop_cause: str | None, *, last: bool) -> None:
        """Raises if the run must end here, and otherwise saves the step if a checkpoint is due."""
        if stop_cause:
            self._run.interruption.let_finish()  # A preemption must not turn this failure into a restart.
            raise RunFailed(stop_cause)
        if self._postponed:
            raise self._postponed
        self._background.check()
        if is_checkpoint_due(self._run, self.progress, self._background, last=last):
            self._background.wait()
            self._save(in_background=not (last or self._run.interruption.cause))
        if last:
            self._run.interruption.let_finish()
        self._run.interruption.check_between_steps()

    @contextmanager
    def postponing_errors(self) -> Iterator[None]:
        """Lets a step whose update is done be recorded, even if its weight sync or its validation is cut short."""
        try:
            yield
        except (Exception, RunInterrupted) as error:
            if _is_cancellation(error):
                raise
            self._postponed = error

    def _save(self, *, in_background: bool = False) -> None:
        """A run that is about to end gains nothing from a snapshot, and saves straight from the trainer."""
        write_trainer = take_snapshot(self._run, self._engines) if in_background else None
        if write_trainer:
            write = partial(write_snapshot, self._run, write_trainer, self.progress, self._source_state)
            self._background.start(self.progress.step, write)
        else:
            save_checkpoint(self._run, self._engines, self.progress, self._source_state)

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """However the block ends, it waits for the checkpoint that is being written."""
        self._run.interruption.begin_training()
        try:
            yield
            self._background.wait()
        except BaseException as error:
            self._await_background(_CANCELLED_WAIT_SECONDS if _is_cancellation(error) else None)
            is_cancelled = _is_cancellation(error) or not isinstance(error, Exception | RunInterrupted)
            if is_cancelled or not self._save_if_possible():
                raise
            saved = f"The checkpoint of step {self.progress.step} is in {self._run.folder.checkpoints.folder}."
            if isinstance(error, RunFailed):
                raise RunFailed(f"{error} {saved}") from error
            say(saved)
            raise

    def _await_background(self, timeout: float | None) -> None:
        if self._background.is_writing:
            say("Waiting for the checkpoint that is being written.")
        try:
            self._background.wait(timeout)
        except RunFailed as error:  # It must not hide why the run is ending.
            logging.getLogger(__name__).warning("A checkpoint failed:", exc_info=True)
            warn(str(error))

    def _save_if_possible(self) -> bool:
        """Tells whether the last finished step now has a checkpoint."""
        step = self.progress.step
        if any(checkpoint.progress.step == step for checkpoint in self._run.folder.checkpoints.all()):
            return True
        if not (step and self._trainer_holds_it):
            return False
        self._source.abandon()
        self._engines.loop.monitor.forget_ended()
        try:
            self._save()
        except Exception as error:  # It must not hide why the run is ending.
            logging.getLogger(__name__).warning("The last checkpoint failed:", exc_info=True)
            warn(f"Step {step} could not be saved: {describe(error)}")
            return False
        return True


def _is_cancellation(error: BaseException) -> bool:
    return isinstance(error, RunInterrupted) and error.cause is Cause.CANCELLED
