"""Estimates the GPU memory and the host memory of a whole run, by part, on cards of a given size."""

from dataclasses import dataclass, replace
from typing import Any

from rl_core.cluster.layout import Layout, Shares, Slot, plan_layout
from rl_core.config.base import Section
from rl_core.config.recipe import Recipe
from rl_core.model.source import ModelSpec
from rl_core.run.memory.estimate import GIB, estimate_needs, largest_tensor_gib
from rl_core.run.memory.server import cache_bytes_per_gpu, weight_bytes_per_gpu
from rl_core.run.memory.tower import tower_size
from rl_core.run.memory.trainer import largest_rank, memory_by_stage

type Parts = dict[str, float]
"""GiB by the name of a part."""

# These are allowances for memory that is in no tensor. None of them has been measured on a GPU.
CONTEXT_GIB = 1.0
_NCCL_GIB = 1.5
_FRAGMENTATION = 0.05
_SLEEPING_VLLM_GIB = 2.0
_VLLM_WORKSPACE_GIB = 3.0
_HOST_PROCESS_GIB = 4.0

# These follow from limits in the code that holds the memory.
_EMBEDDED_CACHE_GIB = 4.0
_WEIGHT_FILE_GIB = 2.0
_BUCKET_GIB = 0.25
_CHECKSUM_GIB = 0.125
_CHECKPOINT_GIB_PER_RANK = 0.5


@dataclass(frozen=True)
class Footprint:
    training: Parts
    """It is the fullest of the trainer's GPUs."""
    generation: Parts
    """It is one of vLLM's GPUs while it generates. It is empty if Winnow starts no server."""
    vllm: Parts
    """It is the least that vLLM must hold inside its share of that GPU."""
    sync: Parts
    """It is a shared GPU while weights pass by IPC between engines that take turns, and is otherwise empty."""
    host: Parts
    """It is the first node."""


def estimate_footprint(recipe: Recipe, model: ModelSpec, layout: Layout, card_gib: float) -> Footprint:
    """The recipe's pack size and the layout are those that the budget chose."""
    training = trainer_parts(recipe, model, layout)
    generation = {}
    if layout.servers:
        share = layout.shares.vllm or recipe.policy.generation.vllm_cfg.share
        generation = {"vllm_share": share * card_gib} | outside_share(model, layout)
    if layout.takes_turns:
        generation["offloaded_trainer"] = parked_trainer(recipe, model, layout)
    elif layout.shares_gpus:
        trainer_gib = sum(training.values())
        training["vllm"] = sum(generation.values())
        generation["trainer"] = trainer_gib
    return Footprint(
        training=_without_zeros(training),
        generation=_without_zeros(generation),
        vllm=vllm_parts(recipe, model, layout) if layout.servers else {},
        sync=sync_parts(recipe, model, layout),
        host=_without_zeros(_host(recipe, model, layout)),
    )


def with_pack_tokens(recipe: Recipe, pack_tokens: int) -> Recipe:
    return with_settings(recipe, {"policy.sequence_packing.train_mb_tokens": pack_tokens})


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


def trainer_parts(recipe: Recipe, model: ModelSpec, layout: Layout) -> Parts:
    """Counts the fullest of the trainer's GPUs in a step, without a vLLM that is awake."""
    tensors = largest_rank(recipe, model, layout.ranks)
    parts = {name: size / GIB for name, size in tensors.on_gpu.items()}
    parts["cuda_overhead"] = trainer_outside_tensors(layout) + _FRAGMENTATION * tensors.total / GIB
    if layout.takes_turns:
        parts["sleeping_vllm"] = _SLEEPING_VLLM_GIB
    if layout.backend == "transformers":
        parts["embedded_generator"] = _weights_gib(recipe, model) + _encoding_gib(recipe, model) + _EMBEDDED_CACHE_GIB
    # A sync runs between steps, so its tensors take the place of a pack's.
    beyond_pack = max(0, _sending_gib(model, layout) - parts["activations"] - parts["logits"])
    parts["weight_transfer"] = _buffers_gib(layout) + beyond_pack
    return parts


def parked_trainer(recipe: Recipe, model: ModelSpec, layout: Layout) -> float:
    """Counts what a rank holds of its GPU in vLLM's turn."""
    staying = max(stage.staying(layout.shares) for stage in memory_by_stage(recipe, model, layout.ranks))
    return trainer_outside_tensors(layout) + _buffers_gib(layout) + (1 + _FRAGMENTATION) * staying / GIB


def trainer_outside_tensors(layout: Layout) -> float:
    return CONTEXT_GIB + _NCCL_GIB if layout.ranks > 1 else CONTEXT_GIB


def outside_share(model: ModelSpec, layout: Layout) -> Parts:
    """Counts what a worker of vLLM needs on top of its share, which it fills with the cache."""
    receiving = {
        "ipc": _BUCKET_GIB + _tensors_in_transit_gib(model),
        "nccl": _buffers_gib(layout) + _NCCL_GIB + _tensors_in_transit_gib(model),
    }
    return {"cuda_overhead": CONTEXT_GIB, "weight_transfer": receiving.get(layout.weight_transport, 0) + _CHECKSUM_GIB}


def sync_parts(recipe: Recipe, model: ModelSpec, layout: Layout) -> Parts:
    """Counts the moment in which vLLM has woken its weights, and the trainer's have not left yet."""
    if not (layout.takes_turns and layout.weight_transport == "ipc"):
        return {}
    keeping = replace(layout, shares=Shares(stays="weights")) if layout.shares.stays == "nothing" else layout
    vllm = vllm_parts(recipe, model, layout)
    return {
        "trainer": parked_trainer(recipe, model, keeping) + _sending_gib(model, layout),
        "vllm": vllm["weights"] + vllm["workspace"] + sum(outside_share(model, layout).values()),
    }


def vllm_parts(recipe: Recipe, model: ModelSpec, layout: Layout) -> Parts:
    return {
        "weights": weight_bytes_per_gpu(model, layout.server_size) / GIB + _tower_gib(recipe, model),
        "workspace": _VLLM_WORKSPACE_GIB + _encoding_gib(recipe, model),
        "cache_of_one_context": cache_bytes_per_gpu(recipe, model, layout.server_size) / GIB,
    }


def _host(recipe: Recipe, model: ModelSpec, layout: Layout) -> Parts:
    """Counts the first node, which has the flow and the first pipeline stage."""
    ranks_here = _gpus_on_first_node(layout.trainer)
    has_own_hosts = recipe.cluster.trainer_pool or recipe.cluster.generator_pool
    workers_here = 0 if has_own_hosts else _gpus_on_first_node(layout.servers)
    parts = {"processes": _HOST_PROCESS_GIB * (1 + ranks_here + workers_here)}
    stages = memory_by_stage(recipe, model, layout.ranks)
    ranks_per_stage = layout.ranks // len(stages)
    ranks = [stages[rank // ranks_per_stage] for rank in range(ranks_here)]
    parts["optimizer"] = sum(rank.optimizer_on_host for rank in ranks) / GIB
    served_gib = workers_here * vllm_parts(recipe, model, layout)["weights"] if workers_here else 0
    if layout.takes_turns:
        parts["offload"] = sum(rank.state - rank.staying(layout.shares) for rank in ranks) / GIB
        parts["sleeping_vllm"] = served_gib
    if layout.weight_transport == "patches":  # The sender keeps its stage's last weights, and each worker its own.
        parts["weight_transfer"] = _weights_gib(recipe, model) / len(stages) + served_gib
    else:
        parts["weight_transfer"] = _host_transfer_gib(recipe, model, layout)
    parts["checkpoint"] = ranks_here * _CHECKPOINT_GIB_PER_RANK if recipe.checkpointing.enabled else 0
    return parts


def _host_transfer_gib(recipe: Recipe, model: ModelSpec, layout: Layout) -> float:
    generation = recipe.policy.generation
    if _uses_nccl(recipe):  # The first sync also hashes copies in main memory.
        return _tensors_in_transit_gib(model)
    folders_gib = estimate_needs(recipe, model, layout).weight_transfer_gib
    if not folders_gib:
        return 0
    in_memory = recipe.cluster.on_one_host and not (generation.weights_dir or generation.vllm_cfg.urls)
    file_gib = min(_weights_gib(recipe, model), _WEIGHT_FILE_GIB + largest_tensor_gib(model))
    return file_gib + folders_gib if in_memory else file_gib


def _buffers_gib(layout: Layout) -> float:
    """Counts the buckets that a transport keeps on each rank for the whole run."""
    return {"ipc": _BUCKET_GIB, "nccl": 2 * _BUCKET_GIB}.get(layout.weight_transport, 0)


def _sending_gib(model: ModelSpec, layout: Layout) -> float:
    """Counts a rank's tensors in a sync. A checksum joins a parameter's pieces into one more copy."""
    checksums = largest_tensor_gib(model) + _CHECKSUM_GIB if layout.backend == "vllm" else 0
    return _tensors_in_transit_gib(model) + checksums


def _uses_nccl(recipe: Recipe) -> bool:
    return recipe.policy.generation.weight_transport == "nccl"


def _weights_gib(recipe: Recipe, model: ModelSpec) -> float:
    return model.family.count_parameters(model.config) * model.dtype.itemsize / GIB + _tower_gib(recipe, model)


def _tower_gib(recipe: Recipe, model: ModelSpec) -> float:
    return tower_size(recipe.policy, model).parameters * model.dtype.itemsize / GIB


def _encoding_gib(recipe: Recipe, model: ModelSpec) -> float:
    """Counts what a generator needs while it encodes the largest image."""
    return tower_size(recipe.policy, model).encoding * model.dtype.itemsize / GIB


def _tensors_in_transit_gib(model: ModelSpec) -> float:
    """One tensor is still held while the next arrives."""
    return 2 * largest_tensor_gib(model)


def _gpus_on_first_node(slots: list[Slot]) -> int:
    return sum(len(slot.gpus) for slot in slots if slot.node == 0)


def _without_zeros(parts: Parts) -> Parts:
    return {name: size for name, size in parts.items() if size}
