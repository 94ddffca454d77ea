"""Predicts the checksums that vLLM reports for its own fused and sharded parameters, and compares them."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from rl_core.generator.protocol import Checksums
from rl_core.model.families.family import Fusion, WeightRule
from rl_core.model.source import ModelSpec

_VOCABULARY_MULTIPLE = 64
"""vLLM pads the embedding and the output layer to a multiple of this many rows."""


def predict_checksums(
    tensors: Iterable[tuple[str, Tensor]], model: ModelSpec, ranks: int
) -> dict[tuple[int, str], str]:
    """Returns the checksum of each (rank, parameter) on a server with this many tensor-parallel ranks."""
    checksums = {}
    for name, rule, parts in _vllm_parameters(tensors, model):
        for rank in range(ranks):
            shard = torch.cat(_shards(rule, parts, rank, ranks, model))
            checksums[rank, name] = hashlib.sha256(shard.view(torch.uint8).numpy().data).hexdigest()
    return checksums


def find_mismatches(reported: Mapping[str, str], checksums: Checksums) -> list[str]:
    """Returns the parameters that a server holds wrongly or not at all.

    The keys that vLLM reports look like `dp0:pp0:pcp0:tp1:model.norm.weight`.
    """
    shards = {}
    for key in reported:
        *_, rank, name = key.split(":")
        shards[key] = (int(rank.removeprefix("tp")), name)
    ranks = 1 + max((rank for rank, _ in shards.values()), default=0)
    expected = checksums(ranks)
    wrong = [key for key, shard in shards.items() if expected.get(shard) != reported[key]]
    missing = {name for _, name in expected.keys() - shards.values()}
    return wrong + sorted(missing)


def _vllm_parameters(
    tensors: Iterable[tuple[str, Tensor]], model: ModelSpec
) -> Iterator[tuple[str, WeightRule, list[Tensor]]]:
    """Yields each of vLLM's parameters with the checkpoint's tensors that it fuses, as soon as those have all come."""
    waiting: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for hf_name, tensor in tensors:
        prefix, rule = model.family.rule_for_tensor(hf_name)
        module, _, weight_or_bias = hf_name.removeprefix(prefix).rpartition(".")
        name = f"{prefix}{rule.vllm}.{weight_or_bias}"
        waiting[name][module] = tensor
        if len(waiting[name]) == len(rule.hf):
            parts = waiting.pop(name)
            yield name, rule, [parts[module] for module in rule.hf]


def _shards(rule: WeightRule, parts: list[Tensor], rank: int, ranks: int, model: ModelSpec) -> list[Tensor]:
    """Returns the piece of each part that this rank holds."""
    if rule.split_dim is None:
        return parts
    if rule.split_unit == "vocab_size":
        parts = list(map(_pad_vocabulary, parts))
    if rule.fusion is Fusion.BY_QUERY_GROUP:
        query, key, value = parts
        pieces = min(ranks, model.config.num_key_value_heads)  # With more ranks than heads, neighbours share a head.
        piece = rank * pieces // ranks
        return [query.chunk(ranks)[rank], key.chunk(pieces)[piece], value.chunk(pieces)[piece]]
    return [part.chunk(ranks, rule.split_dim)[rank] for part in parts]


def _pad_vocabulary(matrix: Tensor) -> Tensor:
    padding = matrix.new_zeros(-len(matrix) % _VOCABULARY_MULTIPLE, matrix.shape[1])
    return torch.cat([matrix, padding])
