"""Computes SwiGLU in one kernel each way, from the joined output of the gate and up projections."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rl_core.trainer.kernels import launcher

_BLOCK = 4096


def swiglu(joined: Tensor) -> Tensor:
    """Returns silu(gate) × up, where the last dimension of `joined` holds the gate and then up."""
    output: Tensor = _Swiglu.apply(joined.contiguous())
    return output


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, joined: Tensor) -> Tensor:
        context.save_for_backward(joined)
        output = joined.new_empty(*joined.shape[:-1], joined.shape[-1] // 2)
        _launch(swiglu_forward, output, joined, output)
        return output

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> Tensor:
        (joined,) = context.saved_tensors
        joined_grad = torch.empty_like(joined)
        _launch(swiglu_backward, upstream, joined, upstream.contiguous(), joined_grad)
        return joined_grad


def _launch(kernel: Any, output: Tensor, *tensors: Tensor) -> None:
    width = output.shape[-1]
    rows = output.numel() // width
    columns = min(1024, triton.next_power_of_2(width))
    block_rows = _BLOCK // columns
    grid = (triton.cdiv(rows, block_rows), triton.cdiv(width, columns))
    launcher.launch(kernel, grid, *tensors, rows, WIDTH=width, ROWS=block_rows, COLUMNS=columns, num_warps=8)


@triton.jit(do_not_specialize=["rows"])
def swiglu_forward(
    joined: tl.tensor,
    output: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    gate_at = row * (2 * WIDTH) + column
    gate = tl.load(joined + gate_at, inside, 0.0).to(tl.float32)
    up = tl.load(joined + gate_at + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(output + row * WIDTH + column, gate * tl.sigmoid(gate) * up, inside)


@triton.jit(do_not_specialize=["rows"])
def swiglu_backward(
    joined: tl.tensor,
    upstream: tl.tensor,
    joined_grad: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    gate_at = row * (2 * WIDTH) + column
    gate = tl.load(joined + gate_at, inside, 0.0).to(tl.float32)
    up = tl.load(joined + gate_at + WIDTH, inside, 0.0).to(tl.float32)
    grad = tl.load(upstream + row * WIDTH + column, inside, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    tl.store(joined_grad + gate_at, grad * up * (sigmoid + silu * (1 - sigmoid)), inside)
    tl.store(joined_grad + gate_at + WIDTH, grad * silu, inside)
