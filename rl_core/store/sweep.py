"""A sweep's folder: its plan, and its runs so far."""

from contextlib import AbstractContextManager, suppress
from pathlib import Path

from pydantic import BaseModel

from rl_core.errors import BadInput
from rl_core.store.experiment import lock_latest
from rl_core.store.manifest import FORMAT_VERSION, MlflowLink, read_versioned
from rl_core.system.files import write_text
from rl_core.system.machine import home

_FILE = "sweep.json"


class SweepRun(BaseModel):
    """One combination of values with one seed."""

    settings: dict[str, str]
    """Each varied key's value, as JSON."""
    seed: int
    seed_key: str = "grpo.seed"
    flow_run_id: str | None = None
    """The flow run that was last submitted for it to a work pool."""
    run_dir: Path | None = None
    score: float | None = None
    error: str | None = None

    @property
    def overrides(self) -> list[str]:
        return [*(f"{key}={value}" for key, value in self.settings.items()), f"{self.seed_key}={self.seed}"]

    @property
    def name(self) -> str:
        return f"{' '.join(self.overrides[:-1])} seed {self.seed}"


class Sweep(BaseModel):
    """The contents of `sweep.json`."""

    format_version: int = FORMAT_VERSION
    id: str
    plan_hash: str
    """An unfinished sweep with the same hash is continued, and not started again."""
    metric: str
    higher_is_better: bool
    runs: list[SweepRun]
    is_finished: bool = False
    """Every run has a score, and the result is published."""
    mlflow: MlflowLink | None = None

    @property
    def folder(self) -> Path:
        return home() / "sweeps" / self.id

    def save(self) -> None:
        write_text(self.folder / _FILE, self.model_dump_json(indent=1))


def open_sweep(planned: Sweep) -> AbstractContextManager[Sweep]:
    """Locks and yields an unfinished sweep with the same plan, or else the planned one."""
    unfinished = []
    for file in sorted((home() / "sweeps").glob(f"*/{_FILE}")):
        with suppress(BadInput):
            stored = read_versioned(Sweep, file)
            if stored.plan_hash == planned.plan_hash and not stored.is_finished:
                unfinished.append(stored)
    return lock_latest(unfinished, planned)
