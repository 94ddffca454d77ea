"""An evaluation's folder: what it found for each model, and every reply."""

from pathlib import Path

from pydantic import BaseModel

from rl_core.store.manifest import FORMAT_VERSION, MlflowLink
from rl_core.system.files import write_text
from rl_core.system.machine import home


class Accuracy(BaseModel, frozen=True):
    """How a model did on some prompts. The intervals have a confidence of 95%."""

    prompts: int
    samples: int
    failed: int
    """These samples have no reward, and count as wrong."""
    truncated: int
    reward: float | None
    accuracy: float
    interval: tuple[float, float]
    pass_at: dict[str, float]
    pass_at_intervals: dict[str, tuple[float, float]]


class ModelResult(Accuracy, frozen=True):
    model: str
    """A run's id, or a model's name."""
    step: int | None
    tasks: dict[str, Accuracy]
    data_sources: dict[str, Accuracy]
    replies: Path
    mlflow: MlflowLink | None = None


class PairedTest(BaseModel, frozen=True):
    """The second model against the first, prompt by prompt."""

    prompts: int
    difference: float
    """The second model's accuracy minus the first's."""
    better: int
    worse: int
    p_value: float
    differ: bool


class Evaluation(BaseModel):
    """The contents of `evaluation.json`."""

    format_version: int = FORMAT_VERSION
    id: str
    recipe: str
    models: list[ModelResult] = []
    comparison: PairedTest | None = None

    @property
    def folder(self) -> Path:
        return home() / "evaluations" / self.id

    def save(self) -> None:
        write_text(self.folder / "evaluation.json", self.model_dump_json(indent=1))
