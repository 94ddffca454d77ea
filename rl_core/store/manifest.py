"""A run's identity and status."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from rl_core.data.report import DatasetReport
from rl_core.errors import BadInput

FORMAT_VERSION = 1

type Status = Literal["running", "finished", "failed", "cancelled"]


class Manifest(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    run_id: str
    name: str
    """The recipe's."""
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))
    status: Status = "running"
    error: str | None = None
    host: str
    hardware: str
    precision: str
    backend: str
    versions: dict[str, str]
    datasets: list[DatasetReport]
    reward_hashes: dict[str, str]
    parent: str | None = None
    """The run whose checkpoint this one began from, with other settings."""
    first_step: int = 1
    prefect_run_id: str | None = None
    prefect_url: str | None = None


class MlflowLink(BaseModel, frozen=True):
    """Apart from the manifest, because another thread or a later command writes it."""

    tracking_uri: str
    run_id: str | None = None
    experiment_id: str | None = None
    delivered: bool = False
    """The run has ended, and MLflow has all of it."""


def read_versioned[T: BaseModel](model: type[T], path: Path) -> T:
    try:
        fields = json.loads(path.read_text(encoding="utf-8"))
        if (version := fields["format_version"]) > FORMAT_VERSION:
            raise BadInput(
                f"{path.parent} has the format version {version}, and this Winnow reads up to {FORMAT_VERSION}. "
                "A newer Winnow wrote it: upgrade to open it."
            )
        return model.model_validate(fields)
    except BadInput:
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        detail = "a field is missing or wrong" if isinstance(error, ValidationError | LookupError) else error
        raise BadInput(f"{path} is not a Winnow {model.__name__.lower()}: {detail}.") from None
