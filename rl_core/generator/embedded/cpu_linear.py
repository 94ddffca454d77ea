"""Speeds up decoding on a CPU, where a large weight is multiplied by only a few rows of input."""

import torch
from torch import Tensor, nn

_FEW_ROWS = 256
_BLOCK_SIZE = 64


class FewRowsLinear(nn.Linear):
    """A linear layer that multiplies a few rows by the weight in blocks, as one batched product.

    For few rows, MKL is faster that way than on the whole weight. The blocks are views, so nothing is copied.
    """

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features)
        if len(rows) > _FEW_ROWS:
            return super().forward(input)
        blocks = self.weight.unflatten(0, (-1, _BLOCK_SIZE))  # [blocks, _BLOCK_SIZE, in_features]
        output = torch.bmm(rows.expand(len(blocks), -1, -1), blocks.mT)  # [blocks, rows, _BLOCK_SIZE]
        output = output.transpose(0, 1).reshape(*input.shape[:-1], -1)
        return output if self.bias is None else output + self.bias


def tune_for_decoding(model: nn.Module) -> None:
    """Turns each linear layer that can benefit into a `FewRowsLinear`, in place."""
    for module in model.modules():
        if type(module) is nn.Linear and _uses_mkl(module.weight) and module.out_features % _BLOCK_SIZE == 0:
            module.__class__ = FewRowsLinear


def _uses_mkl(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkl.is_available()
