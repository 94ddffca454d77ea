"""The ways of calling torch that the trainer and the embedded generator have in common."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


def without_cudnn_attention() -> AbstractContextManager[Any]:
    """Keeps SDPA from cuDNN, which torch prefers from Hopper on. It builds a plan for each new shape."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def plain_scans() -> AbstractContextManager[Any]:
    """Keeps transformers' recurrent layers on their own code, as it does while a model is exported.

    They would use flash-linear-attention wherever it is installed. That rounds in float32 too, and tunes for minutes.
    """
    return patch("transformers.integrations.hub_kernels.is_torchdynamo_exporting", lambda: True)


def logits_of(hidden: Tensor, weight: Tensor, *, in_float32: bool) -> Tensor:
    """Multiplies [tokens, hidden size] by the output layer. `in_float32` leaves the products' sums unrounded."""
    if not in_float32 or hidden.dtype == torch.float32:
        return hidden @ weight.T
    if hidden.is_cuda:
        return torch.mm(hidden, weight.T, out_dtype=torch.float32)
    return hidden.float() @ weight.float().T
