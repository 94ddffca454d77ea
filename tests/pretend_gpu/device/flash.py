"""FlashAttention's variable-length kernels, as plain float32 arithmetic on a CPU, with the real ones' limits."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor


@contextmanager
def flash_attention() -> Iterator[None]:
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        patch("torch.nn.attention.varlen._should_use_cudnn", lambda _: False),
    ):
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    max_queries: int,
    max_keys: int,
    dropout: float,
    causal: bool,
    return_debug_mask: bool,
    **options: Any,
) -> tuple[Tensor, ...]:
    """Takes [tokens, heads, head size]. Returns the output, and the log-sum-exp as [heads, tokens]."""
    _check_inputs(query, key, value, dropout, options)
    output = torch.full_like(query, torch.nan)  # The kernel does not write rows that are outside all sequences.
    log_sum_exp = torch.full((query.shape[1], len(query)), torch.nan)
    for rows, columns in _sequences(query, key, query_offsets, key_offsets, max_queries, max_keys):
        scores = _scores(query[rows], key[columns], causal, options)
        totals = scores.logsumexp(-1)
        totals.masked_fill_(totals == -torch.inf, torch.inf)  # This is the kernel's mark for a row with no keys.
        log_sum_exp[:, rows] = totals
        output[rows] = ((scores - totals[..., None]).exp() @ _by_head(value[columns], query)).transpose(0, 1)
    random_state = torch.zeros(2, dtype=torch.uint64)
    return output, log_sum_exp, random_state, torch.zeros((), dtype=torch.uint64), query.new_empty(0)


def backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    max_queries: int,
    max_keys: int,
    dropout: float,
    causal: bool,
    *random_state: Tensor,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Like the kernel, it trusts the output and the log-sum-exp that it is given."""
    _check_inputs(query, key, value, dropout, options)
    _require(gradient.dtype == output.dtype == query.dtype, "query, out and dout must have the same dtype")
    _require(log_sum_exp.dtype == torch.float32, "softmax_lse must have dtype float32")
    _require(log_sum_exp.shape == (query.shape[1], len(query)), "softmax_lse must have shape (num_heads, total_q)")
    query_grad, key_grad, value_grad = (torch.full_like(tensor, torch.nan) for tensor in (query, key, value))
    for rows, columns in _sequences(query, key, query_offsets, key_offsets, max_queries, max_keys):
        weights = (_scores(query[rows], key[columns], causal, options) - log_sum_exp[:, rows, None]).exp()
        upstream = _by_head(gradient[rows], query)
        mean = (upstream * _by_head(output[rows], query)).sum(-1, keepdim=True)
        score_grad = weights * (upstream @ _by_head(value[columns], query).mT - mean) * _scale(query, options)
        query_grad[rows] = (score_grad @ _by_head(key[columns], query)).transpose(0, 1)
        key_grad[columns] = _sum_groups(score_grad.mT @ _by_head(query[rows], query), key)
        value_grad[columns] = _sum_groups(weights.mT @ upstream, key)
    return query_grad, key_grad, value_grad


def _scores(query: Tensor, key: Tensor, causal: bool, options: dict[str, Any]) -> Tensor:
    """Returns [heads, queries, keys]. A causal mask and a window are aligned at the bottom right."""
    scores = _by_head(query, query) @ _by_head(key, query).mT * _scale(query, options)
    if not (causal or options.get("window_size_right") == 0):
        return scores
    visible = torch.ones(len(query), len(key), dtype=torch.bool).tril(len(key) - len(query))
    if options.get("window_size_left") not in (None, -1):
        visible = visible.triu(len(key) - len(query) - options["window_size_left"])
    return scores.masked_fill(~visible, -torch.inf)


def _scale(query: Tensor, options: dict[str, Any]) -> float:
    return options.get("scale") or query.shape[-1] ** -0.5


def _by_head(tensor: Tensor, query: Tensor) -> Tensor:
    """Returns [query heads, tokens, head size] in float32."""
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], dim=1).transpose(0, 1)


def _sum_groups(by_head: Tensor, key: Tensor) -> Tensor:
    return by_head.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)


def _sequences(
    query: Tensor, key: Tensor, query_offsets: Tensor, key_offsets: Tensor, max_queries: int, max_keys: int
) -> Iterator[tuple[slice, slice]]:
    return zip(_slices(query_offsets, len(query), max_queries), _slices(key_offsets, len(key), max_keys), strict=True)


def _slices(offsets: Tensor, tokens: int, longest: int) -> list[slice]:
    _require(offsets.dtype == torch.int32, "cu_seqlens must have dtype int32")
    _require(offsets.is_contiguous(), "cu_seqlens must be contiguous")
    bounds = list(pairwise(offsets.tolist()))
    _require(all(0 <= start <= stop <= tokens for start, stop in bounds), "cu_seqlens points outside the tensor")
    _require(all(stop - start <= longest for start, stop in bounds), "a sequence is longer than max_seqlen")
    return [slice(start, stop) for start, stop in bounds]


def _check_inputs(query: Tensor, key: Tensor, value: Tensor, dropout: float, options: dict[str, Any]) -> None:
    _require(query.dtype in (torch.bfloat16, torch.float16), "FlashAttention only support fp16 and bf16 data type")
    _require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    _require(query.stride(-1) == key.stride(-1) == value.stride(-1) == 1, "Input must have contiguous last dimension")
    _require(query.shape[-1] % 8 == 0 and query.shape[-1] <= 256, "head_size must be a multiple of 8, at most 256")
    _require(query.shape[-2] % key.shape[-2] == 0, "Number of heads in key/value must divide number of heads in query")
    sees_ahead = options.get("window_size_right") not in (None, -1, 0)
    if query.dim() != 3 or dropout or sees_ahead or any(map(torch.is_tensor, options.values())):
        raise NotImplementedError("The pretend GPU has only the plain variable-length form of FlashAttention.")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise RuntimeError(message)
