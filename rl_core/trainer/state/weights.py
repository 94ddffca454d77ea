"""Moves weights between a Hugging Face checkpoint and Megatron's sharded network, one tensor at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from rl_core.errors import BadInput
from rl_core.model.families.family import EMBEDDING_MODULE, OUTPUT_MODULE, TOWER_MODULE, WeightRule
from rl_core.model.files import TensorFolder
from rl_core.model.naming import find_root, full_name, locate, tower_rule
from rl_core.model.source import ModelSpec
from rl_core.model.vllm_form import in_vllm_form
from rl_core.trainer.state.fusion import fuse, unfuse


@dataclass(frozen=True, eq=False)
class Weight:
    """One of the network's parameters or stored buffers, with the rule that it follows."""

    tensor: Any
    path: str
    rule: WeightRule
    layer: int | None
    """The number of its layer in the checkpoint."""
    suffix: str
    is_tied_copy: bool
    """It is the last pipeline stage's copy of a tied embedding."""


def network_weights(network: Any, model: ModelSpec) -> Iterator[Weight]:
    """Goes through the language model's own tensors, so that one without a rule is an error and not a silent gap."""
    family = model.family
    pattern = family.layer_pattern(model.config)
    tensor_rules = {rule.megatron for rule in family.weights if rule.is_tensor}
    for path, tensor in [*network.named_parameters(), *network.named_buffers()]:
        if path.startswith(f"{TOWER_MODULE}."):
            continue
        layer = None
        symbol = None
        name = path
        if path.startswith("decoder.layers."):
            local_index, _, name = path.removeprefix("decoder.layers.").partition(".")
            index = network.decoder.layers[int(local_index)].layer_number - 1
            layer = index // family.megatron_layers_per_layer(model.config)
            symbol = pattern[index]
        module = name if name in tensor_rules else name.rpartition(".")[0]
        is_tied_copy = module == OUTPUT_MODULE and network.share_embeddings_and_output_weights
        rule = family.rule_for(EMBEDDING_MODULE if is_tied_copy else module, symbol)
        if name.endswith(".bias") and rule.split_dim == 1:  # It is added after the ranks' products have been summed.
            rule = replace(rule, split_dim=None)
        yield Weight(tensor, path, rule, layer, name.removeprefix(module), is_tied_copy)


def _tower_weights(network: Any, model: ModelSpec, source: TensorFolder) -> Iterator[Weight]:
    """Finds each parameter of the vision tower in the checkpoint, if this rank has the tower."""
    rules = {rule.megatron: rule for name in source if (rule := tower_rule(model.family, name))}
    for path, tensor in network.named_parameters():
        if not path.startswith(f"{TOWER_MODULE}."):
            continue
        if path not in rules:
            name = path.removeprefix(f"{TOWER_MODULE}.base.")
            raise BadInput(f"policy.model_name: the weights in {model.folder} lack the vision tower's {name}.")
        yield Weight(tensor, path, rules[path], layer=None, suffix="", is_tied_copy=False)


class WeightMap:
    """Reads and writes a network's weights in the form of the model's own checkpoint."""

    def __init__(self, network: Any, model: ModelSpec) -> None:
        self.model = model
        self.groups = network.pg_collection
        self.source = TensorFolder(model.folder)
        self.weights = [*network_weights(network, model), *_tower_weights(network, model, self.source)]
        self.root = find_root(model.family, self.source)
        self.current: Callable[[Weight, bool], Tensor] = lambda weight, _unrounded: weight.tensor.detach()
        """Gives the shard that an export writes for a weight. LoRA merges its adapters here."""

    def load(self) -> None:
        """Fills this rank's part of the network from the checkpoint."""
        for weight in self.weights:
            self.load_one(weight)
        self.source = TensorFolder(self.model.folder)  # Closing the files gives back the pages that were read.

    @torch.no_grad()
    def load_one(self, weight: Weight) -> None:
        source = self.source
        if not weight.rule.is_routed:
            self._fill(weight.tensor, weight, [source[name] for name in self._names(weight)])
            return
        stacked = self._stacked_name(weight)
        first = self.groups.ep.rank() * len(weight.tensor)
        for expert, matrix in enumerate(weight.tensor, first):
            parts = [source[stacked][expert]] if stacked else [source[name] for name in self._names(weight, expert)]
            self._fill(matrix.T if weight.rule.transposed else matrix, weight, parts)

    def export(self, *, gradient: bool = False, unrounded: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Yields a pipeline stage's whole tensors on its first rank. Every rank must go through it to its end."""
        for weight in self.weights:
            shard = _gradient(weight.tensor) if gradient else self.current(weight, unrounded)
            yield from self.export_one(weight, shard, keep_dtype=gradient or unrounded)

    def export_for_vllm(self) -> Iterator[tuple[str, Tensor]]:
        return in_vllm_form(self.export(), self.model)

    def export_one(self, weight: Weight, shard: Tensor, *, keep_dtype: bool = False) -> Iterator[tuple[str, Tensor]]:
        if weight.is_tied_copy:
            return
        for name, tensor in self._whole_tensors(weight, shard.mT if weight.rule.transposed else shard):
            if is_first_in_stage():
                yield name, (tensor if keep_dtype else self._as_stored(name, tensor, weight)).contiguous()

    def untrained(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the checkpoint's tensors that no rule covers."""
        for name in self.source:
            if locate(self.model.family, self.model.config, name) is None:
                yield name, self.source[name]

    def _whole_tensors(self, weight: Weight, shard: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Gathers the checkpoint's tensors that a weight holds, among the ranks of the first copy of that weight."""
        if weight.rule.is_routed:
            if self.groups.expt_dp.rank() == 0:
                yield from self._whole_experts(weight, shard)
        elif self.groups.dp_cp.rank() == 0:
            shards = [shard] if weight.rule.split_dim is None else list(gather(shard, self.groups.tp))
            yield from zip(self._names(weight), unfuse(weight.rule, shards, self.model.config), strict=True)

    def _as_stored(self, name: str, tensor: Tensor, weight: Weight) -> Tensor:
        """Gives a tensor the trainer's precision, unless both the trainer and the checkpoint keep it in float32."""
        stays_float32 = weight.rule.float32 and self.source.is_float32(name)
        return tensor.to(torch.float32 if stays_float32 else self.model.dtype)

    def _whole_experts(self, weight: Weight, shard: Tensor) -> Iterator[tuple[str, Tensor]]:
        if stacked := self._stacked_name(weight):
            yield stacked, gather(shard, self.groups.ep).flatten(0, 1)
            return
        for local_expert, matrix in enumerate(shard):
            for rank, gathered in enumerate(gather(matrix, self.groups.ep)):
                names = self._names(weight, rank * len(shard) + local_expert)
                yield from zip(names, unfuse(weight.rule, [gathered], self.model.config), strict=True)

    def _fill(self, target: Tensor, weight: Weight, parts: list[Tensor]) -> None:
        misfit = BadInput(
            f"policy.model_name: {self._stacked_name(weight) or self._names(weight, 0)[0]} in {self.model.folder} "
            "has another shape than config.json says. Restore the config.json that belongs to these weights."
        )
        try:
            shard = fuse(weight.rule, parts, self.model.config, self.groups.tp.rank(), self.groups.tp.size())
        except RuntimeError:
            raise misfit from None
        if shard.shape != target.shape:
            raise misfit
        target.copy_(shard)

    def _names(self, weight: Weight, expert: int | None = None) -> list[str]:
        return [full_name(name, self.root, weight.layer, expert) + weight.suffix for name in weight.rule.hf]

    def _stacked_name(self, weight: Weight) -> str | None:
        """Returns the name of the one tensor with all experts, if this checkpoint keeps them that way."""
        name = weight.rule.hf_stacked and full_name(weight.rule.hf_stacked, self.root, weight.layer)
        return name if name in self.source else None


def is_first_in_stage() -> bool:
    """Tells whether this is the rank that gets its pipeline stage's tensors in an export."""
    return bool(parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True).rank() == 0)


def _gradient(tensor: Any) -> Tensor:
    gradient: Tensor = tensor.main_grad if tensor.requires_grad else torch.zeros_like(tensor, dtype=torch.float32)
    return gradient


def gather(shard: Tensor, group: Any) -> Tensor:
    """Returns every rank's shard, stacked along a new first dimension."""
    if group.size() == 1:
        return shard[None]
    shards = shard.new_empty((group.size(), *shard.shape))
    dist.all_gather(list(shards), shard.contiguous(), group)
    return shards
