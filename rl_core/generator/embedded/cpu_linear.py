"""Matrix products for decoding on a CPU, where a few rows of input meet a large weight."""

import torch
from torch import Tensor, nn

_FEW_ROWS = 256
_BLOCK = 64


class FewRowsLinear(nn.Linear):
    """For few rows, MKL is faster on a batch of the weight's blocks than on the whole. The blocks are views."""

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features)
        if len(rows) > _FEW_ROWS:
            return super().forward(input)
        blocks = self.weight.unflatten(0, (-1, _BLOCK))
        output = torch.bmm(rows.expand(len(blocks), -1, -1), blocks.mT).transpose(0, 1).reshape(*input.shape[:-1], -1)
        return output if self.bias is None else output + self.bias


def tune_for_decoding(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and _uses_mkl(module.weight) and module.out_features % _BLOCK == 0:
            module.__class__ = FewRowsLinear


def _uses_mkl(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkl.is_available()
