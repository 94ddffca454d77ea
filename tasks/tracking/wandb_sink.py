"""Copies a run's settings and journal to Weights & Biases."""

import os
import secrets
from dataclasses import asdict
from typing import TYPE_CHECKING

from pydantic import BaseModel

from rl_core.config.objectives.sections import settings_in_effect
from rl_core.config.operation.logger import Wandb
from rl_core.config.secrets import scrub
from rl_core.errors import describe
from rl_core.store.folder import RunFolder
from rl_core.store.journal import Entry
from rl_core.system.files import hash_json, write_text

if TYPE_CHECKING:
    import wandb


class Position(BaseModel, frozen=True):
    """A W&B run, and the last entry of the journal that it has."""

    run_id: str
    destination: list[str | None]
    step: int = -1
    digest: str | None = None


class WandbSink:
    """Continues its W&B run after a resume, if that run was closed and the journal still has its last entry.

    W&B can neither take a value back nor add to an earlier step. So otherwise a new run gets the whole journal.
    """

    name = "W&B"

    def __init__(self, folder: RunFolder, settings: Wandb) -> None:
        self._folder = folder
        self._settings = settings
        self._file = folder.path / "wandb.json"
        """It holds the position only while the W&B run is closed. A process that dies may not have sent everything."""
        self._run: wandb.Run | None = None
        self._position = self._closed_position() or self._new_position()
        self._offset = 0

    def send(self, status: str) -> None:
        entries, offset = self._folder.journal.read(self._offset)
        if not self._continues(entries):
            self._set_run_aside()
            entries, offset = self._folder.journal.read()
        news = [entry for entry in entries if entry.step > self._position.step]
        if status != "running" and self._position.digest and not (news or self._run):
            return  # It was closed with all of this.
        self._run = self._run or self._open()
        for entry in news:
            self._run.log(entry.metrics | {"_timestamp": entry.time}, step=entry.step, commit=True)
            self._position = self._position.model_copy(update={"step": entry.step, "digest": _digest(entry)})
        self._offset = offset
        if status != "running":
            self._run.summary["winnow.outcome"] = self._folder.manifest.error or status
            self._run.finish(exit_code=0 if status == "finished" else 1)
            write_text(self._file, self._position.model_dump_json(indent=1))

    def explain(self, error: Exception) -> str:
        return f"W&B failed. {scrub(describe(error))[:300]}"

    @property
    def _destination(self) -> list[str | None]:
        settings = self._settings
        return [settings.mode or os.environ.get("WANDB_MODE", "online"), settings.entity, settings.project]

    def _closed_position(self) -> Position | None:
        try:
            position = Position.model_validate_json(self._file.read_bytes())
        except (OSError, ValueError):
            return None
        return position if position.destination == self._destination else None

    def _new_position(self) -> Position:
        return Position(run_id=f"{self._folder.path.name[-50:]}-{secrets.token_hex(2)}", destination=self._destination)

    def _continues(self, entries: list[Entry]) -> bool:
        """Tells whether the last entry that W&B has is still in the journal, and unchanged."""
        digests = [_digest(entry) for entry in entries if entry.step == self._position.step]
        return self._position.digest is None or self._position.digest in digests

    def _set_run_aside(self) -> None:
        if self._run:
            self._run.summary["winnow.outcome"] = "superseded"
            self._run.finish(exit_code=1)
        self._run = None
        self._position = self._new_position()
        self._offset = 0

    def _open(self) -> "wandb.Run":
        """Starts or resumes the W&B run. It gets nothing that the run folder lacks, such as the command line."""
        import wandb

        manifest = self._folder.manifest
        settings = self._settings
        recipe = settings_in_effect(self._folder.settings)
        del recipe["logger"]
        run = wandb.init(
            id=self._position.run_id,
            resume="allow",
            reinit="create_new",
            dir=self._folder.path,
            mode=settings.mode,
            entity=settings.entity,
            project=settings.project,
            name=settings.name or manifest.run_name or manifest.run_id,
            group=settings.group or manifest.run_id,
            tags=settings.tags,
            notes=f"winnow view {manifest.run_id}",
            config=recipe,
            allow_val_change=True,
            settings=wandb.Settings(
                silent=True,
                console="off",
                save_code=False,
                disable_git=True,
                disable_job_creation=True,
                x_disable_meta=True,
                x_disable_stats=True,
                x_save_requirements=False,
            ),
        )
        self._file.unlink(missing_ok=True)
        return run


def _digest(entry: Entry) -> str:
    return hash_json(asdict(entry))
