"""An A/B experiment's folder: its plan, its runs so far, and its verdict."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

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
    """One arm with one seed."""

    arm: str
    seed: int
    run_dir: Path | None = None
    score: float | None = None
    error: str | None = None
    fall: float | None = None
    collapsed: bool = False

    @property
    def run(self) -> RunFolder:
        """Where it was written, or else in this `WINNOW_HOME`, which may have moved since."""
        assert self.run_dir
        return RunFolder(self.run_dir if self.run_dir.exists() else home() / "runs" / self.run_dir.name)


class Verdict(BaseModel, frozen=True):
    verdict: Outcome
    pairs: int
    difference: float | None
    interval: tuple[float, float] | None
    seeds_needed: int | None
    collapses: dict[str, int]
    warnings: list[str]


class Experiment(BaseModel):
    format_version: int = FORMAT_VERSION
    id: str
    plan_hash: str
    """An unfinished experiment with the same one is continued."""
    key: str
    values: tuple[str, str]
    seeds: list[int]
    metric: str
    higher_is_better: bool
    collapse: float
    trials: list[Trial] = []
    result: Verdict | None = None
    mlflow: MlflowLink | None = None

    @property
    def folder(self) -> Path:
        return home() / "experiments" / self.id

    def setting(self, arm: str) -> str:
        return f"{self.key}={self.values[ARMS.index(arm)]}"

    def pairs(self) -> list[tuple[Trial, Trial]]:
        done = {(trial.seed, trial.arm): trial for trial in self.trials}
        return [(done[seed, "a"], done[seed, "b"]) for seed in self.seeds if all((seed, arm) in done for arm in ARMS)]

    def save(self) -> None:
        write_text(self.folder / _FILE, self.model_dump_json(indent=1))


@contextmanager
def open_experiment(planned: Experiment) -> Iterator[Experiment]:
    """Yields an interrupted experiment with the same plan if there is one, and else the planned one."""
    unfinished = [e for e in all_experiments() if e.plan_hash == planned.plan_hash and e.result is None]
    with ExitStack() as stack:
        for experiment in [*reversed(unfinished), planned]:
            with suppress(Timeout):  # it is running elsewhere
                stack.enter_context(FileLock(experiment.folder / "lock", timeout=0))
                break
        experiment.save()
        yield experiment


def all_experiments() -> list[Experiment]:
    found = []
    for file in sorted((home() / "experiments").glob(f"*/{_FILE}")):
        with suppress(BadInput):
            found.append(read_versioned(Experiment, file))
    return found


def find_experiment(name: str) -> Experiment | None:
    """By folder, or by id or a prefix of one."""
    named = [path for path in [Path(name).expanduser() / _FILE] if path.is_file()]
    files = named or [f for f in (home() / "experiments").glob(f"*/{_FILE}") if f.parent.name.startswith(name)]
    return read_versioned(Experiment, files[0]) if len(files) == 1 else None
