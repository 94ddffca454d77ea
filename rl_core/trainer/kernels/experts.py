"""Multiplies the rows of all experts in one grouped product, which does not wait to learn how many each one has."""

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad


def expert_products(rows: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
    # Torch documents that the last group must end before the last row. A spare row also serves a rank that got none.
    ends = counts.cumsum(0, dtype=torch.int32)
    return grouped_mm(pad(rows, (0, 0, 0, 1)), matrices.mT, offs=ends)[:-1]
