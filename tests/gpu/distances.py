"""Measures how far apart two training passes are."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from rl_core.algorithm.updates import Update
from rl_core.samples.sample import Floats
from rl_core.trainer.megatron import MegatronTrainer
from tests.gpu.cases import Tensors, gradient_of

LIMITS = {
    "float32": {"worst logprob": 1e-4, "whole gradient": 1e-4, "worst tensor's gradient": 1e-4},
    "bfloat16": {"worst logprob": 0.1, "whole gradient": 0.03, "worst tensor's gradient": 0.1},
}
_NEGLIGIBLE = 1e-3
"""A tensor counts as at least this share of the whole. An expert that no token chose has a gradient of zero."""


@dataclass(frozen=True)
class Pass:
    """What a forward and backward pass computed."""

    logprobs: Floats
    gradient: Tensors

    @classmethod
    def of(cls, trainer: MegatronTrainer, update: Update) -> Self:
        by_row = trainer.forward_backward(update)
        return cls(np.concatenate([by_row[row] for row in update.rows]), gradient_of(trainer))


def pass_errors(actual: Pass, expected: Pass) -> dict[str, float]:
    """Returns the largest error of a logprob, and the gradient's relative errors."""
    whole, worst = relative_errors(actual.gradient, expected.gradient)
    logprob = float(np.abs(actual.logprobs - expected.logprobs).max())
    return {"worst logprob": logprob, "whole gradient": whole, "worst tensor's gradient": worst}


def assert_close(sides: str, actual: Pass, expected: Pass, limits: dict[str, float]) -> None:
    """NaN is above every limit."""
    errors = pass_errors(actual, expected)
    assert all(errors[name] <= limit for name, limit in limits.items()), f"{sides}: {errors}, with the limits {limits}"


def relative_errors(actual: Tensors, expected: Tensors) -> tuple[float, float]:
    """Returns the relative L2 error of all tensors together, and that of the worst. A small one shows only there."""
    if actual.keys() != expected.keys():
        raise ValueError(f"Only one side has {sorted(actual.keys() ^ expected.keys())}.")
    errors = torch.stack([(actual[name].double() - tensor.double()).norm() for name, tensor in expected.items()])
    sizes = torch.stack([tensor.double().norm() for tensor in expected.values()])
    smallest = _NEGLIGIBLE * sizes.norm()
    return float(errors.norm() / sizes.norm()), float((errors / sizes.clamp(min=smallest)).max())
