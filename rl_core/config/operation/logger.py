"""The `logger` section: MLflow, W&B and TensorBoard."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from rl_core.config.base import Section
from rl_core.config.meaning import PathKind


class Mlflow(Section):
    """Where a run is tracked in MLflow."""

    experiment_name: str = "winnow"
    """The MLflow experiment, which is created if it does not exist."""
    run_name: str | None = None
    """The run's name in Winnow, MLflow and Prefect. Null means the recipe's name and the overrides."""
    tracking_uri: str | None = None
    """The MLflow server or database. Null means `MLFLOW_TRACKING_URI`, or else a database under `WINNOW_HOME`."""
    tags: dict[str, str] = Field(default_factory=dict)
    """Tags for the MLflow run, in addition to those that Winnow sets."""
    traces_per_step: int = Field(4, ge=0, le=100)
    """How many of each step's rollouts become MLflow traces. Each gate that masked has its turn first."""


class Wandb(Section):
    """Where a run is tracked in Weights & Biases."""

    project: str = "winnow"
    """The W&B project, which is created if it does not exist."""
    entity: str | None = None
    """The user or team that owns the project. Null means `WANDB_ENTITY`, or else the account's default."""
    name: str | None = None
    """The run's name in W&B. Null means its name in Winnow."""
    group: str | None = None
    """The run's group in W&B. Null means the run's id."""
    tags: list[str] = Field(default_factory=list)
    """Tags for the W&B run."""
    mode: Literal["online", "offline"] | None = None
    """`offline` only writes to `wandb/` in the run folder, for `wandb sync`. Null means `WANDB_MODE`, or online."""


class TensorBoard(Section):
    """Where a run's event file for TensorBoard is written."""

    log_dir: Annotated[str | None, PathKind.ALWAYS] = None
    """A folder in which each run gets one of its own. Null means `tensorboard/` in the run folder."""


class Logger(Section):
    """Where a run's metrics are sent."""

    mlflow: Mlflow = Mlflow()
    wandb_enabled: bool = False
    """Also send the settings and the metrics to Weights & Biases. It needs the extra `wandb`."""
    wandb: Wandb = Wandb()
    tensorboard_enabled: bool = False
    """Also write the metrics for TensorBoard. It needs the extra `tensorboard`."""
    tensorboard: TensorBoard = TensorBoard()

    def unused_keys(self) -> Iterator[tuple[str, str]]:
        yield from self.unused_unless(self.wandb_enabled, "unless `wandb_enabled` is true", "wandb")
        yield from self.unused_unless(self.tensorboard_enabled, "unless `tensorboard_enabled` is true", "tensorboard")
