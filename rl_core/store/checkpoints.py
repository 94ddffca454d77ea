"""Checkpoints: each appears whole or not at all, and only the latest and the best are kept."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from rl_core.config.recipe import Checkpointing
from rl_core.errors import BadInput
from rl_core.system.files import atomic, remove


class Progress(BaseModel, frozen=True):
    """Where a run stands. Every seed follows from the recipe's and from `position`."""

    step: int = 0
    position: int = 0
    """Prompts drawn so far."""
    streaks: dict[str, int] = {}
    """Bad steps in a row, by guard."""
    score: float | None = None
    """This step's `checkpointing.metric_name`, if it was measured."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    progress: Progress

    @property
    def trainer(self) -> Path:
        return self.path / "trainer"


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def all(self) -> list[Checkpoint]:
        """Oldest first."""
        found = []
        for path in self.folder.glob("step-*"):
            try:
                found.append(Checkpoint(path, Progress.model_validate_json((path / "progress.json").read_text())))
            except (OSError, ValueError):
                raise BadInput(
                    f"{path} is damaged: its progress.json cannot be read. Move it away to use another."
                ) from None
        return sorted(found, key=lambda checkpoint: checkpoint.progress.step)

    def save(self, progress: Progress, write_trainer: Callable[[Path], None], settings: Checkpointing) -> None:
        with atomic(self.folder / f"step-{progress.step:06}") as partial:
            partial.mkdir()
            write_trainer(Checkpoint(partial, progress).trainer)
            (partial / "progress.json").write_text(progress.model_dump_json())
        *older, latest = self.all()
        sign = 1 if settings.higher_is_better else -1
        scores = {
            c.path: (sign * s, c.progress.step)
            for c in [*older, latest]
            if (s := c.progress.score) is not None and math.isfinite(s)
        }
        best = sorted(scores, key=scores.__getitem__, reverse=True)[: settings.keep_top_k]
        for checkpoint in older:
            if checkpoint.path not in best:
                remove(checkpoint.path)
