"""Computes the logprobs of chosen tokens, a chunk of rows at a time. Tensor parallelism may split the vocabulary."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rl_core.model.operators import logits_of
from rl_core.trainer.kept_sets import KeptSets

CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**27}
"""The most logits that one chunk may hold, by device type."""
KEPT_LOGITS = 2**26
"""With up to this many logits, the backward pass reuses the softmax. With more, it computes each chunk's again."""


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    temperature: float,
    group: Any,
    kept_sets: KeptSets | None = None,
    *,
    float32_logits: bool = False,
    cap: float | None = None,
) -> Tensor:
    """Returns the logprob of each of `targets`, given `hidden` of the shape [tokens, hidden size].

    `weight` is this rank's slice of the output layer, and `group` has the ranks that hold the other slices.
    With `kept_sets`, each target's distribution is renormalised over its set. With a `cap`, each logit becomes
    `cap × tanh(logit / cap)` before the temperature divides it.
    """
    keep = torch.is_grad_enabled() and len(hidden) * len(weight) <= KEPT_LOGITS
    head = _Head(weight, temperature, group, kept_sets, float32_logits, cap)
    logprobs: Tensor = _ChunkedLogprobs.apply(hidden, weight, head, targets, keep)
    return logprobs


class _Head:
    """This rank's slice of the output layer, used without autograd."""

    def __init__(
        self,
        weight: Tensor,
        temperature: float,
        group: Any,
        kept_sets: KeptSets | None,
        float32_logits: bool,
        cap: float | None,
    ) -> None:
        self.weight = weight.detach()
        self.temperature = temperature
        self.group = group
        self.kept_sets = kept_sets
        self.float32_logits = float32_logits
        self.cap = cap
        self.chunk_rows = max(1, CHUNK_LOGITS[weight.device.type] // len(weight))

    def chunks(self, count: int) -> list[slice]:
        return [slice(start, start + self.chunk_rows) for start in range(0, count, self.chunk_rows)]

    def all_reduce(self, values: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        if self.group.size() > 1:
            dist.all_reduce(values, operation, self.group)
        return values

    def evaluate(self, hidden: Tensor, targets: Tensor, chunk: slice, logit_grads: Tensor | None) -> Tensor:
        """Returns the logprobs of one chunk's targets.

        If `logit_grads` is given, it is filled with each logprob's gradient with respect to this rank's logits,
        which is the one-hot target minus the softmax: [tokens, this rank's vocabulary].
        """
        targets = targets[chunk]
        logits = logits_of(hidden[chunk], self.weight, in_float32=self.float32_logits).float()
        cap_slopes = None
        if self.cap:
            logits.div_(self.cap).tanh_()
            cap_slopes = None if logit_grads is None else logits.square().neg_().add_(1)
            logits *= self.cap
        if self.temperature != 1:
            logits /= self.temperature
        if self.kept_sets:
            is_left_out = ~self.kept_sets.mask(logits, targets, chunk) & ~logits.isnan()  # A gate must still see NaN.
            logits.masked_fill_(is_left_out, -torch.inf)
        columns = (targets - self.group.rank() * len(self.weight))[:, None]
        on_this_rank = (columns >= 0) & (columns < len(self.weight))
        columns = columns * on_this_rank  # Another rank's target points at column 0, and contributes 0 below.
        logits -= self.all_reduce(logits.amax(1, keepdim=True), dist.ReduceOp.MAX)
        target_logits = self.all_reduce(logits.gather(1, columns).where(on_this_rank, 0))
        exponentials = logits.exp_()
        total = self.all_reduce(exponentials.sum(1, keepdim=True))
        if logit_grads is not None:
            minus_softmax = exponentials.div_(-total)
            grads = minus_softmax.scatter_add_(1, columns, on_this_rank.float())
            logit_grads.copy_(grads if cap_slopes is None else grads.mul_(cap_slopes))
        return (target_logits - total.log())[:, 0]


class _ChunkedLogprobs(torch.autograd.Function):
    """The forward and backward passes of `token_logprobs`.

    With `keep`, the forward pass saves the logits' gradients.
    """

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, head: _Head, targets: Tensor, keep: bool) -> Tensor:
        logit_grads = hidden.new_empty(len(hidden), len(weight)) if keep else None
        context.head = head
        context.save_for_backward(hidden, targets, logit_grads)
        logprobs = []
        for chunk in head.chunks(len(hidden)):
            chunk_grads = None if logit_grads is None else logit_grads[chunk]
            logprobs.append(head.evaluate(hidden, targets, chunk, chunk_grads))
        return torch.cat(logprobs)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        hidden, targets, logit_grads = context.saved_tensors
        head = context.head
        scale = upstream[:, None] / head.temperature
        # Scaling the hidden states instead of `logit_grads` saves a pass over the logits.
        scaled_hidden = (hidden * scale).to(hidden.dtype)
        is_trained = context.needs_input_grad[1]
        if logit_grads is not None:
            hidden_grad = logit_grads @ head.weight
            weight_grad = logit_grads.T @ scaled_hidden if is_trained else None
        else:
            hidden_grad = torch.empty_like(hidden)
            weight_grad = torch.zeros_like(head.weight, dtype=torch.float32) if is_trained else None
            for chunk in head.chunks(len(hidden)):
                logit_grads = hidden.new_empty(len(hidden[chunk]), len(head.weight))
                head.evaluate(hidden, targets, chunk, logit_grads)
                hidden_grad[chunk] = logit_grads @ head.weight
                if weight_grad is not None:
                    weight_grad += logit_grads.T @ scaled_hidden[chunk]
        hidden_grad = head.all_reduce(hidden_grad * scale)
        return (
            hidden_grad.to(hidden.dtype),
            None if weight_grad is None else weight_grad.to(hidden.dtype),
            None,
            None,
            None,
        )
