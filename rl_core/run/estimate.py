"""Estimates a run's needs of memory and disk from the model's shape. CUDA's own overhead is left out."""

from dataclasses import dataclass

from rl_core.cluster.layout import Layout
from rl_core.config.recipe import Recipe
from rl_core.model.families.family import ATTENTION, MLP, OUTPUT_MODULE
from rl_core.model.source import ModelSpec

_GIB = 2**30
_GRADIENT_BYTES = 4
# The values that a layer keeps for the backward pass, for each token and each unit of its matrices' widths.
_KEPT_PER_WIDTH = {ATTENTION: 2, MLP: 4 / 3}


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
    checkpoint_bytes = weight_bytes + parameters * _adam_bytes(model)
    checkpoints = recipe.checkpointing.keep_top_k + 2 if recipe.checkpointing.enabled else 0
    trainer_bytes = _state_bytes(recipe, model, layout) + _activation_bytes(recipe, model)
    syncs_through_files = layout.backend == "vllm" or layout.ranks > 1
    return Estimate(
        parameters=parameters,
        trainer_gib_per_gpu=trainer_bytes / _GIB,
        generator_weights_gib_per_gpu=weight_bytes / recipe.policy.generation.vllm_cfg.tensor_parallel_size / _GIB,
        checkpoint_gib=checkpoint_bytes / _GIB,
        disk_gib=(checkpoints * checkpoint_bytes + weight_bytes) / _GIB,
        weight_transfer_gib=2 * weight_bytes / _GIB if syncs_through_files else 0.0,
    )


def _adam_bytes(model: ModelSpec) -> int:
    """Adam keeps two float32 moments for each parameter, and a master copy unless the weights are float32."""
    return 8 if model.precision == "float32" else 12


def _state_bytes(recipe: Recipe, model: ModelSpec, layout: Layout) -> float:
    """Counts one rank's weights, reference weights, gradient and optimizer state."""
    megatron = recipe.policy.megatron_cfg
    parallelism = megatron.parallelism
    copies = 2 if recipe.loss_fn.reference_policy_kl_penalty else 1
    adam_shards = parallelism.replicas(layout.ranks) if megatron.optimizer.use_distributed_optimizer else 1
    bytes_per_parameter = copies * model.dtype.itemsize + _GRADIENT_BYTES + _adam_bytes(model) / adam_shards
    return model.family.count_parameters(model.config) / parallelism.ranks_per_replica * bytes_per_parameter


def _activation_bytes(recipe: Recipe, model: ModelSpec) -> float:
    """Counts what one rank needs to put the largest pack through a backward pass.

    The first pipeline stage holds as many packs as there are stages, so pipeline parallelism saves nothing here.
    """
    config = model.config
    family = model.family
    megatron = recipe.policy.megatron_cfg
    packing = recipe.policy.sequence_packing
    tensor_ranks = megatron.parallelism.tensor
    tokens = max(packing.train_mb_tokens if packing.enabled else 0, model.context)

    split_values = sum(
        _KEPT_PER_WIDTH[symbol] * family.layer_width(symbol, config) for symbol in family.layer_pattern(config)
    )
    one_layer = 4 * config.hidden_size + split_values / config.num_hidden_layers / tensor_ranks
    kept_per_layer = config.hidden_size if megatron.activation_checkpointing else one_layer
    layer_bytes = tokens * model.dtype.itemsize * (config.num_hidden_layers * kept_per_layer + one_layer)
    # The output layer's gradient exists in both precisions while its chunks are summed.
    output_bytes = 6 * family.rule_for(OUTPUT_MODULE).width(config) * config.hidden_size / tensor_ranks
    return float(layer_bytes + output_bytes)
