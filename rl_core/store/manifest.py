"""A run's identity and status."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from rl_core.data.report import DatasetReport
from rl_core.errors import BadInput
from rl_core.store.migrations import with_ambiguity_as_remark, with_grader_versions

FORMAT_VERSION = 1
REHEARSAL_TAG = "winnow.rehearsal"
TRIAL_TAG = "winnow.trial"
"""Identifies a run of an A/B experiment, a sweep or a nightly suite, across their attempts."""
STAGES_TAG = "winnow.stages"
"""The runs of one recipe's stages have the same id under this tag."""
STAGE_TAG = "winnow.stage"
NESTING_TAG = "mlflow.parentRunId"

type Status = Literal["running", "finished", "failed", "cancelled", "interrupted"]


class Manifest(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    run_id: str
    name: str
    """The name of the recipe that started the run."""
    run_name: str | None = None
    """The name that the run has here, in MLflow and in Prefect. It may be absent."""
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))
    ended: datetime | None = None
    status: Status = "running"
    error: str | None = None
    host: str
    hardware: str
    precision: str
    kernels: dict[str, str] = {}
    """For each of the trainer's fast paths, `fused` or `plain`."""
    kernel_fallbacks: dict[str, str] = {}
    """For each fast path that failed its check at the start, the reason."""
    choices: dict[str, str] = {}
    """What Winnow chose by itself for the engines, such as the `weight_transport`."""
    fallbacks: dict[str, str] = {}
    """For each of those choices whose faster way failed its proof at the start, the reason."""
    backend: str
    versions: dict[str, str]
    datasets: list[Annotated[DatasetReport, BeforeValidator(with_ambiguity_as_remark)]]
    reward_hashes: Annotated[dict[str, str], AfterValidator(with_grader_versions)]
    """For each environment, the hash of the user's file, or `version N` for a built-in grader."""
    gate_hashes: dict[str, str] = {}
    """For each of the user's own gates, the hash of its file."""
    variable_digests: dict[str, str] = {}
    """For each key that is stored as a reference to a variable, a short digest of the variable's value."""
    model_commit: str | None = None
    """The commit on the hub that the model came from. A folder has none."""
    tokenizer_commit: str | None = None
    model_fingerprint: str | None = None
    """It recognises the weights of a model that is a folder."""
    frozen_versions: dict[str, str] = {}
    """By its name, the commit of a teacher or a named reference, or the fingerprint of one that is a folder."""
    total_steps: int | None = None
    """The number of steps that the run was last to have."""
    schedule_updates: int | None = None
    """The length of the learning-rate schedule. It stays the same when the run is made longer."""
    parent: str | None = None
    """The run whose checkpoint this one began from."""
    models_from: dict[str, str] = {}
    """For each key that names another run's weights, that run and its step, as `ID@STEP`."""
    steps_on_other_data: int = 0
    """How many steps had trained when a branch began the data that this run has."""
    rehearsal: bool = False
    """The run trained a twin, and says nothing about the real model."""
    first_step: int = 1
    project_commit: str | None = None
    """The commit of the user's project, if that is a git repository."""
    slurm_job: str | None = None
    """A hash of the Slurm job and the command, by which a requeued job finds its run."""
    prefect_run_id: str | None = None
    prefect_url: str | None = None


class MlflowLink(BaseModel, frozen=True):
    """Where a run is in MLflow. It has a file of its own, because another thread or a later command writes it."""

    tracking_uri: str
    run_id: str | None = None
    experiment_id: str | None = None
    traced_step: int = 0
    """The last step whose traces MLflow has."""
    delivered: bool = False
    """The run has ended, and MLflow has all of it."""


def read_versioned[T: BaseModel](model: type[T], path: Path) -> T:
    """Reads a JSON file that has a `format_version`, and refuses one that a newer Winnow wrote."""
    try:
        fields = json.loads(path.read_text(encoding="utf-8"))
        version = fields["format_version"]
        if version > FORMAT_VERSION:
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
