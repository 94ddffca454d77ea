"""Computes a pack's attention in two flash calls, one over the segments and one over their prefixes, and merges them.

Flash attention gives its log-sum-exp no gradient, so autograd would differentiate the merge wrongly. The backward
pass here gives both calls the merged output and log-sum-exp. Each then returns its keys' exact part of the gradient.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rl_core.trainer.kernels import flash, launcher
from rl_core.trainer.kernels.spans import Prefixes, Spans, prefix_spans, segment_spans
from rl_core.trainer.layout import PackLayout

_BLOCK = 4096


def attend(query: Tensor, key: Tensor, value: Tensor, layout: PackLayout) -> Tensor:
    """Takes and returns [tokens, heads, head size]."""
    output: Tensor = _Attention.apply(query.contiguous(), key.contiguous(), value.contiguous(), *layout.derived(_spans))
    return output


def _spans(layout: PackLayout) -> tuple[Spans, Prefixes | None]:
    return segment_spans(layout.segments, layout.cos.device), prefix_spans(layout.segments, layout.cos.device)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, segments: Spans, prefixes: Prefixes | None
    ) -> Tensor:
        output, normalisers = flash.forward(query, key, value, segments)
        if prefixes:
            shared = flash.forward(query, *_copy_prefixes(key, value, prefixes), prefixes.spans)
            output, normalisers = _merge(output, normalisers, *shared, prefixes.has_prefix)
        context.save_for_backward(query, key, value, output, normalisers)
        context.spans = (segments, prefixes)
        return output

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value, output, normalisers = context.saved_tensors
        segments, prefixes = context.spans
        upstream = upstream.contiguous()
        query_grad, key_grad, value_grad = flash.backward(upstream, query, key, value, output, normalisers, segments)
        if prefixes:
            shared_key, shared_value = _copy_prefixes(key, value, prefixes)
            shared = flash.backward(upstream, query, shared_key, shared_value, output, normalisers, prefixes.spans)
            query_grad += shared[0]
            key_grad.index_add_(0, prefixes.places, shared[1])
            value_grad.index_add_(0, prefixes.places, shared[2])
        return query_grad, key_grad, value_grad, None, None


def _copy_prefixes(key: Tensor, value: Tensor, prefixes: Prefixes) -> tuple[Tensor, Tensor]:
    return key.index_select(0, prefixes.places), value.index_select(0, prefixes.places)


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
