"""Draws a token for each row from that row's own random numbers, so that batching cannot change a sample."""

import math

import torch
from torch import Tensor


def sample_tokens(logits: Tensor, temperatures: Tensor, chances: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the tokens, and their logprobs after temperature. `chances` holds two uniform numbers a row.

    The first picks a block of the vocabulary and the second a token in it, which spares a running sum over all.
    """
    count, vocabulary = logits.shape
    size = math.isqrt(vocabulary) + 1
    scaled = logits.new_empty(count, size * size, dtype=torch.float32)
    scaled[:, :vocabulary], scaled[:, vocabulary:] = logits, -torch.inf
    greedy = temperatures == 0
    if (temperatures != 1).any():
        scaled /= temperatures.masked_fill(greedy, 1)[:, None]
    weights = scaled.sub_(scaled.amax(1, keepdim=True)).exp_().view(count, size, size)
    blocks, rows = weights.sum(2), torch.arange(count, device=logits.device)
    block = _pick(blocks, chances[:, 0])
    tokens = (block * size + _pick(weights[rows, block], chances[:, 1])).clamp_(max=vocabulary - 1)
    if greedy.any():
        tokens = torch.where(greedy, logits.argmax(1), tokens)
    return tokens, (weights.flatten(1)[rows, tokens] / blocks.sum(1)).log()


def _pick(weights: Tensor, chances: Tensor) -> Tensor:
    running = weights.double().cumsum(1)
    chosen = torch.searchsorted(running, chances[:, None] * running[:, -1:], right=True)
    return chosen[:, 0].clamp_(max=weights.shape[1] - 1)  # NaN weights land past the end; a gate catches their logprob
