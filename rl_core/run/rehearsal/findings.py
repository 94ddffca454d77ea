"""What a rehearsal has found so far, and the one check that comes before Prefect starts."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from rl_core.errors import BadInput
from rl_core.system.machine import home


@dataclass
class Rehearsal:
    """A rehearsal that fails raises instead, so this holds only what went well or could not be tried."""

    proved: list[str] = field(default_factory=list)
    not_proved: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    layouts: list[dict[str, int]] = field(default_factory=list)
    """The layout of each step."""
    trainer_gib_per_gpu: float = 0.0
    """It is the estimate for the real model."""
    run_dir: Path | None = None


def check_run_folder(found: Rehearsal) -> None:
    folder = home() / "runs"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            Path(scratch, "probe").write_text("probe")
    except OSError as error:
        raise BadInput(f"Checkpoints cannot be written in {folder}: {error.strerror}. See WINNOW_HOME.") from None
    found.proved.append(f"Checkpoints can be written in {folder}.")
