"""Attention over a pack: each segment sees its prefix and itself, causally from the bottom right.

The cost follows what each token can see. On CUDA in bf16 it is one fused variable-length call; elsewhere,
segments of similar size are padded into a few batches. Both gather keys by the same indices.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from rl_core.trainer.packing import Segment

_PLAIN_PRODUCT_KEYS = 1024  # plain products keep every score for the backward pass, so long sequences use SDPA
_PADDING_ALLOWED, _PADDING_FREE = 1.3, 8192  # as a factor, and in query-key pairs


@dataclass(frozen=True)
class _Bucket:
    """Padding repeats a segment's own last token, so that not even a NaN can pass between segments."""

    queries: Tensor
    keys: Tensor
    bias: Tensor | None
    """Null for a lone segment without a prefix, which is plainly causal."""


class PackLayout(PackedSeqParams):  # type: ignore[misc]
    """Travels through Megatron's layers in the place of its own packing description."""

    def __init__(self, segments: Sequence[Segment], cos: Tensor, sin: Tensor) -> None:
        super().__init__(qkv_format="thd")
        self.segments, self.cos = segments, cos[:, None]
        half = sin.shape[-1] // 2
        self.sin = torch.cat([-sin[:, :half], sin[:, half:]], dim=-1)[:, None]

    def rotate(self, heads: Tensor) -> Tensor:
        return torch.addcmul(heads * self.cos, heads.roll(heads.shape[-1] // 2, dims=-1), self.sin)

    @cached_property
    def ragged(self) -> tuple[Tensor, tuple[Tensor, Tensor, int, int]]:
        """The keys' indices, and the bounds that `varlen_attn` takes."""
        queries = [len(segment.own) for segment in self.segments]
        keys = [len(segment.own) + len(segment.prefix) for segment in self.segments]
        starts = [self._tensor(np.cumsum([0, *lengths])).int() for lengths in (queries, keys)]
        visible = self._tensor(np.concatenate([segment.visible for segment in self.segments]))
        return visible, (starts[0], starts[1], max(queries), max(keys))

    @cached_property
    def padded(self) -> tuple[list[_Bucket], Tensor]:
        """The buckets, and where each token of the pack is in their outputs laid end to end."""
        buckets, places, offset = [], np.empty(len(self.cos), dtype=np.int64), 0
        for members in _similar(self.segments):
            height, width = _padded_shape(members)
            for segment in members:
                places[segment.own.start : segment.own.stop] = offset + np.arange(len(segment.own))
                offset += height
            queries = np.stack([np.arange(s.own.start, s.own.start + height).clip(max=s.own[-1]) for s in members])
            keys = np.stack([s.visible.take(np.arange(width), mode="clip") for s in members])
            buckets.append(_Bucket(self._tensor(queries), self._tensor(keys), self._bias(members, height, width)))
        return buckets, self._tensor(places)

    def _bias(self, members: Sequence[Segment], height: int, width: int) -> Tensor | None:
        if width > _PLAIN_PRODUCT_KEYS and not any(segment.prefix for segment in members):
            return None
        last_seen = self._tensor([len(s.prefix) for s in members])[:, None] + self._tensor(np.arange(height))
        hidden = self._tensor(np.arange(width)) > last_seen[:, None, :, None]
        return torch.zeros_like(hidden, dtype=self.cos.dtype).masked_fill_(hidden, -torch.inf)

    def _tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.cos.device)


class PackedAttention(torch.nn.Module):
    """Megatron's `core_attention`. It applies RoPE too, because positions in a pack follow no simple rule."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: PackLayout, **__: Any
    ) -> Tensor:
        """Takes and returns [tokens, heads, head size]."""
        layout = packed_seq_params
        query, key = layout.rotate(query), layout.rotate(key)
        if query.is_cuda and query.dtype == torch.bfloat16:
            return attend_fused(query, key, value, layout)
        buckets, places = layout.padded
        return torch.cat([_attend(query, key, value, bucket) for bucket in buckets]).index_select(0, places)


def attend_fused(query: Tensor, key: Tensor, value: Tensor, layout: PackLayout) -> Tensor:
    visible, bounds = layout.ragged
    output = varlen_attn(query, key[visible], value[visible], *bounds, window_size=(-1, 0), enable_gqa=True)
    assert isinstance(output, Tensor)
    return output


def _attend(query: Tensor, key: Tensor, value: Tensor, bucket: _Bucket) -> Tensor:
    query, key, value = (
        heads.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)
        for heads, index in ((query, bucket.queries), (key, bucket.keys), (value, bucket.keys))
    )
    output: Tensor
    if query.dtype == torch.bfloat16 and bucket.bias is not None and key.shape[2] <= _PLAIN_PRODUCT_KEYS:
        # The CPU's SDPA gains nothing from bf16, and its matrix products do.
        count, heads, height, size = query.shape
        folded = (query * size**-0.5).reshape(count, key.shape[1], -1, size)
        scores = (folded @ key.mT).view(count, heads, height, -1) + bucket.bias
        output = (scores.softmax(-1).view(*folded.shape[:3], -1) @ value).view(query.shape)
    else:
        output = scaled_dot_product_attention(
            query, key, value, bucket.bias, is_causal=bucket.bias is None, enable_gqa=True
        )
    return output.transpose(1, 2).flatten(0, 1)


def _similar(segments: Sequence[Segment]) -> Iterator[list[Segment]]:
    members: list[Segment] = []
    useful = 0
    for segment in sorted(segments, key=lambda segment: (len(segment.own), len(segment.prefix)), reverse=True):
        pairs = len(segment.own) * (len(segment.own) + len(segment.prefix))
        height, width = _padded_shape([*members, segment])
        if members and (len(members) + 1) * height * width > _PADDING_ALLOWED * (useful + pairs) + _PADDING_FREE:
            yield members
            members, useful = [], 0
        members.append(segment)
        useful += pairs
    yield members


def _padded_shape(members: Sequence[Segment]) -> tuple[int, int]:
    return max(len(s.own) for s in members), max(len(s.own) + len(s.prefix) for s in members)
