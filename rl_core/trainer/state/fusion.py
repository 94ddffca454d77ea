"""Joins a checkpoint's tensors into a tensor-parallel rank's shard of Megatron's fused tensor, and takes them apart."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rl_core.model.families.family import Fusion, WeightRule, head_size


def fuse(rule: WeightRule, parts: Sequence[Tensor], config: Any, rank: int, ranks: int) -> Tensor:
    """Returns the shard that this one of the tensor-parallel ranks holds."""
    if rule.split_dim is None:
        return _join(parts, 0)
    if rule.fusion is Fusion.BY_QUERY_GROUP:
        return _interleave(parts, config).chunk(ranks)[rank]
    sections = list(parts)
    if rule.sections:
        rows = rule.sections(config)
        sections = [section for part, sizes in zip(parts, rows, strict=True) for section in part.split(sizes)]
    return _join([section.chunk(ranks, rule.split_dim)[rank] for section in sections], 0)


def unfuse(rule: WeightRule, shards: Sequence[Tensor], config: Any) -> list[Tensor]:
    """Returns the checkpoint's tensors, from every rank's shard, or from the one that all ranks hold."""
    if rule.fusion is Fusion.BY_QUERY_GROUP:
        return _separate(_join(shards, 0), config)
    if rule.split_dim == 1:
        return [_join(shards, 1)]
    whole_rows = len(shards) * len(shards[0])
    rows = rule.sections(config) if rule.sections else ((whole_rows // len(rule.hf),),) * len(rule.hf)
    shard_rows = [size // len(shards) for sizes in rows for size in sizes]
    sections = zip(*(shard.split(shard_rows) for shard in shards), strict=True)
    return [_join([piece for _ in sizes for piece in next(sections)], 0) for sizes in rows]


def _join(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """Concatenates, and copies nothing if there is only one tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


def _interleave(parts: Sequence[Tensor], config: Any) -> Tensor:
    """Orders the rows by group: its queries, their gates if there are any, its key and its value."""
    query, key, value = parts
    groups = config.num_key_value_heads
    by_head = torch.unflatten(query, 0, (groups, config.num_attention_heads // groups, -1, head_size(config)))
    grouped = [
        by_head.transpose(1, 2).flatten(1, 3),
        *(torch.unflatten(part, 0, (groups, -1)) for part in (key, value)),
    ]
    return torch.cat(grouped, 1).flatten(0, 1)


def _separate(fused: Tensor, config: Any) -> list[Tensor]:
    groups = config.num_key_value_heads
    size = head_size(config)
    grouped = torch.unflatten(fused, 0, (groups, -1))
    query, key, value = grouped.tensor_split([-2 * size, -size], dim=1)
    by_head = torch.unflatten(query, 1, (-1, config.num_attention_heads // groups, size)).transpose(1, 2)
    return [by_head.flatten(0, 3), key.flatten(0, 1), value.flatten(0, 1)]
