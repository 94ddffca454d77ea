"""Draws a token for each row from that row's own random numbers, so that batching cannot change a sample."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rl_core.algorithm.truncation import Truncation
from rl_core.samples.arrays import NO_TOKEN

_LARGEST_REPORTED_SET = 64


def truncate(logits: Tensor, temperatures: Tensor, truncations: Sequence[Truncation]) -> Tensor:
    """Gives minus infinity to each token that its row's top-k and top-p leave out."""
    scaled = logits.float() / temperatures.masked_fill(temperatures == 0, 1)[:, None]
    lowest_kept = scaled.new_full((len(scaled), 1), -torch.inf)
    for truncation in filter(None, set(truncations)):
        rows = [row for row, own in enumerate(truncations) if own == truncation]
        lowest_kept[rows] = truncation.lowest_kept(scaled[rows])
    return logits.masked_fill(scaled < lowest_kept, -torch.inf)


def kept_tokens(truncated_logits: Tensor) -> Tensor:
    """Returns each row's entry of the array `KEPT_TOKENS`."""
    logits, tokens = truncated_logits.topk(min(_LARGEST_REPORTED_SET + 1, truncated_logits.shape[1]))
    is_kept = logits > -torch.inf
    is_too_large = is_kept[:, -1:]
    return tokens.where(is_kept & ~is_too_large, NO_TOKEN)[:, :-1].int()


def sample_tokens(logits: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Samples a token for each row, and returns the tokens and their logprobs after temperature.

    `logits` is [rows, vocabulary], and `uniforms` is [rows, 2] of uniform random numbers. The first number picks a
    block of the vocabulary and the second a token in it, which avoids a running sum over the whole vocabulary.
    A temperature of 0 picks the likeliest token.
    """
    count, vocabulary = logits.shape
    block_size = math.isqrt(vocabulary) + 1
    scaled = logits.new_empty(count, block_size * block_size, dtype=torch.float32)
    scaled[:, :vocabulary] = logits
    scaled[:, vocabulary:] = -torch.inf
    greedy = temperatures == 0
    if (temperatures != 1).any():
        scaled /= temperatures.masked_fill(greedy, 1)[:, None]
    scaled -= scaled.amax(1, keepdim=True)
    weights = scaled.exp_().view(count, block_size, block_size)  # [rows, blocks, tokens of a block]
    block_weights = weights.sum(2)
    rows = torch.arange(count, device=logits.device)
    block = _draw_index(block_weights, uniforms[:, 0])
    offset = _draw_index(weights[rows, block], uniforms[:, 1])
    tokens = (block * block_size + offset).clamp_(max=vocabulary - 1)
    if greedy.any():
        tokens = torch.where(greedy, logits.argmax(1), tokens)
    probabilities = weights.flatten(1)[rows, tokens] / block_weights.sum(1)
    return tokens, probabilities.log()


def _draw_index(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Draws a column for each row of `weights`, with a probability in proportion to its weight."""
    cumulative = weights.double().cumsum(1)
    chosen = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    # NaN weights give an index past the end. Their logprob is NaN too, so a gate masks the sample.
    return chosen[:, 0].clamp_(max=weights.shape[1] - 1)
