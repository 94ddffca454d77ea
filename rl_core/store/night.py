"""The record of one run of a nightly suite. A retry continues it, and later nights look up the last good one."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from rl_core.errors import BadInput
from rl_core.store.folder import new_id
from rl_core.store.manifest import FORMAT_VERSION, MlflowLink, read_versioned
from rl_core.system.files import write_text
from rl_core.system.machine import home


class Night(BaseModel):
    format_version: int = FORMAT_VERSION
    id: str
    suite: str
    flow_run_id: str
    commit: str | None
    """The commit of the user's project, if that is a git repository."""
    passed: bool | None = None
    mlflow: MlflowLink | None = None
    submitted: dict[str, str] = {}
    """The flow run of each recipe that was given to a deployment."""

    @property
    def folder(self) -> Path:
        return home() / "nights" / self.id

    def save(self) -> None:
        write_text(self.folder / "night.json", self.model_dump_json(indent=1))


def open_night(suite: str, flow_run_id: str, commit: str | None) -> Night:
    """Returns the night that this flow run has begun, or a new one."""
    begun = next((night for night in _newest_first() if night.flow_run_id == flow_run_id), None)
    return begun or Night(id=new_id(), suite=suite, flow_run_id=flow_run_id, commit=commit)


def last_good_night(suite: str) -> Night | None:
    return next((night for night in _newest_first() if night.suite == suite and night.passed), None)


def _newest_first() -> Iterator[Night]:
    for file in sorted(home().glob("nights/*/night.json"), reverse=True):
        with suppress(BadInput):
            yield read_versioned(Night, file)
