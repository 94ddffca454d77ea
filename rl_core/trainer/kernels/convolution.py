"""Applies a recurrent layer's causal filter and SiLU in place in the pack. Each token looks up the tokens before it.

The plain path copies each segment behind its history, and transposes the pack twice.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from rl_core.trainer.kernels import launcher
from rl_core.trainer.layout import PackLayout

_TOKENS = 32
_COLUMNS = 128


@dataclass(frozen=True)
class _History:
    places: Tensor
    """The token that each tap of each token reads, or -1 before the start of a sequence: [tokens, taps]."""
    far_readers: Tensor
    """The token and the tap of each read that jumps to another part of the pack, where a segment's prefix ends."""
    far_taps: Tensor
    far_places: Tensor
    """The tokens that those reads reach, each once."""
    far_numbers: Tensor
    """For each such read, its token's index in `far_places`."""


def convolve(inputs: Tensor, taps: Tensor, bias: Tensor | None, layout: PackLayout) -> Tensor:
    history = layout.derived(_history, taps.shape[-1])
    output: Tensor = _Convolution.apply(inputs.contiguous(), taps.squeeze(1).T.contiguous(), bias, history)
    return output


def _history(layout: PackLayout, width: int) -> _History:
    nothing = np.full(width - 1, -1)
    stretches = [np.concatenate([nothing, segment.visible])[segment.prefix_length :] for segment in layout.segments]
    places = np.concatenate([sliding_window_view(stretch, width) for stretch in stretches])
    adjacent = np.arange(len(places))[:, None] + np.arange(1 - width, 1)
    readers, taps = np.nonzero((places >= 0) & (places != adjacent))
    reached, numbers = np.unique(places[readers, taps], return_inverse=True)
    return _History(*(layout.tensor(indices.copy()) for indices in (places, readers, taps, reached, numbers)))


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, taps: Tensor, bias: Tensor | None, history: _History) -> Tensor:
        """`taps` is [taps, channels]."""
        context.save_for_backward(inputs, taps, bias)
        context.history = history
        output = torch.empty_like(inputs)
        _launch(convolution_forward, inputs, taps, history.places, bias, output)
        return output

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        inputs, taps, bias = context.saved_tensors
        history = context.history
        filtered_grad = torch.empty_like(inputs)
        shares = inputs.new_empty(triton.cdiv(len(inputs), _TOKENS), len(taps) + 1, taps.shape[1], dtype=torch.float32)
        _launch(convolution_backward, inputs, taps, history.places, bias, upstream.contiguous(), filtered_grad, shares)
        inputs_grad = torch.empty_like(inputs)
        _launch(convolution_transposed, filtered_grad, taps, history.places, inputs_grad)
        if len(history.far_places):
            far = filtered_grad.index_select(0, history.far_readers).float() * taps.index_select(0, history.far_taps)
            totals = inputs_grad.index_select(0, history.far_places).float().index_add_(0, history.far_numbers, far)
            inputs_grad.index_copy_(0, history.far_places, totals.to(inputs.dtype))
        sums = shares.sum(0).to(taps.dtype)
        return inputs_grad, sums[:-1], None if bias is None else sums[-1], None


def _launch(kernel: Any, rows: Tensor, taps: Tensor, *tensors: Tensor | None) -> None:
    tokens, channels = rows.shape
    grid = (triton.cdiv(tokens, _TOKENS), triton.cdiv(channels, _COLUMNS))
    shape = {"TAPS": len(taps), "CHANNELS": channels, "TOKENS": _TOKENS, "COLUMNS": _COLUMNS}
    launcher.launch(kernel, grid, rows, taps, *tensors, tokens, **shape, num_warps=8)


@triton.jit(do_not_specialize=["tokens"])
def convolution_forward(
    inputs: tl.tensor,
    taps: tl.tensor,
    places: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    filtered = tl.zeros((TOKENS, COLUMNS), tl.float32)
    if bias is not None:
        filtered += tl.load(bias + column, column < CHANNELS, 0.0).to(tl.float32)
    for tap in tl.static_range(TAPS):
        place = tl.load(places + token * TAPS + tap, token < tokens, -1)
        read = tl.load(inputs + place * CHANNELS + column, (place >= 0) & (column < CHANNELS), 0.0).to(tl.float32)
        filtered += read * tl.load(taps + tap * CHANNELS + column, column < CHANNELS, 0.0).to(tl.float32)
    inside = (token < tokens) & (column < CHANNELS)
    tl.store(output + token * CHANNELS + column, filtered * tl.sigmoid(filtered), inside)


@triton.jit(do_not_specialize=["tokens"])
def convolution_backward(
    inputs: tl.tensor,
    taps: tl.tensor,
    places: tl.tensor,
    bias: tl.tensor,
    upstream: tl.tensor,
    filtered_grad: tl.tensor,
    shares: tl.tensor,
    tokens: tl.tensor,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes the gradient before SiLU, and this program's shares of the gradients of each tap and of the bias."""
    program = tl.program_id(0).to(tl.int64)
    token = program * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    filtered = tl.zeros((TOKENS, COLUMNS), tl.float32)
    if bias is not None:
        filtered += tl.load(bias + column, column < CHANNELS, 0.0).to(tl.float32)
    for tap in tl.static_range(TAPS):
        place = tl.load(places + token * TAPS + tap, token < tokens, -1)
        read = tl.load(inputs + place * CHANNELS + column, (place >= 0) & (column < CHANNELS), 0.0).to(tl.float32)
        filtered += read * tl.load(taps + tap * CHANNELS + column, column < CHANNELS, 0.0).to(tl.float32)
    inside = (token < tokens) & (column < CHANNELS)
    sigmoid = tl.sigmoid(filtered)
    grad = tl.load(upstream + token * CHANNELS + column, inside, 0.0).to(tl.float32)
    grad *= sigmoid * (1 + filtered * (1 - sigmoid))
    tl.store(filtered_grad + token * CHANNELS + column, grad, inside)
    share_at = program * (TAPS + 1) * CHANNELS + column
    for tap in tl.static_range(TAPS):
        place = tl.load(places + token * TAPS + tap, token < tokens, -1)
        read = tl.load(inputs + place * CHANNELS + column, (place >= 0) & (column < CHANNELS), 0.0).to(tl.float32)
        tl.store(shares + share_at + tap * CHANNELS, tl.sum(grad * read, 0)[None, :], column < CHANNELS)
    tl.store(shares + share_at + TAPS * CHANNELS, tl.sum(grad, 0)[None, :], column < CHANNELS)


@triton.jit(do_not_specialize=["tokens"])
def convolution_transposed(
    filtered_grad: tl.tensor,
    taps: tl.tensor,
    places: tl.tensor,
    inputs_grad: tl.tensor,
    tokens: tl.tensor,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums for each token the gradients of those next tokens in the pack that read it."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for tap in tl.static_range(TAPS):
        reader = token + (TAPS - 1 - tap)
        reads = tl.load(places + reader * TAPS + tap, reader < tokens, -1) == token
        grad = tl.load(filtered_grad + reader * CHANNELS + column, reads & (column < CHANNELS), 0.0).to(tl.float32)
        total += grad * tl.load(taps + tap * CHANNELS + column, column < CHANNELS, 0.0).to(tl.float32)
    tl.store(inputs_grad + token * CHANNELS + column, total, (token < tokens) & (column < CHANNELS))
