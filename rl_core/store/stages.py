"""Remembers how a recipe with stages was started, so that any of its runs can resume the rest."""

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from rl_core.errors import BadInput
from rl_core.store.folder import RunFolder, all_runs
from rl_core.store.manifest import FORMAT_VERSION, STAGE_TAG, STAGES_TAG, read_versioned
from rl_core.system.files import write_text
from rl_core.system.machine import home

_FILE = "stages.json"


class Stages(BaseModel, frozen=True):
    """The contents of `stages.json`. Each stage's run has this id and the stage's name among its tags."""

    format_version: int = FORMAT_VERSION
    id: str
    recipe: str
    overrides: list[str]
    """They have references in the place of credentials."""
    project: Path
    """The folder that the paths in `recipe` and `overrides` are relative to."""
    prefect_run_id: str | None = None
    slurm_job: str | None = None
    finished: bool = False

    @property
    def folder(self) -> Path:
        return home() / "stages" / self.id

    def save(self) -> None:
        write_text(self.folder / _FILE, self.model_dump_json(indent=1))

    def runs(self) -> dict[str, RunFolder]:
        """Returns the latest run of each stage that has begun."""
        start_time = self.id.rpartition("-")[0]  # All ids begin with their time, so older runs are not read.
        tagged = ((_tags(run), run) for run in all_runs() if run.path.name >= start_time)
        return {tags[STAGE_TAG]: run for tags, run in tagged if tags.get(STAGES_TAG) == self.id}


def stages_of(run: RunFolder) -> Stages | None:
    """Returns the stages of which this run is one."""
    stages_id = _tags(run).get(STAGES_TAG)
    return next((stages for stages in all_stages() if stages.id == stages_id), None) if stages_id else None


def all_stages() -> list[Stages]:
    """Returns every record that can be read, oldest first."""
    found = []
    for file in sorted((home() / "stages").glob(f"*/{_FILE}")):
        with suppress(BadInput):
            found.append(read_versioned(Stages, file))
    return found


def _tags(run: RunFolder) -> dict[str, str]:
    return dict(run.settings["logger"]["mlflow"]["tags"])
