"""Maps weights between Hugging Face's tensors and Megatron's fused, sharded ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rl_core.model.files import TensorFolder

_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
# Megatron's module: the Hugging Face modules fused in it, and the dimension that tensor parallelism splits.
_LAYER: dict[str, tuple[tuple[str, ...], int | None]] = {
    "input_layernorm": (("input_layernorm",), None),
    "self_attention.linear_qkv": (_QKV, 0),
    "self_attention.q_layernorm": (("self_attn.q_norm",), None),
    "self_attention.k_layernorm": (("self_attn.k_norm",), None),
    "self_attention.linear_proj": (("self_attn.o_proj",), 1),
    "pre_mlp_layernorm": (("post_attention_layernorm",), None),
    "mlp.linear_fc1": (("mlp.gate_proj", "mlp.up_proj"), 0),
    "mlp.linear_fc2": (("mlp.down_proj",), 1),
}
_EMBEDDING = "model.embed_tokens.weight"


@dataclass(frozen=True)
class _Link:
    parameter: Any
    names: list[str]
    split: int | None
    duplicate: bool = False
    """The last pipeline stage's copy of a tied embedding."""

    def parts(self, tensor: Tensor, config: Any) -> tuple[Tensor, ...]:
        """Views of `tensor`, one for each name. Q, K and V are interleaved, a query group at a time."""
        if len(self.names) < len(_QKV):
            return tensor[None].chunk(len(self.names), dim=1)
        grouped = tensor.unflatten(0, (config.num_query_groups // config.tensor_model_parallel_size, -1))
        size = config.kv_channels
        return tuple(grouped.split([grouped.shape[1] - 2 * size, size, size], dim=1))


@torch.no_grad()
def import_weights(network: Any, folder: Path) -> None:
    group, tensors = network.pg_collection.tp, TensorFolder(folder)
    for link in _links(network):
        for name, part in zip(link.names, link.parts(link.parameter, network.config), strict=True):
            whole = tensors[name]
            shard = whole if link.split is None else whole.chunk(group.size(), link.split)[group.rank()]
            part.copy_(shard.unflatten(0, part.shape[:2]))


def export_weights(network: Any, *, gradient: bool = False) -> Iterator[tuple[str, Tensor]]:
    """This pipeline stage's whole tensors. Every tensor-parallel rank must consume them in step."""
    group = network.pg_collection.tp
    for link in _links(network):
        if link.duplicate:
            continue
        fused = link.parameter.main_grad if gradient else link.parameter.detach()
        for name, part in zip(link.names, link.parts(fused, network.config), strict=True):
            tensor = part.flatten(0, 1).contiguous()
            if link.split is not None and group.size() > 1:
                shards = [torch.empty_like(tensor) for _ in range(group.size())]
                dist.all_gather(shards, tensor, group)
                tensor = torch.cat(shards, link.split)
            yield name, tensor


def _links(network: Any) -> Iterator[_Link]:
    """Goes by the model's own parameters, so that one without a counterpart is an error and not a silent gap."""
    for path, parameter in network.named_parameters():
        match path.split("."):
            case ["embedding", *_]:
                yield _Link(parameter, [_EMBEDDING], 0)
            case ["output_layer", _]:
                tied = network.share_embeddings_and_output_weights
                yield _Link(parameter, [_EMBEDDING if tied else "lm_head.weight"], 0, duplicate=tied)
            case ["decoder", "final_norm", _]:
                yield _Link(parameter, ["model.norm.weight"], None)
            case ["decoder", "layers", number, *module, kind]:
                layer = (network.decoder.layers[int(number)].layer_number - 1) // 2
                modules, split = _LAYER[".".join(module)]
                yield _Link(parameter, [f"model.layers.{layer}.{name}.{kind}" for name in modules], split)
            case _:
                raise KeyError(path)
