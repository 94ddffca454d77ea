"""Maps weights between a Hugging Face checkpoint's tensors and Megatron's fused, sharded ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rl_core.model.families.family import EMBEDDING_MODULE, OUTPUT_MODULE, Fusion, WeightRule
from rl_core.model.files import TensorFolder
from rl_core.model.source import ModelSpec


@dataclass(frozen=True)
class _MappedParameter:
    """One of Megatron's parameters, with the names of the checkpoint's tensors that it holds."""

    parameter: Any
    rule: WeightRule
    hf_names: list[str]
    is_tied_copy: bool
    """It is the last pipeline stage's copy of a tied embedding."""

    def unfuse(self, tensor: Tensor, megatron_config: Any) -> dict[str, Tensor]:
        """Returns a view of `tensor` for each name. Each view has its rows in two dimensions: [groups, rows, …]."""
        if self.rule.fusion is Fusion.BY_QUERY_GROUP:
            groups = megatron_config.num_query_groups // megatron_config.tensor_model_parallel_size
            grouped = tensor.unflatten(0, (groups, -1))
            head_size = megatron_config.kv_channels
            query_rows = grouped.shape[1] - 2 * head_size
            views = grouped.split([query_rows, head_size, head_size], dim=1)
        else:
            views = tensor[None].chunk(len(self.hf_names), dim=1)
        return dict(zip(self.hf_names, views, strict=True))


@torch.no_grad()
def import_weights(network: Any, model: ModelSpec) -> None:
    """Fills this rank's part of the network from the model's checkpoint."""
    group = network.pg_collection.tp
    tensors = TensorFolder(model.folder)
    for mapped in _map_parameters(network, model):
        for name, view in mapped.unfuse(mapped.parameter, network.config).items():
            shard = tensors[name]
            if mapped.rule.split_dim is not None:
                shard = shard.chunk(group.size(), mapped.rule.split_dim)[group.rank()]
            view.copy_(shard.unflatten(0, view.shape[:2]))


def export_weights(network: Any, model: ModelSpec, *, gradient: bool = False) -> Iterator[tuple[str, Tensor]]:
    """Yields this pipeline stage's whole tensors. All tensor-parallel ranks must consume them together."""
    group = network.pg_collection.tp
    for mapped in _map_parameters(network, model):
        if mapped.is_tied_copy:
            continue
        fused = mapped.parameter.main_grad if gradient else mapped.parameter.detach()
        for name, view in mapped.unfuse(fused, network.config).items():
            tensor = view.flatten(0, 1).contiguous()
            if mapped.rule.split_dim is not None and group.size() > 1:
                shards = [torch.empty_like(tensor) for _ in range(group.size())]
                dist.all_gather(shards, tensor, group)
                tensor = torch.cat(shards, mapped.rule.split_dim)
            yield name, tensor


def _map_parameters(network: Any, model: ModelSpec) -> Iterator[_MappedParameter]:
    """Goes through the network's own parameters, so that one without a rule is an error and not a silent gap."""
    family = model.family
    for path, parameter in network.named_parameters():
        module, _, weight_or_bias = path.rpartition(".")
        prefix = ""
        if module.startswith("decoder.layers."):
            local_index, _, module = module.removeprefix("decoder.layers.").partition(".")
            megatron_index = network.decoder.layers[int(local_index)].layer_number - 1
            hf_index = megatron_index // family.megatron_layers_per_layer(model.config)
            prefix = f"{family.hf_layers}.{hf_index}."
        is_tied_copy = module == OUTPUT_MODULE and network.share_embeddings_and_output_weights
        rule = family.rule_for(EMBEDDING_MODULE if is_tied_copy else module)
        hf_names = [f"{prefix}{name}.{weight_or_bias}" for name in rule.hf]
        yield _MappedParameter(parameter, rule, hf_names, is_tied_copy)
