"""Multiplies the rows of all experts in one grouped product, which does not wait to learn how many each one has."""

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm


def expert_products(rows: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
    return grouped_mm(rows, matrices.mT, offs=counts.cumsum(0, dtype=torch.int32))
