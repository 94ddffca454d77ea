"""Computes the logprobs of chosen tokens, a slice of the vocabulary at a time.

The forward pass keeps one normaliser for each token, and the backward pass computes each slice's logits again.
Slicing the vocabulary, and not the tokens, lets one product write each part of the weight's gradient.
"""

from typing import Any

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import Tensor

from rl_core.model.operators import logits_of
from rl_core.trainer.kernels import launcher

SLICE = 16384
"""The number of vocabulary entries whose logits exist at one time. It is a multiple of `_COLUMNS`."""
_ROWS = 4
_COLUMNS = 2048


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    temperature: float,
    group: Any,
    *,
    float32_logits: bool = False,
    cap: float | None = None,
) -> Tensor:
    """Returns the logprob of each of `targets`, given `hidden` of the shape [tokens, hidden size].

    `weight` is this rank's part of the output layer, and `group` has the ranks that hold the other parts.
    """
    own_targets = targets - group.rank() * len(weight)
    logprobs: Tensor = _Logprobs.apply(hidden, weight, own_targets, float(temperature), group, float32_logits, cap)
    return logprobs


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        temperature: float,
        group: Any,
        in_float32: bool,
        cap: float | None,
    ) -> Tensor:
        # There is a row for each rank's normalisers, and one for the targets' logits. One sum shares them all.
        table = hidden.new_zeros(group.size() + 1, len(hidden), dtype=torch.float32)
        chosen = hidden.new_zeros(len(hidden), dtype=torch.float32)
        by_tile = []
        for start in range(0, len(weight), SLICE):
            logits = logits_of(hidden, weight[start : start + SLICE], in_float32=in_float32)
            by_tile.append(chosen.new_empty(triton.cdiv(logits.shape[1], _COLUMNS), len(hidden)))
            _launch(logprobs_forward, (logits, targets, by_tile[-1], chosen), start, temperature, cap)
            del logits
        table[group.rank()] = torch.cat(by_tile).logsumexp(0)
        table[-1] = chosen
        if group.size() > 1:
            dist.all_reduce(table, group=group)
        normalisers = table[:-1].logsumexp(0)
        context.save_for_backward(hidden, weight, targets, normalisers)
        context.temperature = temperature
        context.cap = cap
        context.group = group
        context.in_float32 = in_float32
        return table[-1] - normalisers

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None, None, None, None, None]:
        hidden, weight, targets, normalisers = context.saved_tensors
        upstream = upstream.contiguous()
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if context.needs_input_grad[1] else None
        for start in range(0, len(weight), SLICE):
            part = slice(start, start + SLICE)
            logits = logits_of(hidden, weight[part], in_float32=context.in_float32)
            works_in_place = logits.dtype == hidden.dtype
            logit_grads = logits if works_in_place else torch.empty_like(logits, dtype=hidden.dtype)
            tensors = (logits, targets, normalisers, upstream, logit_grads)
            _launch(logprobs_backward, tensors, start, context.temperature, context.cap)
            hidden_grad += logit_grads @ weight[part]
            if weight_grad is not None:
                torch.mm(logit_grads.T, hidden, out=weight_grad[part])
            del logits, logit_grads, tensors
        if context.group.size() > 1:
            dist.all_reduce(hidden_grad, group=context.group)
        return hidden_grad.to(hidden.dtype), weight_grad, None, None, None, None, None


def _launch(kernel: Any, tensors: tuple[Tensor, ...], start: int, temperature: float, cap: float | None) -> None:
    rows, width = tensors[0].shape
    grid = (triton.cdiv(rows, _ROWS), triton.cdiv(width, _COLUMNS))
    scalars = (rows, width, start, 1 / temperature)
    launcher.launch(kernel, grid, *tensors, *scalars, ROWS=_ROWS, COLUMNS=_COLUMNS, CAP=float(cap or 0), num_warps=8)


@triton.jit
def _capped(logits: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """Returns `CAP × tanh(logits / CAP)`. A cap of 0 means none."""
    if CAP > 0:
        logits = CAP * (2 * tl.sigmoid(logits * (2 / CAP)) - 1)
    return logits


@triton.jit(do_not_specialize=["rows", "start"])
def logprobs_forward(
    logits: tl.tensor,
    targets: tl.tensor,
    normalisers: tl.tensor,
    chosen: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    start: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CAP: tl.constexpr,
) -> None:
    """Writes the log-sum-exp of each row of a tile, and the logit of each target that lies in the tile."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tile = tl.program_id(1)
    column = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row[:, None] < rows) & (column < width)
    values = tl.load(logits + row[:, None] * width + column, inside, 0.0).to(tl.float32)
    values = tl.where(column < width, _capped(values, CAP) * scale, -float("inf"))
    highest = tl.max(values, 1)
    highest = tl.where(highest == -float("inf"), 0.0, highest)  # Otherwise a tile of only -inf would give NaN.
    total = tl.sum(tl.exp(values - highest[:, None]), 1)
    tl.store(normalisers + tile.to(tl.int64) * rows + row, highest + tl.log(total), row < rows)
    target = tl.load(targets + row, row < rows, 0) - start
    here = (row < rows) & (target >= tile * COLUMNS) & (target < (tile + 1) * COLUMNS) & (target < width)
    target_logit = tl.load(logits + row * width + target, here, 0.0).to(tl.float32)
    tl.store(chosen + row, _capped(target_logit, CAP) * scale, here)


@triton.jit(do_not_specialize=["rows", "start"])
def logprobs_backward(
    logits: tl.tensor,
    targets: tl.tensor,
    normalisers: tl.tensor,
    upstream: tl.tensor,
    logit_grads: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    start: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CAP: tl.constexpr,
) -> None:
    """Writes the logits' gradient: the one-hot target minus the softmax, times the row's upstream gradient."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < width)
    at = row * width + column
    values = _capped(tl.load(logits + at, inside, 0.0).to(tl.float32), CAP)
    softmax = tl.exp(values * scale - tl.load(normalisers + row, row < rows, 0.0))
    target = (tl.load(targets + row, row < rows, 0) - start).to(tl.int32)
    factor = tl.load(upstream + row, row < rows, 0.0) * scale
    grads = tl.where(column == target, 1 - softmax, -softmax) * factor
    if CAP > 0:
        grads *= 1 - values * values / (CAP * CAP)
    tl.store(logit_grads + at, grads, inside)
