"""Gives a frozen network its LoRA adapters, and writes them for checkpoints and for peft."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from safetensors.torch import save_file
from torch import Tensor
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from rl_core.config.policy.trainer import Peft
from rl_core.model.adapters import parts_by_layer
from rl_core.model.naming import full_name
from rl_core.model.source import ModelSpec
from rl_core.trainer.layers.lora import Adapter, ExpertAdapter, LinearAdapter
from rl_core.trainer.state.weights import Weight, gather, is_first_in_stage

_SAMPLED_ROWS = 32


class Adapters:
    """The adapters of this rank's part of the network. With LoRA off, there are none."""

    def __init__(self, network: Any, weights: list[Weight], model: ModelSpec, peft: Peft) -> None:
        self.model = model
        self.peft = peft
        self.groups = network.pg_collection
        self.by_weight: dict[Weight, Adapter] = {}
        if not peft.enabled:
            return
        network.requires_grad_(False)
        if network.pre_process:  # Megatron recomputes a layer for the backward pass only if its input needs a gradient.
            network.embedding.register_forward_hook(lambda _module, _inputs, embedded: embedded.requires_grad_())
        layers = parts_by_layer(model.family, model.config, peft)
        for weight in weights:
            parts = {} if weight.layer is None else layers[weight.layer]
            if weight.rule in parts and weight.suffix != ".bias":
                self.by_weight[weight] = self._attach(network, weight, parts[weight.rule])

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """Makes the network the model that training began with."""
        for adapter in self.by_weight.values():
            adapter.enabled = False
        try:
            yield
        finally:
            for adapter in self.by_weight.values():
                adapter.enabled = True

    @torch.no_grad()
    def merged(self, weight: Weight, unrounded: bool) -> Tensor:
        """Returns this rank's shard of a weight, with its adapter added. An unrounded sum is in float32."""
        shard: Tensor = weight.tensor.detach()
        if weight not in self.by_weight:
            return shard
        merged = self.by_weight[weight].change().add_(shard)
        return merged if unrounded else merged.to(shard.dtype)

    @torch.no_grad()
    def metrics(self, device: torch.device) -> dict[str, float]:
        """Measures, on the first rows of each matrix, how much of the adapters' change merging would round away."""
        if not self.peft.enabled:
            return {}
        squares = torch.zeros(2, device=device)
        for weight, adapter in self.by_weight.items():
            frozen = weight.tensor[..., :_SAMPLED_ROWS, :]
            change = adapter.change(_SAMPLED_ROWS)
            kept = (frozen + change).to(frozen.dtype).float() - frozen
            squares += torch.stack([(kept - change).square().sum(), change.square().sum()])
        dist.all_reduce(squares)
        error, size = squares.sqrt().tolist()
        return {"lora/merge_error": error / size if size else 0.0}

    def sharded_state(self) -> dict[str, Any]:
        """Returns the adapters as the entries of a distributed checkpoint, under keys that no layout changes."""
        state = {}
        for weight, adapter in self.by_weight.items():
            shares = [(0, self.groups.ep.rank(), self.groups.ep.size())] if weight.rule.is_routed else []
            for name, parameter in self._named_factors(weight, adapter):
                # Every rank offers what it has, and only one copy of each piece is written.
                state[name] = ShardedTensor.from_rank_offsets(name, parameter, *shares, replica_id=(0, 0, 0))
        return state

    def publish(self, folder: Path, *, gradient: bool = False) -> None:
        """Writes the adapters, or their gradient, as a folder that peft and vLLM load. All ranks must call it."""
        tensors = {}
        for weight, adapter in self.by_weight.items():
            for name, parameter in self._named_factors(weight, adapter):
                tensor = parameter.main_grad if gradient else parameter.detach()
                if weight.rule.is_routed:  # peft keeps A as [experts × dim, inputs], and B as [outputs, dim × experts].
                    tensor = gather(tensor, self.groups.ep).flatten(0, 1)
                    tensor = tensor.flatten(0, 1) if ".lora_A." in name else tensor.permute(1, 2, 0).flatten(1)
                if is_first_in_stage():
                    tensors[f"base_model.model.{name}"] = tensor.contiguous().to("cpu", copy=True)
        if not is_first_in_stage():
            return
        by_stage: list[Any] = [None] * self.groups.pp.size()
        dist.all_gather_object(by_stage, (tensors, self._targets()), self.groups.pp)
        if dist.get_rank() == 0:
            self._write(folder, by_stage)

    def _write(self, folder: Path, by_stage: list[Any]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {name: tensor for own, _ in by_stage for name, tensor in own.items()}
        save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
        settings = {
            "peft_type": "LORA",
            **self._model_class(),
            "base_model_name_or_path": self.model.name,
            "revision": self.model.commit,
            "r": self.peft.dim,
            "lora_alpha": self.peft.alpha,
            "target_modules": [name for _, (modules, _) in by_stage for name in modules],
            "target_parameters": [name for _, (_, parameters) in by_stage for name in parameters] or None,
        }
        (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2) + "\n")

    def _model_class(self) -> dict[str, Any]:
        """Tells peft how to load the base. As a causal LM, a model with a vision tower would have other names."""
        if self.model.config is self.model.whole_config:
            return {"task_type": "CAUSAL_LM"}
        loaded: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(self.model.whole_config)]
        return {"auto_mapping": {"base_model_class": loaded.__name__, "parent_library": loaded.__module__}}

    def _targets(self) -> tuple[list[str], list[str]]:
        """Returns the modules and the stacked tensors that this rank adapts, by their names in transformers."""
        modules: list[str] = []
        parameters = []
        for weight, adapter in self.by_weight.items():
            if isinstance(adapter, LinearAdapter):
                modules += adapter.names.values()
            else:
                is_gated = self.model.family.megatron_options(self.model.config).get("gated_linear_unit", True)
                first = "gate_up_proj" if is_gated else "up_proj"
                parameters.append(f"{self._experts_name(weight)}.{first if _is_first_matrix(weight) else 'down_proj'}")
        return modules, parameters

    def _attach(self, network: Any, weight: Weight, parts: list[int]) -> Adapter:
        path, _, name = weight.path.rpartition(".")
        module = network.get_submodule(path)
        adapter: Adapter
        if weight.rule.is_routed:
            first = self.groups.ep.rank() * len(weight.tensor)
            experts = range(first, first + len(weight.tensor))
            adapter = ExpertAdapter(self.peft, weight.tensor, [self._name(weight, 0, expert) for expert in experts])
            module.adapters[name] = adapter
        else:
            names = {part: self._name(weight, part) for part in parts}
            adapter = LinearAdapter(self.peft, module, weight.rule, names, self.model.config, network)
            module.adapter = adapter
        return adapter

    def _named_factors(self, weight: Weight, adapter: Adapter) -> Iterator[tuple[str, Any]]:
        if isinstance(adapter, LinearAdapter):
            modules = list(adapter.names.values())
        else:  # peft wraps the experts once for each matrix, so the first one's adapter is the inner of two.
            routed = [other for other in self.by_weight if other.layer == weight.layer and other.rule.is_routed]
            is_inner = len(routed) == 2 and _is_first_matrix(weight)
            modules = [self._experts_name(weight) + (".base_layer" if is_inner else "")]
        for module, a, b in zip(modules, adapter.a, adapter.b, strict=True):
            yield f"{module}.lora_A.weight", a
            yield f"{module}.lora_B.weight", b

    def _name(self, weight: Weight, part: int, expert: int | None = None) -> str:
        """Returns a matrix's name in a model that transformers has loaded, which may differ from the checkpoint's."""
        nested = self.model.vision.language_model if self.model.vision else "language_model"
        root = "model" if self.model.config is self.model.whole_config else f"model.{nested}"
        return full_name(weight.rule.hf[part], root, weight.layer, expert)

    def _experts_name(self, weight: Weight) -> str:
        return self._name(weight, 0, 0).partition(".experts.")[0] + ".experts"


def _is_first_matrix(weight: Weight) -> bool:
    return weight.rule.megatron.endswith("weight1")
