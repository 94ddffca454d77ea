"""Calls FlashAttention 4, which comes with vLLM. `forward` and `backward` do what those of `flash2.py` do.

It uses the functions under `flash_attn_varlen_func`, whose backward pass cannot be given another output either.
"""

from importlib import import_module
from typing import Any

from torch import Tensor

from rl_core.trainer.kernels.attention.spans import Spans

INTERFACE = "vllm.vllm_flash_attn.cute.interface"


def forward(query: Tensor, key: Tensor, value: Tensor, spans: Spans) -> tuple[Tensor, Tensor]:
    attend = import_module(INTERFACE)._flash_attn_fwd
    output, normalisers, *_ = attend(query, key, value, return_lse=True, **_options(spans))
    return output, normalisers


def backward(
    upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, normalisers: Tensor, spans: Spans
) -> tuple[Tensor, Tensor, Tensor]:
    differentiate = import_module(INTERFACE)._flash_attn_bwd
    query_grad, key_grad, value_grad = differentiate(
        query, key, value, output, upstream, normalisers, **_options(spans)
    )
    return query_grad, key_grad, value_grad


def _options(spans: Spans) -> dict[str, Any]:
    return {
        "cu_seqlens_q": spans.query_offsets,
        "cu_seqlens_k": spans.key_offsets,
        "max_seqlen_q": spans.most_queries,
        "max_seqlen_k": spans.most_keys,
        "causal": spans.causal,
        "window_size_left": spans.earlier_keys,
    }
