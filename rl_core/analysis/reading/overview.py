"""Says what a run holds by now. It reads no sample, so it may be asked often."""

from dataclasses import dataclass
from typing import Literal

from rl_core.analysis.search import FATES
from rl_core.analysis.stored import gate_names
from rl_core.store.folder import RunFolder
from rl_core.store.ledger import Ledger

Split = Literal["train", "validation"]


@dataclass(frozen=True)
class Overview:
    run_id: str
    name: str
    status: str
    last_step: int
    fates: tuple[str, ...]
    gates: list[str]
    revisions: dict[Split, str | None]
    """For each split that has samples, a text that changes when it gets more, or its last step is written again."""


def overview(run: RunFolder) -> Overview:
    manifest = run.manifest
    return Overview(
        run_id=manifest.run_id,
        name=manifest.run_name or manifest.name,
        status=run.status,
        last_step=max(run.ledger.steps(), default=0),
        fates=FATES,
        gates=recorded_gates(run),
        revisions={"train": _revision(run.ledger), "validation": _revision(run.validation)},
    )


def recorded_gates(run: RunFolder) -> list[str]:
    steps = run.ledger.steps()
    return list(gate_names(run.ledger, steps[-1])) if steps else []


def _revision(ledger: Ledger) -> str | None:
    steps = ledger.steps()
    return f"{steps[-1]} {ledger.path(steps[-1]).stat().st_mtime_ns}" if steps else None
