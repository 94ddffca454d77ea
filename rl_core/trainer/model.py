"""Builds a model of any family from Megatron's layers."""

from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.random import initialize_rng_tracker
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from torch import Tensor

from rl_core.config.policy.parallelism import Parallelism
from rl_core.config.policy.trainer import Megatron
from rl_core.model.families.family import ATTENTION, DELTA, MAMBA, MLP, TOWER_MODULE, in_megatron, key_heads
from rl_core.model.source import ModelSpec
from rl_core.model.tower import Tower
from rl_core.trainer.kernels.choice import Kernels
from rl_core.trainer.kernels.layers import fuse_additions_with_norms, fuse_weight_gradients
from rl_core.trainer.kernels.proofs import ScanShape, Shape
from rl_core.trainer.layers.gemma4.inputs import attach_layer_inputs
from rl_core.trainer.layers.specs import has_output_norms, has_variants, layer_specs, layer_windows
from rl_core.trainer.state.weights import network_weights
from rl_core.trainer.vision.deepstack import add_deepstack


def _squared_relu(hidden: Tensor) -> Tensor:
    return hidden.relu().square()


_ACTIVATIONS = {
    "silu": torch.nn.functional.silu,
    "relu2": _squared_relu,
    "gelu_pytorch_tanh": partial(torch.nn.functional.gelu, approximate="tanh"),
}


def build_network(model: ModelSpec, settings: Megatron, device: torch.device, kernels: Kernels) -> Any:
    """Builds this rank's part of the model, without its weights."""
    initialize_rng_tracker(inference_rng_tracker=True, force_reset=True)  # Nothing here is random, so none is seeded.
    config = megatron_config(model, settings)
    network = HybridModel(
        config,
        layer_specs(model, config, kernels),
        model.config.vocab_size,
        model.context,
        hybrid_layer_pattern=_pattern_by_stage(model, settings.parallelism),
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=model.config.tie_word_embeddings,
        position_embedding_type="none",  # `PackedAttention` applies RoPE itself.
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    ).to(device, model.dtype)
    # The generators round this factor to the model's precision.
    multiplier = torch.tensor(model.family.multipliers(model.config).embedding, dtype=model.dtype, device="cpu").item()
    if network.pre_process and multiplier != 1:
        network.embedding.register_forward_hook(lambda _module, _inputs, embedded: embedded * multiplier)
    if network.pre_process and has_variants(model):
        attach_layer_inputs(network, model, device)
    for weight in network_weights(network, model):
        if weight.rule.float32:
            weight.tensor.data = weight.tensor.data.float()
        if settings.freeze_moe_router and weight.rule.megatron.startswith("mlp.router"):
            weight.tensor.requires_grad_(False)
    if add_gradient := kernels.fused.get("weight_gradients"):
        fuse_weight_gradients(network, add_gradient)
    if add_and_normalise := kernels.fused.get("norm"):
        fuse_additions_with_norms(network, add_and_normalise, apart=_deepstack_layers(network, model))
    if model.vision and network.pre_process:
        network.add_module(TOWER_MODULE, _build_tower(model, settings).to(device))
        add_deepstack(_deepstack_layers(network, model))
    return network


def _build_tower(model: ModelSpec, settings: Megatron) -> Tower:
    """Every rank of the first stage holds the whole tower."""
    tower = Tower(model).requires_grad_(not settings.freeze_vision_tower)
    for parameter in tower.parameters():
        parameter.sum_gradients_across_tp_domain = True  # type: ignore[attr-defined]
    return tower


def _deepstack_layers(network: Any, model: ModelSpec) -> list[Any]:
    """Returns this rank's layers to whose output image features are added. Each ends a layer of the checkpoint."""
    if not (model.vision and network.pre_process):
        return []
    step = model.family.megatron_layers_per_layer(model.config)
    return list(network.decoder.layers)[step - 1 :: step][: model.vision.deepstack(model.whole_config)]


def kernel_shape(model: ModelSpec, settings: Megatron, device: torch.device) -> Shape:
    """Returns the sizes with which this rank's part of the model calls the kernels, and which of them it can use."""
    config = megatron_config(model, settings)
    pattern = model.family.layer_pattern(model.config)
    head_ranks = config.tensor_model_parallel_size * config.context_parallel_size
    groups = max(1, config.num_query_groups // head_ranks)
    has_plain_heads = (
        ATTENTION in pattern
        and not has_variants(model)
        and model.rotary_width == config.kv_channels
        and not (config.attention_output_gate or config.layernorm_zero_centered_gamma)
        and config.num_query_groups >= config.tensor_model_parallel_size
        and config.context_parallel_size == 1
    )
    has_swiglu = config.gated_linear_unit and config.activation_func is _ACTIVATIONS["silu"]
    if model.experts and model.experts.clamped_swiglu:
        has_swiglu = False
    mlp_width = config.ffn_hidden_size // config.tensor_model_parallel_size
    return Shape(
        groups=groups,
        queries_per_group=config.num_attention_heads // head_ranks // groups,
        head_size=config.kv_channels,
        mlp_width=mlp_width if MLP in pattern or not model.experts else model.experts.width,
        has_head_norms=config.qk_layernorm,
        dtype=model.dtype,
        device=device,
        has_plain_heads=has_plain_heads,
        has_swiglu=has_swiglu,
        expert_shape=(model.experts.width, model.experts.latent_width or config.hidden_size) if model.experts else None,
        scan=_scan_shape(model, config, head_ranks),
        hidden_size=config.hidden_size,
        experts_per_token=model.experts.top_k if model.experts else 0,
        has_plain_residual=model.family.multipliers(model.config).residual == 1 and not has_output_norms(model),
        recomputes_each_layer_apart=config.recompute_num_layers == 1,
        has_centred_norms=config.layernorm_zero_centered_gamma,
        has_windows=any(layer_windows(model)),
        has_sinks=config.softmax_type == "learnable",
        has_float32_logits=model.float32_logits,
        logit_cap=model.family.logit_cap(model.config),
    )


def _scan_shape(model: ModelSpec, config: Any, head_ranks: int) -> ScanShape | None:
    pattern = model.family.layer_pattern(model.config)
    if DELTA in pattern:
        return ScanShape(
            config.linear_key_head_dim,
            config.linear_value_head_dim,
            has_delta_rule=True,
            heads=config.linear_num_value_heads // head_ranks,
            taps=config.linear_conv_kernel_dim,
        )
    if MAMBA in pattern:
        return ScanShape(
            config.mamba_state_dim,
            config.mamba_head_dim,
            has_delta_rule=False,
            heads=config.mamba_num_heads // head_ranks,
            taps=model.config.conv_kernel,
        )
    return None


def _pattern_by_stage(model: ModelSpec, parallelism: Parallelism) -> str:
    """Returns the family's layer pattern with a `|` between pipeline stages. No checkpoint layer is cut in two."""
    remaining = model.family.layers(model.config)
    stages = []
    for layers in parallelism.layers_per_stage(len(remaining)):
        stages.append("".join(remaining[:layers]))
        remaining = remaining[layers:]
    return in_megatron("|".join(stages))


def megatron_config(model: ModelSpec, settings: Megatron) -> Any:
    architecture = _architecture(model)
    recomputation = {}
    if settings.activation_checkpointing:
        recomputation = {
            "recompute_granularity": "full",
            "recompute_method": "uniform",
            "recompute_num_layers": model.family.megatron_layers_per_layer(model.config),
        }
    # A router must see each token on one rank only, so a mixture always divides the tokens too.
    divides_tokens = settings.sequence_parallel or model.experts is not None
    config_class = MLATransformerConfig if architecture.get("multi_latent_attention") else TransformerConfig
    return config_class(
        **architecture,
        **recomputation,
        **settings.parallelism.settings,
        expert_tensor_parallel_size=1,
        sequence_parallel=divides_tokens and settings.tensor_model_parallel_size > 1,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=model.dtype,
        pipeline_dtype=model.dtype,
        bf16=model.dtype == torch.bfloat16,
        use_cpu_initialization=True,
        perform_initialization=False,
        is_hybrid_model=True,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # It is unused, but the default refuses variable lengths.
        gdn_kernel_backend="torch",  # It is unused too, and the default needs a package.
        batch_p2p_sync=False,
        calculate_per_token_loss=True,  # Otherwise Megatron divides by each rank's number of micro-batches.
        finalize_model_grads_func=_sum_gradients,
    )


def _architecture(model: ModelSpec) -> dict[str, Any]:
    config = model.config
    architecture = {
        "num_layers": len(model.family.layer_pattern(config)),
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": getattr(config, "intermediate_size", None),
        "num_attention_heads": config.num_attention_heads,
        "num_query_groups": key_heads(config),
        "kv_channels": model.head_size,
        "normalization": "RMSNorm",
        "layernorm_epsilon": getattr(config, "rms_norm_eps", None),
        "add_bias_linear": False,
        "gated_linear_unit": True,
        "activation_func": "silu",
    }
    if experts := model.experts:
        architecture |= {
            "num_moe_experts": experts.count,
            "moe_router_topk": experts.top_k,
            "moe_ffn_hidden_size": experts.width,
            "moe_shared_expert_intermediate_size": experts.shared_width or None,
            "moe_router_dtype": "fp32",
            "moe_router_pre_softmax": True,  # `Router` does not read it, and without it Megatron refuses a top k of 1.
            "moe_router_load_balancing_type": "none",
        }
    architecture |= model.family.megatron_options(config)
    return architecture | {"activation_func": _ACTIVATIONS[architecture["activation_func"]]}


def _sum_gradients(networks: list[Any], _tokens: Tensor, **options: Any) -> None:
    """Finishes the sums over ranks. The loss is already a share of the whole, so nothing divides the gradient."""
    finalize_model_grads(networks, None, **options)
