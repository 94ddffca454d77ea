"""An A/B experiment's folder: its plan, its runs so far, and its verdict."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal, Protocol

from filelock import FileLock, Timeout
from pydantic import BaseModel

from rl_core.errors import BadInput
from rl_core.store.folder import RunFolder
from rl_core.store.manifest import FORMAT_VERSION, MlflowLink, read_versioned
from rl_core.system.files import write_text
from rl_core.system.machine import home

type Outcome = Literal["a_better", "b_better", "identical", "inconclusive"]

ARMS = ("a", "b")
_FILE = "experiment.json"


class Trial(BaseModel, frozen=True):
    """One run of an experiment: one arm with one seed."""

    arm: str
    seed: int
    run_dir: Path | None = None
    score: float | None = None
    error: str | None = None
    fall: float | None = None
    """The furthest that the smoothed training reward fell below its own best."""
    collapsed: bool = False

    @property
    def run(self) -> RunFolder:
        """The trial's run folder. If it is no longer where it was written, it is sought in this `WINNOW_HOME`."""
        assert self.run_dir
        if self.run_dir.exists():
            return RunFolder(self.run_dir)
        return RunFolder(home() / "runs" / self.run_dir.name)


class Verdict(BaseModel, frozen=True):
    """The result of an experiment. `difference` is the mean of arm b's score minus arm a's."""

    verdict: Outcome
    pairs: int
    difference: float | None
    interval: tuple[float, float] | None
    seeds_needed: int | None
    collapses: dict[str, int]
    warnings: list[str]


class Experiment(BaseModel):
    """The contents of `experiment.json`. The two arms give the recipe key `key` the two `values`."""

    format_version: int = FORMAT_VERSION
    id: str
    plan_hash: str
    """An unfinished experiment with the same hash is continued, and not started again."""
    key: str
    values: tuple[str, str]
    seeds: list[int]
    metric: str
    higher_is_better: bool
    seed_key: str = "grpo.seed"
    collapse: float
    """A trial whose `fall` is larger than this, and beyond its noise, counts as collapsed."""
    trials: list[Trial] = []
    result: Verdict | None = None
    mlflow: MlflowLink | None = None

    @property
    def folder(self) -> Path:
        return home() / "experiments" / self.id

    def setting(self, arm: str) -> str:
        """Returns an arm's override, as `KEY=VALUE`."""
        return f"{self.key}={self.values[ARMS.index(arm)]}"

    def pairs(self) -> list[tuple[Trial, Trial]]:
        """Returns the trials of arm a and arm b, for each seed that has both."""
        done = {(trial.seed, trial.arm): trial for trial in self.trials}
        seeds = [seed for seed in self.seeds if (seed, "a") in done and (seed, "b") in done]
        return [(done[seed, "a"], done[seed, "b"]) for seed in seeds]

    def save(self) -> None:
        write_text(self.folder / _FILE, self.model_dump_json(indent=1))


def open_experiment(planned: Experiment, *, is_retry: bool = False) -> AbstractContextManager[Experiment]:
    """Locks and yields an interrupted experiment with the same plan, or else the planned one.

    A retry also continues an experiment that gave its verdict with a failed run.
    """
    unfinished = []
    for stored in all_experiments():
        has_failed = any(trial.error for trial in stored.trials)
        if stored.plan_hash == planned.plan_hash and (stored.result is None or (is_retry and has_failed)):
            unfinished.append(stored)
    return lock_latest(unfinished, planned)


class _InFolder(Protocol):
    @property
    def folder(self) -> Path: ...

    def save(self) -> None: ...


@contextmanager
def lock_latest[T: _InFolder](unfinished: Sequence[T], planned: T) -> Iterator[T]:
    """Locks, saves and yields the latest of `unfinished` that no process is running, or else `planned`."""
    with ExitStack() as stack:
        for chosen in [*reversed(unfinished), planned]:
            with suppress(Timeout):
                stack.enter_context(FileLock(chosen.folder / "lock", timeout=0))
                break
        chosen.save()
        yield chosen


def all_experiments() -> list[Experiment]:
    """Returns every experiment that can be read, oldest first."""
    found = []
    for file in sorted((home() / "experiments").glob(f"*/{_FILE}")):
        with suppress(BadInput):
            found.append(read_versioned(Experiment, file))
    return found


def find_experiment(name: str) -> Experiment | None:
    """Finds an experiment by its folder, its id or a prefix of its id. It returns None unless exactly one matches."""
    in_named_folder = Path(name).expanduser() / _FILE
    if in_named_folder.is_file():
        return read_versioned(Experiment, in_named_folder)
    files = (home() / "experiments").glob(f"*/{_FILE}")
    matches = [file for file in files if file.parent.name.startswith(name)]
    return read_versioned(Experiment, matches[0]) if len(matches) == 1 else None
