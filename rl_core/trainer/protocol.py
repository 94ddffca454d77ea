"""The trainer's seam. Arguments and results are serialisable, so a trainer may live in other processes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pydantic import BaseModel

from rl_core.algorithm.updates import Tokens, Update
from rl_core.config.algorithm import Loss
from rl_core.config.policy import Policy
from rl_core.samples.sample import Floats

type Logprobs = dict[int, Floats]
"""By row number."""


class TrainerSpec(BaseModel, frozen=True):
    policy: Policy
    loss: Loss
    total_updates: int


@dataclass(frozen=True)
class OptimizerStep:
    grad_norm: float
    """Before clipping. If it is not finite, nothing was changed."""
    lr: float


class Trainer(Protocol):
    def score(self, sequences: Mapping[int, Tokens], *, reference: bool = False) -> Logprobs:
        """Logprobs at the sampling temperature, without gradient."""

    def train(self, update: Update) -> Logprobs:
        """Replaces the held gradient by that of the update's loss, and returns the logprobs that it saw."""

    def step(self) -> OptimizerStep:
        """Applies the held gradient."""

    def publish(self, folder: Path, *, gradient: bool = False) -> None:
        """Writes the weights, or the held gradient, as safetensors under Hugging Face's names."""

    def offload(self) -> None:
        """Gives the GPU's memory back, until `restore`."""

    def restore(self) -> None: ...

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path, *, weights_only: bool = False) -> None: ...

    def close(self) -> None:
        """Leaves no global state, so that another trainer can follow in the same process."""
