"""Computes attention over a pack. Each token sees its segment's prefix, and its segment's tokens up to itself.

The cost follows what each token can see. The plain path, which is here, pads segments of similar size into a few
batches. The fused one is in `kernels/attention.py`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rl_core.trainer.layout import PackLayout
from rl_core.trainer.packing import Segment

_PLAIN_PRODUCT_KEYS = 1024
"""Plain matrix products keep every score for the backward pass, so sequences with more keys than this use SDPA."""
_PADDING_FACTOR = 1.3
_PADDING_FREE = 8192
"""A bucket may hold `_PADDING_FACTOR` times its real query-key pairs, plus `_PADDING_FREE` more."""


@dataclass(frozen=True)
class _Bucket:
    """Segments of similar size, padded into one batch.

    Padding repeats a segment's own last token, so that not even a NaN can pass between segments.
    """

    queries: Tensor
    """Indices into the pack: [segments, queries]."""
    keys: Tensor
    """Indices into the pack: [segments, keys]."""
    bias: Tensor | None
    """The mask to add: [segments, 1, queries, keys]. It is None for long segments without a prefix: they are causal."""


def _buckets(layout: PackLayout) -> tuple[list[_Bucket], Tensor]:
    """Returns the buckets, and the index of each token of the pack in their concatenated outputs."""
    buckets = []
    output_indices = np.empty(len(layout.cos), dtype=np.int64)
    offset = 0
    for segments in _group_by_size(layout.segments):
        num_queries, num_keys = _padded_shape(segments)
        for segment in segments:
            output_indices[segment.own.start : segment.own.stop] = offset + np.arange(len(segment.own))
            offset += num_queries
        buckets.append(_bucket(layout, segments, num_queries, num_keys))
    return buckets, layout.tensor(output_indices)


def _bucket(layout: PackLayout, segments: Sequence[Segment], num_queries: int, num_keys: int) -> _Bucket:
    queries = []
    keys = []
    for segment in segments:
        own = segment.own
        queries.append(np.arange(own.start, own.start + num_queries).clip(max=own[-1]))
        keys.append(segment.visible.take(np.arange(num_keys), mode="clip"))
    bias = _bias(layout, segments, num_queries, num_keys)
    return _Bucket(layout.tensor(np.stack(queries)), layout.tensor(np.stack(keys)), bias)


def _bias(layout: PackLayout, segments: Sequence[Segment], num_queries: int, num_keys: int) -> Tensor | None:
    if num_keys > _PLAIN_PRODUCT_KEYS and not any(segment.prefix for segment in segments):
        return None
    prefix_lengths = layout.tensor([len(segment.prefix) for segment in segments])
    last_visible_key = prefix_lengths[:, None] + layout.tensor(np.arange(num_queries))  # [segments, queries]
    masked = layout.tensor(np.arange(num_keys)) > last_visible_key[:, None, :, None]
    return torch.zeros_like(masked, dtype=layout.cos.dtype).masked_fill_(masked, -torch.inf)


def attend_padded(query: Tensor, key: Tensor, value: Tensor, layout: PackLayout) -> Tensor:
    """Takes and returns [tokens, heads, head size]."""
    buckets, output_indices = layout.derived(_buckets)
    output = torch.cat([_attend(query, key, value, bucket) for bucket in buckets])
    return output.index_select(0, output_indices)


def _attend(query: Tensor, key: Tensor, value: Tensor, bucket: _Bucket) -> Tensor:
    """Attends within one bucket, and returns [segments × queries, heads, head size], padding included."""
    query = _gather(query, bucket.queries)
    key = _gather(key, bucket.keys)
    value = _gather(value, bucket.keys)
    if query.is_cuda:
        # With a mask and fewer key heads than query heads, CUDA's SDPA would keep every score.
        key, value = (heads.repeat_interleave(query.shape[1] // heads.shape[1], dim=1) for heads in (key, value))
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
    """Selects [segments, length] tokens from [tokens, heads, head size], as [segments, heads, length, head size]."""
    selected = heads.index_select(0, indices.flatten())
    return torch.unflatten(selected, 0, indices.shape).transpose(1, 2)


def _attend_by_products(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    """Computes attention with plain matrix products, over [segments, heads, length, head size]."""
    num_segments, num_heads, num_queries, head_size = query.shape
    key_heads = key.shape[1]
    # Query heads that share a key head are folded into the query dimension.
    folded = (query * head_size**-0.5).reshape(num_segments, key_heads, -1, head_size)
    scores = (folded @ key.mT).view(num_segments, num_heads, num_queries, -1) + bias
    probabilities = scores.softmax(-1).view(*folded.shape[:3], -1)
    output: Tensor = probabilities @ value
    return output.view(query.shape)


def _group_by_size(segments: Sequence[Segment]) -> Iterator[list[Segment]]:
    """Groups segments, longest first, and starts a new group whenever one would need too much padding."""
    longest_first = sorted(segments, key=lambda segment: (len(segment.own), len(segment.prefix)), reverse=True)
    group: list[Segment] = []
    real_pairs = 0
    for segment in longest_first:
        segment_pairs = len(segment.own) * _key_count(segment)
        num_queries, num_keys = _padded_shape([*group, segment])
        padded_pairs = (len(group) + 1) * num_queries * num_keys
        allowed_pairs = _PADDING_FACTOR * (real_pairs + segment_pairs) + _PADDING_FREE
        if group and padded_pairs > allowed_pairs:
            yield group
            group = []
            real_pairs = 0
        group.append(segment)
        real_pairs += segment_pairs
    yield group


def _padded_shape(segments: Sequence[Segment]) -> tuple[int, int]:
    """Returns the number of queries and the number of keys to which these segments are padded."""
    num_queries = max(len(segment.own) for segment in segments)
    num_keys = max(map(_key_count, segments))
    return num_queries, num_keys


def _key_count(segment: Segment) -> int:
    return len(segment.own) + len(segment.prefix)
