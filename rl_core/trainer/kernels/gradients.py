"""Adds a matrix's gradient to its float32 sum, Megatron's `main_grad`, inside the product that computes it.

The plain path writes the gradient in bfloat16, and Megatron reads it again to add it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import grouped_mm

from rl_core.trainer.kernels import launcher
from rl_core.trainer.kernels.experts import expert_products

_TILE = 128
_ROWS = 64


def add_weight_gradient(inputs: Tensor, upstream: Tensor, total: Tensor) -> None:
    """Does for a linear layer what Apex's `wgrad_gemm_accum_fp32` does."""
    torch.addmm(total, upstream.T, inputs, out_dtype=torch.float32, out=total)


def accumulating_expert_products(rows: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
    """Does what `expert_products` does. torch's grouped product can neither add to a tensor nor return float32."""
    if not hasattr(matrices, "main_grad"):
        return expert_products(rows, matrices, counts)
    products: Tensor = _ExpertProducts.apply(rows, matrices, counts.cumsum(0, dtype=torch.int32))
    return products


class _ExpertProducts(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        context.save_for_backward(rows, ends)
        context.matrices = matrices
        return grouped_mm(rows, matrices.mT, offs=ends)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor, None]:
        rows, ends = context.saved_tensors
        matrices = context.matrices
        upstream = upstream.contiguous()
        rows_grad = grouped_mm(upstream, matrices, offs=ends) if context.needs_input_grad[0] else None
        experts, outputs, inputs = matrices.shape
        grid = (triton.cdiv(inputs, _TILE), triton.cdiv(outputs, _TILE), experts)
        tensors = (rows.contiguous(), upstream, ends, matrices.main_grad, matrices.main_grad)
        shape = {"OUTPUTS": outputs, "INPUTS": inputs, "TILE": _TILE, "ROWS": _ROWS}
        launcher.launch(add_expert_gradients, grid, *tensors, **shape, num_warps=8, num_stages=3)
        # Megatron's hook must run, because it starts the sum over ranks. With this mark it reads no gradient.
        matrices.grad_added_to_main_grad = True
        return rows_grad, torch.empty_like(matrices), None


@triton.jit
def add_expert_gradients(
    rows: tl.tensor,
    upstream: tl.tensor,
    ends: tl.tensor,
    earlier: tl.tensor,
    totals: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each program owns one tile of one expert's matrix, and goes through that expert's rows."""
    column = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    line = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    expert = tl.program_id(2).to(tl.int64)
    start = tl.load(ends + expert - 1, expert > 0, 0)
    end = tl.load(ends + expert)
    total = tl.zeros((TILE, TILE), tl.float32)
    for first in range(start, end, ROWS):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)
        left = tl.load(upstream + row[None, :] * OUTPUTS + line, (row[None, :] < end) & (line < OUTPUTS), 0.0)
        right = tl.load(rows + row[:, None] * INPUTS + column, (row[:, None] < end) & (column < INPUTS), 0.0)
        total = tl.dot(left, right, total)
    at = (expert * OUTPUTS + line) * INPUTS + column
    changes = (line < OUTPUTS) & (column < INPUTS) & (start < end)
    tl.store(totals + at, total + tl.load(earlier + at, changes, 0.0), changes)
