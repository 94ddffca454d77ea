"""Estimates a run's needs of memory and disk from the model's shape. CUDA's own overhead is left out."""

from dataclasses import dataclass

from rl_core.cluster.layout import Layout
from rl_core.config.recipe import Recipe
from rl_core.model.source import ModelSpec
from rl_core.run.trainer_memory import adam_bytes, largest_rank

GIB = 2**30


@dataclass(frozen=True)
class Estimate:
    parameters: int
    trainer_gib_per_gpu: float
    generator_weights_gib_per_gpu: float
    checkpoint_gib: float
    disk_gib: float
    """It covers the checkpoints that are kept, one that is being written, and the final weights."""
    weight_transfer_gib: float


def estimate_needs(recipe: Recipe, model: ModelSpec, layout: Layout) -> Estimate:
    parameters = model.family.count_parameters(model.config)
    weight_bytes = parameters * model.dtype.itemsize
    checkpoint_bytes = weight_bytes + parameters * adam_bytes(model)
    checkpoints = recipe.checkpointing.keep_top_k + 2 if recipe.checkpointing.enabled else 0
    trainer_bytes = largest_rank(recipe, model, layout.ranks).total
    syncs_through_files = layout.backend == "vllm" or layout.ranks > 1
    return Estimate(
        parameters=parameters,
        trainer_gib_per_gpu=trainer_bytes / GIB,
        generator_weights_gib_per_gpu=weight_bytes / recipe.policy.generation.vllm_cfg.tensor_parallel_size / GIB,
        checkpoint_gib=checkpoint_bytes / GIB,
        disk_gib=(checkpoints * checkpoint_bytes + weight_bytes) / GIB,
        weight_transfer_gib=2 * weight_bytes / GIB if syncs_through_files else 0.0,
    )
