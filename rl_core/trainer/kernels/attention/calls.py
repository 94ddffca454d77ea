"""Computes a pack's attention in two flash calls, one over the segments and one over their prefixes, and merges them.

Flash attention gives its log-sum-exp no gradient, so autograd would differentiate the merge wrongly. The backward
pass here gives both calls the merged output and log-sum-exp. Each then returns its keys' exact part of the gradient.
A sink is merged in the same way, as one more key whose value is zero. Under a sliding window there is only one call.
"""

from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rl_core.trainer.kernels import launcher
from rl_core.trainer.kernels.attention import flash2, flash4
from rl_core.trainer.kernels.attention.spans import Prefixes, Spans, Windows, prefix_spans, segment_spans, window_spans
from rl_core.trainer.layout import PackLayout

_BLOCK = 4096

type Gradients = tuple[Tensor, Tensor, Tensor]


def _attend(
    kernel: ModuleType,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: PackLayout,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Does what `attend_padded` does, with the `forward` and `backward` of the module `kernel`."""
    calls = layout.derived(_calls, kernel, window)
    output: Tensor = _Attention.apply(query.contiguous(), key.contiguous(), value.contiguous(), sinks, calls)
    return output


attend_with_flash2 = partial(_attend, flash2)
attend_with_flash4 = partial(_attend, flash4)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        calls: "_TreeCalls | _WindowCalls",
    ) -> Tensor:
        output, normalisers = calls.forward(query, key, value)
        if sinks is not None:
            with_sinks = torch.logaddexp(normalisers, sinks.float()[:, None])
            output *= (normalisers - with_sinks).exp().T[..., None]
            normalisers = with_sinks
        context.save_for_backward(query, key, value, output, normalisers, sinks)
        context.calls = calls
        return output

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, normalisers, sinks = context.saved_tensors
        upstream = upstream.contiguous()
        sinks_grad = None
        if context.needs_input_grad[3]:
            shares = (sinks.float()[:, None] - normalisers).exp()
            sinks_grad = -(shares * (upstream.float() * output).sum(-1).T).sum(1).to(sinks.dtype)
        return *context.calls.backward(upstream, query, key, value, output, normalisers), sinks_grad, None


@dataclass(frozen=True)
class _TreeCalls:
    """The calls in which each token sees all that comes before it."""

    kernel: ModuleType
    segments: Spans
    prefixes: Prefixes | None

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, normalisers = self.kernel.forward(query, key, value, self.segments)
        if self.prefixes is None:
            return output, normalisers
        shared, shared_normalisers = self.kernel.forward(
            query, *_select(key, value, self.prefixes.places), self.prefixes.spans
        )
        return _merge(output, normalisers, shared, shared_normalisers, self.prefixes.has_prefix)

    def backward(self, upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, *results: Tensor) -> Gradients:
        query_grad, key_grad, value_grad = self.kernel.backward(upstream, query, key, value, *results, self.segments)
        if prefixes := self.prefixes:
            shared = self.kernel.backward(
                upstream, query, *_select(key, value, prefixes.places), *results, prefixes.spans
            )
            query_grad += shared[0]
            key_grad.index_add_(0, prefixes.places, shared[1])
            value_grad.index_add_(0, prefixes.places, shared[2])
        return query_grad, key_grad, value_grad


@dataclass(frozen=True)
class _WindowCalls:
    """The calls under a sliding window."""

    kernel: ModuleType
    windows: Windows

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, normalisers = self.kernel.forward(query, *_select(key, value, self.windows.places), self.windows.spans)
        return output, normalisers

    def backward(self, upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, *results: Tensor) -> Gradients:
        places = self.windows.places
        query_grad, key_grad, value_grad = self.kernel.backward(
            upstream, query, *_select(key, value, places), *results, self.windows.spans
        )
        if places is None:
            return query_grad, key_grad, value_grad
        return query_grad, _sum_copies(key_grad, places, key), _sum_copies(value_grad, places, value)


def _calls(layout: PackLayout, kernel: ModuleType, window: int | None) -> _TreeCalls | _WindowCalls:
    device = layout.cos.device
    if window:
        return _WindowCalls(kernel, window_spans(layout.segments, window, device))
    return _TreeCalls(kernel, segment_spans(layout.segments, device), prefix_spans(layout.segments, device))


def _select(key: Tensor, value: Tensor, places: Tensor | None) -> tuple[Tensor, Tensor]:
    return (key, value) if places is None else (key.index_select(0, places), value.index_select(0, places))


def _sum_copies(copies: Tensor, places: Tensor, like: Tensor) -> Tensor:
    """Adds in float32, because each reply has a copy of its prompt's end, and a GPU rounds after each addition."""
    return torch.zeros_like(like, dtype=torch.float32).index_add_(0, places, copies.float()).to(like.dtype)


def _merge(
    own: Tensor, own_normalisers: Tensor, shared: Tensor, shared_normalisers: Tensor, has_prefix: Tensor
) -> tuple[Tensor, Tensor]:
    tokens, heads, head_size = own.shape
    output = own.new_empty(own.shape)
    normalisers = own_normalisers.new_empty(heads, tokens)
    if own_normalisers.shape != normalisers.shape:
        raise RuntimeError(f"Flash attention's log-sum-exp has the unknown shape {list(own_normalisers.shape)}.")
    inputs = [tensor.contiguous() for tensor in (own, own_normalisers, shared, shared_normalisers, has_prefix)]
    columns = triton.next_power_of_2(head_size)
    block_rows = _BLOCK // columns
    grid = (triton.cdiv(tokens, block_rows), heads)
    shape = {"HEADS": heads, "HEAD_SIZE": head_size, "ROWS": block_rows, "COLUMNS": columns}
    launcher.launch(merge_attention, grid, *inputs, output, normalisers, tokens, **shape, num_warps=8)
    return output, normalisers


@triton.jit(do_not_specialize=["tokens"])
def merge_attention(
    own: tl.tensor,
    own_normalisers: tl.tensor,
    shared: tl.tensor,
    shared_normalisers: tl.tensor,
    has_prefix: tl.tensor,
    output: tl.tensor,
    normalisers: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Weighs two outputs by their softmax's totals. For a token without a prefix, it does not read the second."""
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    head = tl.program_id(1).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    exists = token < tokens
    merges = tl.load(has_prefix + token, exists, 0) != 0
    normaliser_at = head * tokens + token
    own_normaliser = tl.load(own_normalisers + normaliser_at, exists, 0.0)
    shared_normaliser = tl.load(shared_normalisers + normaliser_at, merges, -float("inf"))
    highest = tl.maximum(own_normaliser, shared_normaliser)
    own_total = tl.exp(own_normaliser - highest)
    shared_total = tl.exp(shared_normaliser - highest)
    total = own_total + shared_total
    tl.store(normalisers + normaliser_at, highest + tl.log(total), exists)
    at = (token * HEADS + head) * HEAD_SIZE + column
    own_part = tl.load(own + at, exists & (column < HEAD_SIZE), 0.0).to(tl.float32) * (own_total / total)
    shared_part = tl.load(shared + at, merges & (column < HEAD_SIZE), 0.0).to(tl.float32) * (shared_total / total)
    tl.store(output + at, own_part + shared_part, exists & (column < HEAD_SIZE))
