"""Estimates the GPU memory and the host memory of a whole run, by part, on cards of a given size."""

from dataclasses import dataclass, replace
from typing import Any

from rl_core.cluster.layout import Layout, Slot, plan_layout
from rl_core.config.base import Section
from rl_core.config.recipe import Recipe
from rl_core.model.source import ModelSpec
from rl_core.run.memory.estimate import GIB, estimate_needs, largest_tensor_gib
from rl_core.run.memory.server import cache_bytes_per_gpu, weight_bytes_per_gpu
from rl_core.run.memory.trainer import largest_rank, memory_by_stage

type Parts = dict[str, float]
"""GiB by the name of a part."""

# These are allowances for memory that is in no tensor. None of them has been measured on a GPU.
_CONTEXT_GIB = 1.0
_NCCL_GIB = 1.5
_FRAGMENTATION = 0.05
_SLEEPING_VLLM_GIB = 2.0
_VLLM_WORKSPACE_GIB = 3.0
_HOST_PROCESS_GIB = 4.0

# These follow from limits in the code that holds the memory.
_EMBEDDED_CACHE_GIB = 4.0
_WEIGHT_FILE_GIB = 2.0
_NCCL_BUCKETS_GIB = 0.5
_CHECKPOINT_GIB_PER_RANK = 0.5


@dataclass(frozen=True)
class Footprint:
    training: Parts
    """It is the fullest of the trainer's GPUs."""
    generation: Parts
    """It is one of vLLM's GPUs while it generates. It is empty if Winnow starts no server."""
    vllm: Parts
    """It is the least that vLLM must hold inside its share of that GPU."""
    host: Parts
    """It is the first node."""


def estimate_footprint(recipe: Recipe, model: ModelSpec, card_gib: float) -> Footprint:
    """Resolves the recipe's `auto` settings as a GPU host with vLLM would, whatever this machine has."""
    if recipe.policy.precision == "auto":
        model = replace(model, precision="bfloat16")
    layout = layout_on_gpus(recipe, model)
    return Footprint(
        training=_without_zeros(_training(recipe, model, layout)),
        generation=_without_zeros(_generation(recipe, model, layout, card_gib)) if layout.servers else {},
        vllm=_vllm(recipe, model, layout) if layout.servers else {},
        host=_without_zeros(_host(recipe, model, layout)),
    )


def with_settings[T: Section](section: T, settings: dict[str, Any]) -> T:
    """Returns a copy with these dotted keys changed. It does not validate the values."""
    for key, value in settings.items():
        name, _, rest = key.partition(".")
        changed = with_settings(getattr(section, name), {rest: value}) if rest else value
        section = section.model_copy(update={name: changed})
    return section


def layout_on_gpus(recipe: Recipe, model: ModelSpec) -> Layout:
    # The launcher and NCCL change no placement, and the layout would check them against this machine.
    settings: dict[str, Any] = {"cluster.launcher": ["any"]}
    if _uses_nccl(recipe):
        settings["policy.generation.weight_transport"] = "folder"
    if recipe.policy.generation.backend == "auto":
        settings["policy.generation.backend"] = "vllm"
    layout = plan_layout(with_settings(recipe, settings), model.split_limits, recipe.cluster.gpus_per_node)
    return replace(layout, weight_transport="nccl") if _uses_nccl(recipe) else layout


def _training(recipe: Recipe, model: ModelSpec, layout: Layout) -> Parts:
    tensors = largest_rank(recipe, model, layout.ranks)
    parts = {name: size / GIB for name, size in vars(tensors).items()}
    parts["cuda_overhead"] = _trainer_outside_tensors(layout) + _FRAGMENTATION * tensors.total / GIB
    if layout.takes_turns:
        parts["sleeping_vllm"] = _SLEEPING_VLLM_GIB
    if layout.backend == "transformers":
        parts["embedded_generator"] = _weights_gib(model) + _EMBEDDED_CACHE_GIB
    # A sync runs between steps, so the tensors that it gathers take the place of a pack's.
    gathered = _tensors_in_transit_gib(model) if layout.ranks > 1 else 0
    parts["weight_transfer"] = max(0, gathered - parts["activations"] - parts["logits"])
    if _uses_nccl(recipe):
        parts["weight_transfer"] += _NCCL_BUCKETS_GIB
    return parts


def _generation(recipe: Recipe, model: ModelSpec, layout: Layout, card_gib: float) -> Parts:
    """vLLM takes its whole share, and fills what its weights leave of it with the cache."""
    receiving = _NCCL_BUCKETS_GIB + _NCCL_GIB + _tensors_in_transit_gib(model)
    return {
        "vllm_share": recipe.policy.generation.vllm_cfg.gpu_memory_utilization * card_gib,
        "cuda_overhead": _CONTEXT_GIB,
        "offloaded_trainer": _trainer_outside_tensors(layout) if layout.takes_turns else 0,
        "weight_transfer": receiving if _uses_nccl(recipe) else 0,
    }


def _vllm(recipe: Recipe, model: ModelSpec, layout: Layout) -> Parts:
    return {
        "weights": weight_bytes_per_gpu(model, layout.server_size) / GIB,
        "workspace": _VLLM_WORKSPACE_GIB,
        "cache_of_one_context": cache_bytes_per_gpu(recipe, model, layout.server_size) / GIB,
    }


def _host(recipe: Recipe, model: ModelSpec, layout: Layout) -> Parts:
    """Counts the first node, which has the flow and the first pipeline stage."""
    ranks_here = _gpus_on_first_node(layout.trainer)
    has_own_hosts = recipe.cluster.trainer_pool or recipe.cluster.generator_pool
    workers_here = 0 if has_own_hosts else _gpus_on_first_node(layout.servers)
    parts = {"processes": _HOST_PROCESS_GIB * (1 + ranks_here + workers_here)}
    if layout.takes_turns:
        stages = memory_by_stage(recipe, model, layout.ranks)
        ranks_per_stage = layout.ranks // len(stages)
        parts["offload"] = sum(stages[rank // ranks_per_stage].offloaded for rank in range(ranks_here)) / GIB
        parts["sleeping_vllm"] = workers_here * _vllm(recipe, model, layout)["weights"]
    parts["weight_transfer"] = _host_transfer_gib(recipe, model, layout)
    parts["checkpoint"] = ranks_here * _CHECKPOINT_GIB_PER_RANK if recipe.checkpointing.enabled else 0
    return parts


def _host_transfer_gib(recipe: Recipe, model: ModelSpec, layout: Layout) -> float:
    generation = recipe.policy.generation
    if _uses_nccl(recipe):  # The sender hashes copies in main memory.
        return _tensors_in_transit_gib(model)
    folders_gib = estimate_needs(recipe, model, layout).weight_transfer_gib
    if not folders_gib:
        return 0
    in_memory = recipe.cluster.on_one_host and not (generation.weights_dir or generation.vllm_cfg.urls)
    file_gib = min(_weights_gib(model), _WEIGHT_FILE_GIB + largest_tensor_gib(model))
    return file_gib + folders_gib if in_memory else file_gib


def _trainer_outside_tensors(layout: Layout) -> float:
    return _CONTEXT_GIB + _NCCL_GIB if layout.ranks > 1 else _CONTEXT_GIB


def _uses_nccl(recipe: Recipe) -> bool:
    return recipe.policy.generation.weight_transport == "nccl"


def _weights_gib(model: ModelSpec) -> float:
    return model.family.count_parameters(model.config) * model.dtype.itemsize / GIB


def _tensors_in_transit_gib(model: ModelSpec) -> float:
    """One tensor is still held while the next arrives."""
    return 2 * largest_tensor_gib(model)


def _gpus_on_first_node(slots: list[Slot]) -> int:
    return sum(len(slot.gpus) for slot in slots if slot.node == 0)


def _without_zeros(parts: Parts) -> Parts:
    return {name: size for name, size in parts.items() if size}
