"""DeepSeek-V3 and Moonlight: latent attention, a few dense layers, and then mixtures with a shared expert."""

import math
from typing import Any

from rl_core.model.families.dense import MLP_WEIGHTS, same_in_vllm, weights_outside_layers
from rl_core.model.families.family import LATENT_ATTENTION, Family, WeightRule
from rl_core.model.families.mixture import DEEPSEEK_MIXTURE_WEIGHTS, deepseek_experts, deepseek_pattern
from rl_core.model.families.serving import Serving, VllmParameter


def _query_width(config: Any) -> int:
    return int(config.num_attention_heads * config.qk_head_dim)


def _softmax_scale(config: Any) -> float:
    """YaRN sharpens attention in this family by scaling its scores."""
    rope = config.rope_parameters
    sharpening = 1.0
    if rope["rope_type"] != "default" and rope["factor"] > 1:
        sharpening += 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])
    return sharpening**2 / math.sqrt(config.qk_head_dim)


def _options(config: Any) -> dict[str, Any]:
    return {
        "multi_latent_attention": True,
        "q_lora_rank": config.q_lora_rank,
        "kv_lora_rank": config.kv_lora_rank,
        "v_head_dim": config.v_head_dim,
        "qk_head_dim": config.qk_nope_head_dim,
        "qk_pos_emb_head_dim": config.qk_rope_head_dim,
        "kv_channels": config.qk_head_dim,
        "softmax_scale": _softmax_scale(config),
    }


def _latent(megatron: str, hf: str, **facts: Any) -> WeightRule:
    return same_in_vllm(f"self_attention.{megatron}", f"self_attn.{hf}", LATENT_ATTENTION, **facts)


_LATENT_ATTENTION_WEIGHTS = (
    same_in_vllm("input_layernorm", "input_layernorm", LATENT_ATTENTION),
    # A model has either the first matrix for its queries, or the two that follow.
    _latent(
        "linear_q_proj", "q_proj", split_dim=0, width=lambda config: _query_width(config) * (not config.q_lora_rank)
    ),
    _latent("linear_q_down_proj", "q_a_proj", width=lambda config: config.q_lora_rank or 0),
    _latent(
        "linear_q_up_proj", "q_b_proj", split_dim=0, width=_query_width, depth=lambda config: config.q_lora_rank or 0
    ),
    _latent("q_layernorm", "q_a_layernorm"),
    _latent(
        "linear_kv_down_proj", "kv_a_proj_with_mqa", width=lambda config: config.kv_lora_rank + config.qk_rope_head_dim
    ),
    _latent("kv_layernorm", "kv_a_layernorm"),
    _latent(
        "linear_kv_up_proj",
        "kv_b_proj",
        split_dim=0,
        width=lambda config: config.num_attention_heads * (config.qk_nope_head_dim + config.v_head_dim),
        depth=lambda config: config.kv_lora_rank,
    ),
    _latent(
        "linear_proj",
        "o_proj",
        split_dim=1,
        split_unit="num_attention_heads",
        width=lambda config: config.num_attention_heads * config.v_head_dim,
    ),
)


def _keys_by_head(config: Any, up_projection: Any) -> Any:
    by_head = up_projection.unflatten(0, (-1, config.qk_nope_head_dim + config.v_head_dim))
    return by_head[:, : config.qk_nope_head_dim]


def _values_by_head(config: Any, up_projection: Any) -> Any:
    by_head = up_projection.unflatten(0, (-1, config.qk_nope_head_dim + config.v_head_dim))
    return by_head[:, config.qk_nope_head_dim :].transpose(1, 2)


def _vllm_parameters(config: Any) -> tuple[VllmParameter, ...]:
    """vLLM decodes with copies of the up-projection's two halves, and fuses the down-projections if there are two."""
    copies = (
        VllmParameter("self_attn.mla_attn.mla_attn.W_UK_T", ("self_attn.kv_b_proj",), derive=_keys_by_head),
        VllmParameter("self_attn.mla_attn.mla_attn.W_UV", ("self_attn.kv_b_proj",), derive=_values_by_head),
    )
    fused = VllmParameter("self_attn.fused_qkv_a_proj", ("self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa"))
    return (*copies, fused) if config.q_lora_rank else copies


# transformers always routes like this. vLLM does so only if the config says it, and not every config does.
ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}

DEEPSEEK_V3 = Family(
    model_type="deepseek_v3",
    layer_pattern=lambda config: deepseek_pattern(config, LATENT_ATTENTION),
    megatron_options=_options,
    weights=(*_LATENT_ATTENTION_WEIGHTS, *MLP_WEIGHTS, *DEEPSEEK_MIXTURE_WEIGHTS, *weights_outside_layers()),
    unsupported=("attention_bias",),
    required={
        "hidden_act": "silu",
        "rope_interleave": True,
        **ROUTING,
        "moe_layer_freq": 1,
    },
    experts=deepseek_experts,
    rotary="deepseek_v3.modeling_deepseek_v3:DeepseekV3RotaryEmbedding",
    serving=Serving(arguments={"hf_overrides": ROUTING}, parameters=_vllm_parameters),
)
