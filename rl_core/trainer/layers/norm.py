"""RMSNorm. Megatron's local one refuses both sequence parallelism and a weight that is centred on zero."""

from typing import Any

import torch
from torch import Tensor


class Norm(torch.nn.Module):
    def __init__(self, config: Any, hidden_size: int, eps: float, *, centred: bool | None = None, **_: Any) -> None:
        """A `centred` norm multiplies by `1 + weight`. The default is the config's."""
        super().__init__()
        self.eps = eps
        self.centred = config.layernorm_zero_centered_gamma if centred is None else centred
        self.weight = whole_parameter(config, hidden_size)

    def forward(self, hidden: Tensor) -> Tensor:
        rms_norm = torch.nn.functional.rms_norm
        if not self.centred and self.weight.dtype == hidden.dtype:
            return rms_norm(hidden, self.weight.shape, self.weight, self.eps)
        weight = self.weight.float() + self.centred  # bfloat16 would round most of a small weight away.
        return rms_norm(hidden.float(), weight.shape, weight, self.eps).to(hidden.dtype)


def whole_parameter(config: Any, *shape: int) -> Any:
    """Returns a parameter that every tensor-parallel rank holds whole, and applies to its own tokens."""
    parameter: Any = torch.nn.Parameter(torch.empty(shape, dtype=config.params_dtype))
    parameter.sequence_parallel = config.sequence_parallel  # Megatron then sums its gradient over those ranks.
    return parameter
