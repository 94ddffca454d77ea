"""Speeds up decoding on a CPU, where a large weight is multiplied by only a few rows of input."""

import torch
from torch import Tensor, nn

from rl_core.system.hardware import cpu_name

_BLOCK_SIZE = 64
# MKL has other code for Intel's processors. The limits are fixed, because timing them would make runs differ.
_IS_INTEL = "Intel" in cpu_name()
_MOST_ROWS_FOR_BLOCKS = 15 if _IS_INTEL else 256
_MOST_ROWS_FOR_WEIGHT_FIRST = 63


class FewRowsLinear(nn.Linear):
    """A linear layer that writes its product in the form that MKL computes fastest for that many rows.

    Each form works on views of the weight, so nothing has to be rebuilt after a weight sync.
    """

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features)
        if len(rows) <= _MOST_ROWS_FOR_BLOCKS:
            blocks = self.weight.unflatten(0, (-1, _BLOCK_SIZE))  # [blocks, _BLOCK_SIZE, in_features]
            output = torch.bmm(rows.expand(len(blocks), -1, -1), blocks.mT).transpose(0, 1)
        elif len(rows) <= _MOST_ROWS_FOR_WEIGHT_FIRST:
            output = (self.weight @ rows.T).T.contiguous()
        else:
            return super().forward(input)
        output = output.reshape(*input.shape[:-1], -1)
        return output if self.bias is None else output + self.bias


def tune_for_decoding(model: nn.Module) -> None:
    """Turns each linear layer that can benefit into a `FewRowsLinear`, in place."""
    for module in model.modules():
        if type(module) is nn.Linear and _uses_mkl(module.weight) and module.out_features % _BLOCK_SIZE == 0:
            module.__class__ = FewRowsLinear


def _uses_mkl(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkl.is_available()
