"""Rough needs of memory and disk, counted from the model's shape. They leave out CUDA's own overhead."""

from dataclasses import dataclass

from rl_core.cluster.layout import Layout
from rl_core.config.recipe import Recipe
from rl_core.model.source import ModelSpec

_GIB = 2**30


@dataclass(frozen=True)
class Estimate:
    parameters: int
    trainer_gib_per_gpu: float
    generator_weights_gib_per_gpu: float
    checkpoint_gib: float
    disk_gib: float
    """The checkpoints kept, one being written, and the final weights."""
    weight_transfer_gib: float


def estimate_needs(recipe: Recipe, model: ModelSpec, layout: Layout) -> Estimate:
    config, megatron, width = model.config, recipe.policy.megatron_cfg, model.dtype.itemsize
    tensor, pipeline = megatron.tensor_model_parallel_size, megatron.pipeline_model_parallel_size
    attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * model.head_size
    layer = config.hidden_size * (attention + 3 * config.intermediate_size)
    embeddings = config.vocab_size * config.hidden_size * (1 if config.tie_word_embeddings else 2)
    parameters = config.num_hidden_layers * layer + embeddings

    copies = 2 if recipe.loss_fn.reference_policy_kl_penalty else 1
    sharers = layout.ranks // (tensor * pipeline) if megatron.optimizer.use_distributed_optimizer else 1
    adam = 8 if width == 4 else 12  # its two moments, and master weights unless they are the weights
    state = parameters / (tensor * pipeline) * (copies * width + 4 + adam / sharers)

    # The first pipeline stage holds as many packs as there are stages, so splitting by layer saves no activations.
    packing = recipe.policy.sequence_packing
    tokens = max(packing.train_mb_tokens if packing.enabled else 0, model.context)
    one_layer = 4 * config.hidden_size + (2 * attention + 4 * config.intermediate_size) / tensor
    kept = config.hidden_size if megatron.activation_checkpointing else one_layer
    activations = tokens * width * (config.num_hidden_layers * kept + one_layer)
    head = 6 * config.vocab_size * config.hidden_size / tensor  # its gradient, while chunks are summed

    weights, checkpoint = parameters * width, parameters * (width + adam)
    checkpoints = recipe.checkpointing.keep_top_k + 2 if recipe.checkpointing.enabled else 0
    through_files = layout.backend == "vllm" or layout.ranks > 1
    return Estimate(
        parameters=parameters,
        trainer_gib_per_gpu=(state + activations + head) / _GIB,
        generator_weights_gib_per_gpu=weights / recipe.policy.generation.vllm_cfg.tensor_parallel_size / _GIB,
        checkpoint_gib=checkpoint / _GIB,
        disk_gib=(checkpoints * checkpoint + weights) / _GIB,
        weight_transfer_gib=2 * weights * through_files / _GIB,
    )
