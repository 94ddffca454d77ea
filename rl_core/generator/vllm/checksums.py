"""Predicts the checksums that vLLM reports for its own fused and sharded parameters."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from rl_core.model.files import TensorFolder
from rl_core.model.source import ModelSpec

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_VOCABULARY_MULTIPLE = 64


def find_mismatches(
    reported: Mapping[str, str], folder: Path, model: ModelSpec, known: dict[tuple[str, int], str]
) -> list[str]:
    """The tensors that a server holds wrongly or not at all. `known` keeps the predictions for the next server.

    vLLM's keys look like `dp0:pp0:pcp0:tp1:model.norm.weight`.
    """
    tensors = TensorFolder(folder)
    ranks = {key: int(key.split(":")[-2].removeprefix("tp")) for key in reported}
    size = max(ranks.values(), default=0) + 1
    wrong, unseen = [], set(tensors)
    for key, checksum in reported.items():
        prefix, module, kind = f".{key.split(':')[-1]}".rsplit(".", 2)
        names = [f"{prefix}.{part}.{kind}".removeprefix(".") for part in _FUSED.get(module, (module,))]
        unseen -= set(names)
        if (key, size) not in known and all(name in tensors for name in names):
            joined = torch.cat([shard(name, tensors[name], ranks[key], size, model) for name in names])
            known[key, size] = hashlib.sha256(joined.view(torch.uint8).numpy().data).hexdigest()
        if known.get((key, size)) != checksum:
            wrong.append(key)
    return wrong + sorted(unseen)


def shard(name: str, tensor: Tensor, rank: int, size: int, model: ModelSpec) -> Tensor:
    match name.split(".")[-2]:
        case "embed_tokens" | "lm_head":
            padding = tensor.new_zeros(-len(tensor) % _VOCABULARY_MULTIPLE, tensor.shape[1])
            return torch.cat([tensor, padding]).chunk(size)[rank]
        case "k_proj" | "v_proj":  # with more ranks than heads, neighbours hold the same head
            parts = min(size, model.config.num_key_value_heads)
            return tensor.chunk(parts)[rank * parts // size]
        case "q_proj" | "gate_proj" | "up_proj":
            return tensor.chunk(size)[rank]
        case "o_proj" | "down_proj":
            return tensor.chunk(size, dim=1)[rank]
    return tensor
