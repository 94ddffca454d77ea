"""Computes attention over a pack. Each token sees its segment's prefix, and its segment's tokens up to itself.

The cost follows what each token can see. The plain path, which is here, pads blocks of similar size into a few batches.
The fused one is in `kernels/attention/`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from rl_core.model.operators import without_cudnn_attention
from rl_core.samples.sample import Ints
from rl_core.trainer.layout import PackLayout

_PLAIN_PRODUCT_KEYS = 1024
"""Plain matrix products keep every score for the backward pass, so sequences with more keys than this use SDPA."""
_PADDING_FACTOR = 1.3
_PADDING_FREE = 8192
"""A bucket may hold `_PADDING_FACTOR` times its real query-key pairs, plus `_PADDING_FREE` more."""
_WINDOW_BLOCK = 128
"""Under a sliding window, a block has this many queries, or as many as the window has keys."""
_SINK_WIDTH = 8
"""A sink needs one more entry in each head, and CUDA's kernels want a multiple of this."""


@dataclass(frozen=True)
class _Block:
    """Consecutive tokens of a segment, and all that they can see."""

    queries: range
    keys: Ints
    """Places in the pack. The last ones are the queries' own."""


@dataclass(frozen=True)
class _Bucket:
    """Blocks of similar size, padded into one batch.

    Padding repeats a block's own last token, so that not even a NaN can pass between segments.
    """

    queries: Tensor
    """Indices into the pack: [blocks, queries]."""
    keys: Tensor
    """Indices into the pack: [blocks, keys]."""
    bias: Tensor | None
    """The mask to add: [blocks, 1, queries, keys]. It is None for long blocks that are plainly causal."""


def attend_padded(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: PackLayout,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Takes and returns [tokens, heads, head size].

    A token sees at most `window` tokens, itself included. `sinks` has a further score for each head, without a value.
    """
    head_size = value.shape[-1]
    if sinks is not None:
        query, key, value = _with_sink_token(query, key, value, sinks)
    buckets, output_indices = layout.derived(_buckets, window, sinks is not None)
    output = torch.cat([_attend(query, key, value, bucket) for bucket in buckets]).index_select(0, output_indices)
    return output if sinks is None else output[..., :head_size]


def _with_sink_token(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Appends a key that gives each query its head's sink as a score, so that any attention kernel can serve."""
    size = query.shape[-1]
    wider = size + _SINK_WIDTH
    carried = pad(sinks[:, None] * math.sqrt(wider), (0, _SINK_WIDTH - 1)).expand(len(query), -1, -1)
    query = torch.cat([query * math.sqrt(wider / size), carried], -1)
    key, value = (pad(heads, (0, _SINK_WIDTH, 0, 0, 0, 1)) for heads in (key, value))
    key[-1, :, size].fill_(1)
    return query, key, value


def _buckets(layout: PackLayout, window: int | None, has_sink: bool) -> tuple[list[_Bucket], Tensor]:
    """Returns the buckets, and the index of each token of the pack in their concatenated outputs."""
    buckets = []
    output_indices = np.empty(len(layout.cos), dtype=np.int64)
    offset = 0
    for blocks in _group_by_size(list(_blocks(layout, window, has_sink))):
        num_queries, num_keys = _padded_shape(blocks)
        queries = []
        keys = []
        for block in blocks:
            own = block.queries
            output_indices[own.start : own.stop] = offset + np.arange(len(own))
            offset += num_queries
            queries.append(np.arange(own.start, own.start + num_queries).clip(max=own[-1]))
            keys.append(block.keys.take(np.arange(num_keys), mode="clip"))
        bias = _bias(layout, blocks, window, has_sink)
        buckets.append(_Bucket(layout.tensor(np.stack(queries)), layout.tensor(np.stack(keys)), bias))
    return buckets, layout.tensor(output_indices)


def _blocks(layout: PackLayout, window: int | None, has_sink: bool) -> Iterator[_Block]:
    """Yields each segment whole, or under a window in pieces, each with only the keys that it needs."""
    sink = np.full(int(has_sink), len(layout.cos))
    for segment in layout.segments:
        visible = segment.visible
        size = max(window, _WINDOW_BLOCK) if window else len(segment.own)
        for start in range(0, len(segment.own), size):
            queries = segment.own[start : start + size]
            position = segment.prefix_length + start
            first_key = max(0, position - window + 1) if window else 0
            yield _Block(queries, np.concatenate([sink, visible[first_key : position + len(queries)]]))


def _bias(layout: PackLayout, blocks: Sequence[_Block], window: int | None, has_sink: bool) -> Tensor | None:
    num_queries, num_keys = _padded_shape(blocks)
    if num_keys > _PLAIN_PRODUCT_KEYS and all(len(block.keys) == len(block.queries) for block in blocks):
        return None
    own_keys = [
        (np.arange(num_queries) + len(block.keys) - len(block.queries)).clip(max=len(block.keys) - 1)
        for block in blocks
    ]
    own_key = layout.tensor(own_keys)[:, None, :, None]
    key = layout.tensor(np.arange(num_keys))
    masked = key > own_key
    if window:
        masked |= (key <= own_key - window) & (key >= int(has_sink))
    return torch.zeros_like(masked, dtype=layout.cos.dtype).masked_fill_(masked, -torch.inf)


def _attend(query: Tensor, key: Tensor, value: Tensor, bucket: _Bucket) -> Tensor:
    """Attends within one bucket, and returns [blocks × queries, heads, head size], padding included."""
    query = _gather(query, bucket.queries)
    key = _gather(key, bucket.keys)
    value = _gather(value, bucket.keys)
    if query.is_cuda:
        # With a mask and fewer key heads than query heads, CUDA's SDPA would keep every score.
        key, value = (heads.repeat_interleave(query.shape[1] // heads.shape[1], dim=1) for heads in (key, value))
        with without_cudnn_attention():
            output = scaled_dot_product_attention(query, key, value, bucket.bias, is_causal=bucket.bias is None)
    elif query.dtype == torch.bfloat16 and bucket.bias is not None and key.shape[2] <= _PLAIN_PRODUCT_KEYS:
        # The CPU's SDPA gains nothing from bf16, and its matrix products do.
        output = _attend_by_products(query, key, value, bucket.bias)
    else:
        output = scaled_dot_product_attention(
            query, key, value, bucket.bias, is_causal=bucket.bias is None, enable_gqa=True
        )
    return output.transpose(1, 2).flatten(0, 1)


def _gather(heads: Tensor, indices: Tensor) -> Tensor:
    """Selects [blocks, length] tokens from [tokens, heads, head size], as [blocks, heads, length, head size]."""
    selected = heads.index_select(0, indices.flatten())
    return torch.unflatten(selected, 0, indices.shape).transpose(1, 2)


def _attend_by_products(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    """Computes attention with plain matrix products, over [blocks, heads, length, head size]."""
    num_blocks, num_heads, num_queries, head_size = query.shape
    key_heads = key.shape[1]
    # Query heads that share a key head are folded into the query dimension.
    folded = (query * head_size**-0.5).reshape(num_blocks, key_heads, -1, head_size)
    scores = (folded @ key.mT).view(num_blocks, num_heads, num_queries, -1) + bias
    probabilities = scores.softmax(-1).view(*folded.shape[:3], -1)
    output: Tensor = probabilities @ value
    return output.view(query.shape)


def _group_by_size(blocks: Sequence[_Block]) -> Iterator[list[_Block]]:
    """Groups blocks, longest first, and starts a new group whenever one would need too much padding."""
    longest_first = sorted(blocks, key=lambda block: (len(block.queries), len(block.keys)), reverse=True)
    group: list[_Block] = []
    real_pairs = 0
    for block in longest_first:
        block_pairs = len(block.queries) * len(block.keys)
        num_queries, num_keys = _padded_shape([*group, block])
        padded_pairs = (len(group) + 1) * num_queries * num_keys
        allowed_pairs = _PADDING_FACTOR * (real_pairs + block_pairs) + _PADDING_FREE
        if group and padded_pairs > allowed_pairs:
            yield group
            group = []
            real_pairs = 0
        group.append(block)
        real_pairs += block_pairs
    yield group


def _padded_shape(blocks: Sequence[_Block]) -> tuple[int, int]:
    """Returns the number of queries and the number of keys to which these blocks are padded."""
    return max(len(block.queries) for block in blocks), max(len(block.keys) for block in blocks)
