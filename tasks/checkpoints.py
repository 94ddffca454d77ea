"""The checkpoints and the final weights that a run leaves."""

import threading
from collections.abc import Callable, Mapping
from contextvars import copy_context
from pathlib import Path
from typing import TYPE_CHECKING

from prefect import task

from rl_core.errors import RunFailed, describe
from rl_core.run.export import write_adapter, write_model
from rl_core.step.clock import timed
from rl_core.store.checkpoints import Progress
from tasks.runtime.messages import warn
from tasks.runtime.options import RUN_ONCE, SAFE_TO_REPEAT
from tasks.runtime.run import Run

if TYPE_CHECKING:
    from rl_core.run.engines import Engines

SAVING_CHOICE = "checkpoint_saving"
"""The manifest's `choices` say under this key whether the last checkpoint between steps was saved in the background."""


class BackgroundSave:
    """Writes one checkpoint at a time, in a thread, and keeps its error for the flow."""

    def __init__(self) -> None:
        self._idle = threading.Event()
        self._idle.set()
        self._failure: tuple[int, BaseException] | None = None

    @property
    def is_writing(self) -> bool:
        return not self._idle.is_set()

    def start(self, step: int, write: Callable[[], None]) -> None:
        def work() -> None:
            try:
                write()
            except BaseException as error:
                self._failure = step, error
            finally:
                self._idle.set()

        assert not self.is_writing
        self._idle.clear()
        threading.Thread(target=copy_context().run, args=[work], name="checkpoint", daemon=True).start()

    def wait(self, timeout: float | None = None) -> None:
        """Waits until the checkpoint is whole and the surplus ones are removed. Raises if that failed."""
        if self.is_writing:
            with timed("timing/checkpoint"):
                self._idle.wait(timeout)
        self.check()

    def check(self) -> None:
        """Raises, once, if a checkpoint could not be written."""
        if self._failure and not self.is_writing:
            step, error = self._failure
            self._failure = None
            raise RunFailed(f"The checkpoint of step {step} could not be written. {describe(error)}") from error


def is_checkpoint_due(run: Run, progress: Progress, background: BackgroundSave, *, last: bool) -> bool:
    """A step is saved when its period says so, and when its validation would be among the best checkpoints."""
    recipe = run.recipe
    if recipe.saves_at(progress.step, last=last):
        return True
    if not (recipe.checkpointing.enabled and recipe.validates_at(progress.step, last=last)):
        return False
    background.wait()  # The ranking must not depend on the disk's speed.
    return run.folder.checkpoints.would_be_among_best(progress.score, recipe.ranking)


@task(**SAFE_TO_REPEAT)
@timed("timing/checkpoint")
def save_checkpoint(run: Run, engines: "Engines", progress: Progress, source_state: Mapping[str, int]) -> None:
    """Saves the weights, the optimizer, the schedule and the position in the data."""
    run.folder.checkpoints.save(progress, engines.for_training().save, run.recipe.ranking, source_state)


@task(**RUN_ONCE)
@timed("timing/checkpoint")
def take_snapshot(run: Run, engines: "Engines") -> Callable[[Path], None] | None:
    """Copies the trainer's state into main memory, and returns what writes that copy, or None if it does not fit."""
    trainer = engines.for_training()
    shortage = trainer.snapshot()
    _record_saving(run, shortage)
    return None if shortage else trainer.save_snapshot


@task(**SAFE_TO_REPEAT)
def write_snapshot(
    run: Run, write_trainer: Callable[[Path], None], progress: Progress, source_state: Mapping[str, int]
) -> None:
    """Saves what `save_checkpoint` does, without using the trainer's own tensors. It runs beside the next steps."""
    run.folder.checkpoints.save(progress, write_trainer, run.recipe.ranking, source_state)


@task(**SAFE_TO_REPEAT)
def save_final_weights(run: Run, engines: "Engines", step: int) -> None:
    """Writes the weights into the run's folder, as a Hugging Face model, and LoRA's adapter beside them."""
    trainer = engines.for_training()
    write_model(trainer, engines.plan.model, run.recipe.policy, run.folder, step, run.folder.final)
    if run.recipe.policy.megatron_cfg.peft.enabled:
        write_adapter(trainer, run.folder, run.folder.final_adapter)


def _record_saving(run: Run, shortage: str | None) -> None:
    manifest = run.folder.manifest
    choice = "foreground" if shortage else "background"
    if manifest.choices.get(SAVING_CHOICE) == choice:
        return
    fallbacks = dict(manifest.fallbacks)
    if shortage:
        warn(f"Training waits while a checkpoint is written, because {shortage}.")
        fallbacks[SAVING_CHOICE] = shortage
    choices = manifest.choices | {SAVING_CHOICE: choice}
    run.folder.write_manifest(manifest.model_copy(update={"choices": choices, "fallbacks": fallbacks}))
