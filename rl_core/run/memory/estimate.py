"""Estimates a run's needs of memory and disk from the model's shape. CUDA's own overhead is left out."""

from dataclasses import dataclass

from rl_core.cluster.layout import Layout
from rl_core.config.recipe import Recipe
from rl_core.model.adapters import adapter_entries
from rl_core.model.source import ModelSpec
from rl_core.run.memory.server import bytes_saved_by_fp8
from rl_core.run.memory.tower import tower_size
from rl_core.run.memory.trainer import adam_bytes, largest_rank

GIB = 2**30


@dataclass(frozen=True)
class Estimate:
    parameters: int
    trainer_gib_per_gpu: float
    checkpoint_gib: float
    disk_gib: float
    """It covers the checkpoints that are kept, one that is being written, and the final weights."""
    weight_transfer_gib: float
    """It is the size of the folders through which weights pass, which hold two versions."""
    active_parameters: int
    """One token uses this many. In a mixture they set the time of a step, and `parameters` set the memory."""
    weight_sync_gib: float
    """Each sync gives this much to each server."""
    largest_tensor_gib: float
    """A sync holds each tensor whole. A layer's experts count as one, as some checkpoints keep them."""


def estimate_needs(recipe: Recipe, model: ModelSpec, layout: Layout) -> Estimate:
    parameters = model.family.count_parameters(model.config) + tower_size(recipe.policy, model).parameters
    weight_bytes = parameters * model.dtype.itemsize
    sync_bytes = weight_bytes - bytes_saved_by_fp8(model) if recipe.generates else 0
    checkpoint_bytes = _trained_parameters(recipe, model) * (model.dtype.itemsize + adam_bytes(model))
    checkpoints = recipe.checkpointing.keep_top_k + 2 if recipe.checkpointing.enabled else 0
    trainer_bytes = largest_rank(recipe, model, layout.ranks).total
    syncs_through_files = layout.weight_transport == "folder" and (layout.backend == "vllm" or layout.ranks > 1)
    return Estimate(
        parameters=parameters,
        trainer_gib_per_gpu=trainer_bytes / GIB,
        checkpoint_gib=checkpoint_bytes / GIB,
        disk_gib=(checkpoints * checkpoint_bytes + weight_bytes) / GIB,
        weight_transfer_gib=2 * sync_bytes / GIB if syncs_through_files else 0.0,
        active_parameters=model.family.count_parameters(model.config, active=True),
        weight_sync_gib=sync_bytes / GIB,
        largest_tensor_gib=largest_tensor_gib(model),
    )


def _trained_parameters(recipe: Recipe, model: ModelSpec) -> float:
    peft = recipe.policy.megatron_cfg.peft
    if not peft.enabled:
        tower = 0 if recipe.policy.megatron_cfg.freeze_vision_tower else tower_size(recipe.policy, model).parameters
        return model.family.count_parameters(model.config) + tower
    pattern = model.family.layer_pattern(model.config)
    entries = adapter_entries(model.family, model.config, peft)
    return sum(pattern.count(str(rule.layer)) * count for rule, count in entries.items())


def largest_tensor_gib(model: ModelSpec) -> float:
    pattern = model.family.layer_pattern(model.config)
    experts = model.experts.count if model.experts else 0
    entries = max(
        rule.width(model.config) * rule.depth(model.config) * (experts if rule.is_routed else 1)
        for rule in model.family.weights
        if rule.layer is None or rule.layer in pattern
    )
    return entries * model.dtype.itemsize / GIB
