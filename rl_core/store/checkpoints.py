"""Saves and lists a run's checkpoints. Each is written atomically, and only a few are kept."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from rl_core.config.operation.checkpointing import Checkpointing
from rl_core.errors import BadInput
from rl_core.system.files import atomic, remove, write_text

_TRAINER_FOLDER = "trainer"
_SETTLED_FILE = "settled-prompts.json"
_STREAKS = TypeAdapter(dict[str, int])


class Progress(BaseModel, frozen=True):
    """How far a run has come."""

    step: int = 0
    position: int = 0
    """The number of prompts drawn so far. Each sample's seed follows from it and from the recipe's seed."""
    unfinished: tuple[int, ...] = ()
    """The positions of the drawn prompts whose groups no step has taken. A resume starts them again."""
    streaks: dict[str, int] = {}
    """For each guard, the number of steps in a row in which it has found a fault."""
    score: float | None = None
    """This step's value of `Recipe.checkpoint_metric`, by which checkpoints are ranked, if it was measured."""

    @property
    def used(self) -> int:
        """The number of prompts that steps have taken or skipped."""
        return self.position - len(self.unfinished)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    progress: Progress

    @property
    def trainer_folder(self) -> Path:
        return self.path / _TRAINER_FOLDER

    def set_score(self, score: float | None) -> None:
        write_text(self.path / "progress.json", self.progress.model_copy(update={"score": score}).model_dump_json())

    def forget_data(self) -> None:
        """Keeps only the step, for a branch that begins other data."""
        write_text(self.path / "progress.json", Progress(step=self.progress.step).model_dump_json())
        (self.path / _SETTLED_FILE).unlink(missing_ok=True)

    def settled_prompts(self) -> dict[str, int]:
        """Returns the streaks that `grpo.skip_settled_prompts` had counted."""
        file = self.path / _SETTLED_FILE
        try:
            return _STREAKS.validate_json(file.read_bytes()) if file.exists() else {}
        except (OSError, ValueError):
            raise BadInput(f"{file} is damaged. Delete it to resume with no prompt counted as settled.") from None


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def all(self) -> list[Checkpoint]:
        """Returns the checkpoints, oldest first."""
        found = [_read_checkpoint(path) for path in self.folder.glob("step-*")]
        return sorted(found, key=lambda checkpoint: checkpoint.progress.step)

    def would_be_among_best(self, score: float | None, settings: Checkpointing) -> bool:
        """Tells whether fewer than `keep_top_k` checkpoints have a score that is as good as this one."""
        if score is None or not math.isfinite(score):
            return False
        sign = settings.sign
        scores = [checkpoint.progress.score for checkpoint in self.all()]
        return sum(other is not None and sign * other >= sign * score for other in scores) < settings.keep_top_k

    def save(
        self,
        progress: Progress,
        write_trainer: Callable[[Path], None],
        settings: Checkpointing,
        settled_prompts: Mapping[str, int] | None = None,
    ) -> None:
        """Writes a checkpoint, and then removes the older ones that are not to be kept."""
        with atomic(self.folder / f"step-{progress.step:06}") as partial:
            partial.mkdir()
            write_trainer(partial / _TRAINER_FOLDER)
            (partial / "progress.json").write_text(progress.model_dump_json())
            if settled_prompts:
                (partial / _SETTLED_FILE).write_bytes(_STREAKS.dump_json(dict(settled_prompts)))
        self._remove_surplus(settings)

    def rank(self, checkpoint: Checkpoint, score: float, settings: Checkpointing) -> None:
        """Gives a score to a checkpoint that was saved before its step had been validated."""
        checkpoint.set_score(score)
        self._remove_surplus(settings)

    def _remove_surplus(self, settings: Checkpointing) -> None:
        """Keeps the latest checkpoint, the last one at which no guard had found a fault, and `keep_top_k` more."""
        *earlier, latest = self.all()
        kept = _best_paths([*earlier, latest], settings)
        unranked = [checkpoint.path for checkpoint in reversed(earlier) if checkpoint.path not in kept]
        kept += unranked[: settings.keep_top_k - len(kept)]
        healthy = [checkpoint.path for checkpoint in [*earlier, latest] if not checkpoint.progress.streaks]
        for checkpoint in earlier:
            if checkpoint.path not in kept + healthy[-1:]:
                remove(checkpoint.path)


def _read_checkpoint(path: Path) -> Checkpoint:
    try:
        progress = Progress.model_validate_json((path / "progress.json").read_text())
    except (OSError, ValueError):
        raise BadInput(f"{path} is damaged: its progress.json cannot be read. Move it away to use another.") from None
    return Checkpoint(path, progress)


def _best_paths(checkpoints: list[Checkpoint], settings: Checkpointing) -> list[Path]:
    """Returns the paths of the `keep_top_k` checkpoints with the best finite scores. A tie goes to the later one."""
    sign = settings.sign
    sort_keys = {}
    for checkpoint in checkpoints:
        score = checkpoint.progress.score
        if score is not None and math.isfinite(score):
            sort_keys[checkpoint.path] = (sign * score, checkpoint.progress.step)
    best_first = sorted(sort_keys, key=lambda path: sort_keys[path], reverse=True)
    return best_first[: settings.keep_top_k]
