"""RMSNorm. Megatron's local one refuses both sequence parallelism and a weight that is centred on zero."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rl_core.trainer.layers.whole import whole_parameter

type AddAndNormalise = Callable[[Tensor, Tensor, Tensor, float, bool], tuple[Tensor, Tensor]]


class Norm(torch.nn.Module):
    def __init__(self, config: Any, hidden_size: int, eps: float, *, centred: bool | None = None, **_: Any) -> None:
        """A `centred` norm multiplies by `1 + weight`. The default is the config's."""
        super().__init__()
        self.eps = eps
        self.centred = config.layernorm_zero_centered_gamma if centred is None else centred
        self.weight = whole_parameter(config, hidden_size)
        self._next_result: Tensor | None = None

    def forward(self, hidden: Tensor) -> Tensor:
        result = self._next_result
        self._next_result = None
        return normalise(hidden, self.weight, self.eps, self.centred) if result is None else result

    def add_input(
        self, fused: AddAndNormalise, output_and_bias: tuple[Tensor, Tensor | None], residual: Tensor, _dropout: float
    ) -> Tensor:
        """Ends the layer before this norm with its residual addition. The next `forward` returns the normalised sum."""
        output, bias = output_and_bias
        update = output if bias is None else output + bias
        self._next_result, total = fused(update, residual, self.weight, self.eps, self.centred)
        return total


def normalise(hidden: Tensor, weight: Tensor, epsilon: float, centred: bool) -> Tensor:
    rms_norm = torch.nn.functional.rms_norm
    if not centred and weight.dtype == hidden.dtype:
        return rms_norm(hidden, weight.shape, weight, epsilon)
    weight = weight.float() + centred  # bfloat16 would round most of a small weight away.
    return rms_norm(hidden.float(), weight.shape, weight, epsilon).to(hidden.dtype)
