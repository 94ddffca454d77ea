"""Logprobs of chosen tokens, a chunk of rows at a time, over a vocabulary that tensor parallelism may split."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**27}
KEPT_LOGITS = 2**26
"""Up to this many, the backward pass reuses the softmax. Past it, each chunk's logits are computed again."""


def token_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, group: Any) -> Tensor:
    """`weight` is this rank's slice of the output layer, and `group` the ranks that hold the others."""
    keep = torch.is_grad_enabled() and len(hidden) * len(weight) <= KEPT_LOGITS
    logprobs: Tensor = _ChunkedLogprobs.apply(hidden, weight, _Head(weight, temperature, group), targets, keep)
    return logprobs


class _Head:
    def __init__(self, weight: Tensor, temperature: float, group: Any) -> None:
        self.weight, self.temperature, self.group = weight.detach(), temperature, group
        self.rows = max(1, CHUNK_LOGITS[weight.device.type] // len(weight))

    def chunks(self, count: int) -> list[slice]:
        return [slice(start, start + self.rows) for start in range(0, count, self.rows)]

    def reduce(self, values: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        if self.group.size() > 1:
            dist.all_reduce(values, operation, self.group)
        return values

    def evaluate(self, hidden: Tensor, targets: Tensor, slopes: Tensor | None) -> Tensor:
        """Returns the logprobs. Fills `slopes`, if given, with their derivative by the logits: one-hot less softmax."""
        logits = (hidden @ self.weight.T).float()
        if self.temperature != 1:
            logits /= self.temperature
        local = (targets - self.group.rank() * len(self.weight))[:, None]
        here = (local >= 0) & (local < len(self.weight))
        local = local * here
        logits -= self.reduce(logits.amax(1, keepdim=True), dist.ReduceOp.MAX)
        chosen = self.reduce(logits.gather(1, local).where(here, 0))
        total = self.reduce(logits.exp_().sum(1, keepdim=True))
        if slopes is not None:
            slopes.copy_(logits.div_(-total).scatter_add_(1, local, here.float()))
        return (chosen - total.log())[:, 0]


class _ChunkedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, head: _Head, targets: Tensor, keep: bool) -> Tensor:
        slopes = hidden.new_empty(len(hidden), len(weight)) if keep else None
        context.head = head
        context.save_for_backward(hidden, targets, slopes)
        chunks = head.chunks(len(hidden))
        return torch.cat([head.evaluate(hidden[c], targets[c], None if slopes is None else slopes[c]) for c in chunks])

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        (hidden, targets, slopes), head = context.saved_tensors, context.head
        scale = upstream[:, None] / head.temperature
        scaled = (hidden * scale).to(hidden.dtype)  # scaling this side spares a pass over the logits
        if slopes is not None:
            by_hidden, by_weight = slopes @ head.weight, slopes.T @ scaled
        else:
            by_hidden, by_weight = torch.empty_like(hidden), torch.zeros_like(head.weight, dtype=torch.float32)
            for chunk in head.chunks(len(hidden)):
                slopes = hidden.new_empty(len(hidden[chunk]), len(head.weight))
                head.evaluate(hidden[chunk], targets[chunk], slopes)
                by_hidden[chunk] = slopes @ head.weight
                by_weight += slopes.T @ scaled[chunk]
        return head.reduce(by_hidden * scale).to(hidden.dtype), by_weight.to(hidden.dtype), None, None, None
