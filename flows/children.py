"""Trains the runs of an A/B experiment, a sweep or a nightly suite. A run that fails does not stop the others."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rl_core.store.folder import RunFolder, all_runs
from rl_core.store.manifest import TRIAL_TAG
from tasks.runtime.run import Attempt
from tasks.tracking.parent_run import naming_override

_POLL_SECONDS = 2


@dataclass(frozen=True)
class ChildRun:
    """A training run that another flow asks for."""

    trial: str
    """Identifies the run across its parent's attempts. It begins with the parent's id."""
    name: str
    """The run's name in Prefect and MLflow."""
    announcement: str
    """What the parent's log says as the run begins."""
    recipe: str
    overrides: Sequence[str]
    tags: Mapping[str, str]
    timeout_s: float | None = None
    flow_run_id: str | None = None
    """The flow run that an earlier attempt of the parent submitted to a deployment."""
    on_submit: Callable[[str], None] = lambda flow_run_id: None
    """Stores the id of a new flow run, for the parent's next attempt."""

    def folder(self) -> RunFolder | None:
        """Finds the trial's latest run."""
        # All ids have their time at the start, so older runs are skipped without being read.
        start_time = "-".join(self.trial.split("-")[1:3])
        later_runs = (run for run in reversed(all_runs()) if run.path.name >= start_time)
        return next((run for run in later_runs if _trial_of(run) == self.trial), None)

    def finished(self) -> Attempt | None:
        """Returns the outcome if the trial's run has finished, in this attempt or in an earlier one."""
        folder = self.folder()
        return Attempt(folder, error=None) if folder and folder.status == "finished" else None

    def parameters(self) -> dict[str, Any]:
        """Returns the training flow's parameters. A run that an earlier attempt has begun is resumed."""
        naming = naming_override(self.name, {TRIAL_TAG: self.trial, **self.tags})
        earlier = self.folder()
        resume = str(earlier.path) if earlier else None
        return {"recipe": self.recipe, "overrides": [*self.overrides, naming], "resume": resume}

    @property
    def timed_out(self) -> str:
        return f"It passed its time-out of {self.timeout_s:g} s."


class Runner(Protocol):
    """Where child runs train: in turn in this process or in processes of their own, or side by side on a pool."""

    def advance(self, child: ChildRun) -> Attempt | None:
        """Starts the run unless it is under way or finished. Returns its outcome, or None while it goes on."""

    def cancel(self, child: ChildRun) -> None:
        """Ends the run if it is under way."""


def train_children(children: Sequence[ChildRun], runner: Runner) -> Iterator[tuple[int, Attempt]]:
    """Yields each run's index and its outcome as it ends. If the caller stops early, the rest are cancelled."""
    waiting = dict(enumerate(children))
    try:
        while waiting:
            for index, child in list(waiting.items()):
                if outcome := runner.advance(child):
                    del waiting[index]
                    yield index, outcome
            if waiting:
                time.sleep(_POLL_SECONDS)
    finally:
        for child in waiting.values():
            runner.cancel(child)


def _trial_of(run: RunFolder) -> Any:
    return run.settings["logger"]["mlflow"]["tags"].get(TRIAL_TAG)
