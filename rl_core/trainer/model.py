"""Builds a Hugging Face architecture from Megatron's layers, and runs a pack through it."""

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

from rl_core.config.policy import Megatron
from rl_core.model.source import ModelSpec
from rl_core.trainer.attention import PackedAttention, PackLayout
from rl_core.trainer.logprobs import token_logprobs
from rl_core.trainer.packing import Pack


def build_model(model: ModelSpec, settings: Megatron, device: torch.device) -> Any:
    """This rank's part, without weights. Megatron counts attention (*) and the MLP (-) as a layer each."""
    source = model.config
    each, extra = divmod(source.num_hidden_layers, settings.pipeline_model_parallel_size)
    stages = ["*-" * (each + (stage < extra)) for stage in range(settings.pipeline_model_parallel_size)]
    network = HybridModel(
        _config(model, settings),
        _stack(qk_norm=source.model_type == "qwen3"),
        source.vocab_size,
        model.context,
        hybrid_layer_pattern="|".join(stages),
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=source.tie_word_embeddings,
        position_embedding_type="none",
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )
    return network.to(device, model.dtype)  # the local RMSNorm ignores params_dtype


class Forward:
    """Gives a pack's logprobs on the last pipeline stage, and its hidden states on the others."""

    def __init__(self, model: ModelSpec, temperature: float, device: torch.device) -> None:
        self.temperature, self.device = temperature, device
        self.rotary = LlamaRotaryEmbedding(model.config).to(device)  # Qwen's is the same
        self.like = torch.empty(0, dtype=model.dtype, device=device)

    def __call__(self, network: Any, pack: Pack) -> Tensor:
        ids, positions, sources, targets = (
            torch.from_numpy(array).to(self.device) for array in (pack.ids, pack.positions, pack.sources, pack.targets)
        )
        cos, sin = self.rotary(self.like, positions[None])

        def head(hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, **_: Any) -> Tensor:
            weight = output_layer.weight if output_weight is None else output_weight
            group = parallel_state.get_tensor_model_parallel_group()
            return token_logprobs(
                hidden_states[:, 0].index_select(0, sources), weight, targets, self.temperature, group
            )

        layout = PackLayout(pack.segments, cos[0], sin[0])
        output: Tensor = network(ids[None], None, None, packed_seq_params=layout, output_processor=head)
        return output


def _config(model: ModelSpec, settings: Megatron) -> Any:
    source = model.config
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 2}
    return TransformerConfig(
        num_layers=2 * source.num_hidden_layers,
        hidden_size=source.hidden_size,
        ffn_hidden_size=source.intermediate_size,
        num_attention_heads=source.num_attention_heads,
        num_query_groups=source.num_key_value_heads,
        kv_channels=model.head_size,
        normalization="RMSNorm",
        layernorm_epsilon=source.rms_norm_eps,
        qk_layernorm=source.model_type == "qwen3",
        add_qkv_bias=source.model_type == "qwen2",
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=model.dtype,
        pipeline_dtype=model.dtype,
        bf16=model.dtype == torch.bfloat16,
        use_cpu_initialization=True,
        perform_initialization=False,
        is_hybrid_model=True,
        tensor_model_parallel_size=settings.tensor_model_parallel_size,
        pipeline_model_parallel_size=settings.pipeline_model_parallel_size,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # unused, but the default refuses variable lengths
        batch_p2p_sync=False,
        calculate_per_token_loss=True,  # or Megatron would divide by each rank's number of micro-batches
        finalize_model_grads_func=finalize_model_grads,
        **(recompute if settings.activation_checkpointing else {}),
    )


def _stack(*, qk_norm: bool) -> Any:
    layer = get_gpt_layer_local_submodules(normalization="RMSNorm", qk_layernorm=qk_norm)
    layer.self_attention.submodules.core_attention = PackedAttention

    def half(*parts: str) -> Any:
        chosen = TransformerLayerSubmodules(**{part: getattr(layer, part) for part in parts})
        return ModuleSpec(TransformerLayer, submodules=chosen)

    halves = HybridStackSubmodules(
        attention_layer=half("input_layernorm", "self_attention", "self_attn_bda"),
        mlp_layer=half("pre_mlp_layernorm", "mlp", "mlp_bda"),
        final_norm=layer.input_layernorm,
    )
    return ModuleSpec(HybridStack, submodules=halves)
