"""Parameters that tensor parallelism does not split."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear


def whole_parameter(config: Any, *shape: int) -> Any:
    """Returns a parameter that every tensor-parallel rank holds whole, and applies to its own tokens."""
    parameter: Any = torch.nn.Parameter(torch.empty(shape, dtype=config.params_dtype))
    parameter.sequence_parallel = config.sequence_parallel  # Megatron then sums its gradient over those ranks.
    return parameter


class WholeLinear(torch.nn.Module):
    def __init__(self, config: Any, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = whole_parameter(config, outputs, inputs)

    def forward(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.weight)
