"""Builds a model of any family from Megatron's layers, and runs a pack through it."""

from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_submodules
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer, TransformerLayerSubmodules
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from rl_core.config.parallelism import Parallelism
from rl_core.config.policy import Megatron
from rl_core.model.source import ModelSpec
from rl_core.trainer.attention import PackedAttention, PackLayout, attend_padded
from rl_core.trainer.kernels.choice import Kernels
from rl_core.trainer.kernels.layers import FusedMlp, FusedSelfAttention
from rl_core.trainer.kernels.proofs import Shape
from rl_core.trainer.kernels.upload import upload
from rl_core.trainer.logprobs import token_logprobs
from rl_core.trainer.packing import Pack


def kernel_shape(model: ModelSpec, settings: Megatron, device: torch.device) -> Shape:
    """Returns the sizes with which this rank's part of the model calls the kernels."""
    config = _megatron_config(model, settings)
    return Shape(
        groups=config.num_query_groups // config.tensor_model_parallel_size,
        queries_per_group=config.num_attention_heads // config.num_query_groups,
        head_size=config.kv_channels,
        mlp_width=config.ffn_hidden_size // config.tensor_model_parallel_size,
        has_head_norms=config.qk_layernorm,
        dtype=model.dtype,
        device=device,
    )


def build_network(model: ModelSpec, settings: Megatron, device: torch.device, kernels: Kernels) -> Any:
    """Builds this rank's part of the model, without its weights."""
    megatron_config = _megatron_config(model, settings)
    network = HybridModel(
        megatron_config,
        _layer_specs(megatron_config, kernels),
        model.config.vocab_size,
        model.context,
        hybrid_layer_pattern=_pattern_by_stage(model, settings.parallelism),
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=model.config.tie_word_embeddings,
        position_embedding_type="none",  # `PackedAttention` applies RoPE itself.
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )
    return network.to(device, model.dtype)  # Megatron's local RMSNorm ignores params_dtype.


class PackForward:
    """Runs a pack through a network. The last pipeline stage gives logprobs, and the others give hidden states."""

    def __init__(self, model: ModelSpec, temperature: float, device: torch.device, kernels: Kernels) -> None:
        self.temperature = temperature
        self.device = device
        self.token_logprobs = kernels.fused.get("logprobs", token_logprobs)
        self.rotary = LlamaRotaryEmbedding(model.config).to(device)  # Every family so far has this RoPE.
        self._dtype_example = torch.empty(0, dtype=model.dtype, device=device)

    def __call__(self, network: Any, pack: Pack) -> Tensor:
        ids, positions, sources, targets = (
            upload(array, self.device) for array in (pack.ids, pack.positions, pack.sources, pack.targets)
        )
        cos, sin = self.rotary(self._dtype_example, positions[None])

        def output_head(hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, **_: Any) -> Tensor:
            weight = output_layer.weight if output_weight is None else output_weight
            group = parallel_state.get_tensor_model_parallel_group()
            predicting = hidden_states.squeeze(1).index_select(0, sources)
            logprobs: Tensor = self.token_logprobs(predicting, weight, targets, self.temperature, group)
            return logprobs

        layout = PackLayout(pack.segments, cos[0], sin[0])
        output: Tensor = network(ids[None], None, None, packed_seq_params=layout, output_processor=output_head)
        return output


def _pattern_by_stage(model: ModelSpec, parallelism: Parallelism) -> str:
    """Returns the family's layer pattern with a `|` between pipeline stages. No checkpoint layer is cut in two."""
    remaining = model.family.layer_pattern(model.config)
    stages = []
    for layers in parallelism.layers_per_stage(model.config.num_hidden_layers):
        length = layers * model.family.megatron_layers_per_layer(model.config)
        stages.append(remaining[:length])
        remaining = remaining[length:]
    return "|".join(stages)


def _megatron_config(model: ModelSpec, settings: Megatron) -> Any:
    config = model.config
    architecture = {
        "num_layers": len(model.family.layer_pattern(config)),
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_attention_heads": config.num_attention_heads,
        "num_query_groups": config.num_key_value_heads,
        "kv_channels": model.head_size,
        "normalization": "RMSNorm",
        "layernorm_epsilon": config.rms_norm_eps,
        "add_bias_linear": False,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
    }
    architecture |= model.family.megatron_options(config)
    recomputation = {}
    if settings.activation_checkpointing:
        recomputation = {
            "recompute_granularity": "full",
            "recompute_method": "uniform",
            "recompute_num_layers": model.family.megatron_layers_per_layer(config),
        }
    return TransformerConfig(
        **architecture,
        **recomputation,
        **settings.parallelism.settings,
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
        batch_p2p_sync=False,
        calculate_per_token_loss=True,  # Otherwise Megatron divides by each rank's number of micro-batches.
        finalize_model_grads_func=_sum_gradients,
    )


def _sum_gradients(networks: list[Any], _tokens: Tensor, **options: Any) -> None:
    """Finishes the sums over ranks. The loss is already a share of the whole, so nothing divides the gradient."""
    finalize_model_grads(networks, None, **options)


def _layer_specs(megatron_config: Any, kernels: Kernels) -> Any:
    """Tells Megatron which modules make each kind of layer. Attention and the MLP are the halves of its GPT layer."""
    gpt_layer = get_gpt_layer_local_submodules(normalization="RMSNorm", qk_layernorm=megatron_config.qk_layernorm)
    attention = gpt_layer.self_attention
    attention.submodules.core_attention = partial(PackedAttention, kernels.fused.get("attention", attend_padded))
    if rope := kernels.fused.get("rope"):
        attention.module = FusedSelfAttention
        attention.params["rope"] = rope
    if swiglu := kernels.fused.get("swiglu"):
        gpt_layer.mlp = FusedMlp.builder(swiglu, gpt_layer.mlp.keywords["submodules"])

    def layer_of(*parts: str) -> Any:
        submodules = TransformerLayerSubmodules(**{part: getattr(gpt_layer, part) for part in parts})
        return ModuleSpec(TransformerLayer, submodules=submodules)

    layers = HybridStackSubmodules(
        attention_layer=layer_of("input_layernorm", "self_attention", "self_attn_bda"),
        mlp_layer=layer_of("pre_mlp_layernorm", "mlp", "mlp_bda"),
        final_norm=gpt_layer.input_layernorm,
    )
    return ModuleSpec(HybridStack, submodules=layers)
