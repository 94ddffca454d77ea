"""Calls torch's flash attention, which is FlashAttention 2, over spans of [tokens, heads, head size], without autograd.

It uses the operators under `varlen_attn`, whose backward pass cannot be given another output and log-sum-exp.
Torch has no variable-length operator for a CPU, so there it calls the fixed-length one for each span.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from rl_core.trainer.kernels.attention.spans import Spans

_ATEN = torch.ops.aten


def forward(query: Tensor, key: Tensor, value: Tensor, spans: Spans) -> tuple[Tensor, Tensor]:
    """Returns the output, and the scores' log-sum-exp as [heads, tokens]. A query without keys gets 0 and +inf."""
    if not query.is_cuda:
        return forward_on_cpu(query, key, value, spans)
    output, normalisers, *_ = _ATEN._flash_attention_forward(
        query, key, value, *_options(spans), False, **_window(spans)
    )
    return output, normalisers


def backward(
    upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, normalisers: Tensor, spans: Spans
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns these keys' part of the gradients, given the output and the log-sum-exp over all keys of each query."""
    tensors = (upstream, query, key, value, output, normalisers)
    if not query.is_cuda:
        return backward_on_cpu(*tensors, spans)
    no_dropout_state = (query.new_zeros(2, dtype=torch.uint64), query.new_empty(0))
    query_grad, key_grad, value_grad = _ATEN._flash_attention_backward(
        *tensors, *_options(spans), *no_dropout_state, **_window(spans)
    )
    return query_grad, key_grad, value_grad


def _options(spans: Spans) -> tuple[Tensor, Tensor, int, int, float, bool]:
    dropout = 0.0
    return spans.query_offsets, spans.key_offsets, spans.most_queries, spans.most_keys, dropout, spans.causal


def _window(spans: Spans) -> dict[str, int]:
    return {} if spans.earlier_keys is None else {"window_size_left": spans.earlier_keys, "window_size_right": 0}


def forward_on_cpu(query: Tensor, key: Tensor, value: Tensor, spans: Spans) -> tuple[Tensor, Tensor]:
    output = query.new_zeros(query.shape)
    normalisers = query.new_full((query.shape[1], len(query)), torch.inf, dtype=torch.float32)
    for queries, keys in _spans_with_keys(spans):
        inputs = map(_as_batch, (query[queries], key[keys], value[keys]))
        mask = _mask_on_cpu(query[queries], key[keys], spans)
        part, part_normalisers = _ATEN._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.0, False, attn_mask=mask)
        _as_batch(output[queries]).copy_(part)
        normalisers[:, queries] = part_normalisers[0]
    return output, normalisers


def backward_on_cpu(
    upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, normalisers: Tensor, spans: Spans
) -> tuple[Tensor, Tensor, Tensor]:
    query_grad, key_grad, value_grad = map(torch.zeros_like, (query, key, value))
    for queries, keys in _spans_with_keys(spans):
        inputs = map(_as_batch, (upstream[queries], query[queries], key[keys], value[keys], output[queries]))
        parts = _ATEN._scaled_dot_product_flash_attention_for_cpu_backward(
            *inputs, normalisers[None, :, queries], 0.0, False, attn_mask=_mask_on_cpu(query[queries], key[keys], spans)
        )
        for grad, part in zip((query_grad[queries], key_grad[keys], value_grad[keys]), parts, strict=True):
            _as_batch(grad).copy_(part)
    return query_grad, key_grad, value_grad


def _mask_on_cpu(query: Tensor, key: Tensor, spans: Spans) -> Tensor | None:
    if not spans.causal:
        return None
    distance = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    farthest = len(key) if spans.earlier_keys is None else spans.earlier_keys
    return query.new_zeros(distance.shape).masked_fill_((distance < 0) | (distance > farthest), -torch.inf)


def _spans_with_keys(spans: Spans) -> Iterator[tuple[slice, slice]]:
    for queries, keys in zip(pairwise(spans.query_offsets.tolist()), pairwise(spans.key_offsets.tolist()), strict=True):
        if keys[0] < keys[1]:
            yield slice(*queries), slice(*keys)


def _as_batch(heads: Tensor) -> Tensor:
    return heads.transpose(0, 1)[None]
