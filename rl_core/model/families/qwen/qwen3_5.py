"""Qwen3.5: gated delta layers with some gated attention between them, dense or with experts.

Its published checkpoints nest the language model beside a vision tower. The `_text` types hold it alone.
"""

from dataclasses import replace
from typing import Any

from rl_core.model.families.dense import (
    ATTENTION_NORM,
    MLP_WEIGHTS,
    QK_NORMS,
    attention_weights,
    mlp_weights,
    same_in_vllm,
    weights_outside_layers,
)
from rl_core.model.families.family import ATTENTION, DELTA, MIXTURE, MLP, Experts, Family, WeightRule
from rl_core.model.families.mixture import MIXTURE_NORM, routed_weights
from rl_core.model.families.qwen.qwen3_vl import QWEN_VISION
from rl_core.model.families.serving import Serving, VllmParameter

_MIXERS = {"full_attention": ATTENTION, "linear_attention": DELTA}
_DELTA_SIZES = ("conv_kernel_dim", "key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")


def _value_width(config: Any) -> int:
    return int(config.linear_num_value_heads * config.linear_value_head_dim)


def _qkv_rows(config: Any) -> tuple[int, int, int]:
    key_width = config.linear_num_key_heads * config.linear_key_head_dim
    return key_width, key_width, _value_width(config)


def _in_proj_rows(config: Any) -> tuple[tuple[int, ...], ...]:
    heads = config.linear_num_value_heads
    return _qkv_rows(config), (_value_width(config),), (heads,), (heads,)


def _options(config: Any) -> dict[str, Any]:
    delta_sizes = {f"linear_{size}": getattr(config, f"linear_{size}") for size in _DELTA_SIZES}
    return delta_sizes | {"qk_layernorm": True, "attention_output_gate": True, "layernorm_zero_centered_gamma": True}


def _experts(config: Any) -> Experts:
    return Experts(
        count=config.num_experts,
        top_k=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        shared_width=config.shared_expert_intermediate_size,
        shared_gate=True,
    )


_DELTA_WEIGHTS = (
    same_in_vllm("input_layernorm", "input_layernorm", DELTA),
    WeightRule(
        megatron="self_attention.in_proj",
        hf=tuple(f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "b", "a")),
        vllm="linear_attn.in_proj_qkvz",
        layer=DELTA,
        sections=_in_proj_rows,
        split_dim=0,
        split_unit="linear_num_key_heads",
        width=lambda config: sum(map(sum, _in_proj_rows(config))),
    ),
    same_in_vllm(
        "self_attention.conv1d", "linear_attn.conv1d", DELTA, sections=lambda config: (_qkv_rows(config),), split_dim=0
    ),
    same_in_vllm("self_attention.A_log", "linear_attn.A_log", DELTA, is_tensor=True, split_dim=0, float32=True),
    same_in_vllm("self_attention.dt_bias", "linear_attn.dt_bias", DELTA, is_tensor=True, split_dim=0, float32=True),
    same_in_vllm("self_attention.out_norm", "linear_attn.norm", DELTA, float32=True),
    same_in_vllm("self_attention.out_proj", "linear_attn.out_proj", DELTA, split_dim=1, width=_value_width),
)
_COMMON_WEIGHTS = (
    *_DELTA_WEIGHTS,
    ATTENTION_NORM,
    *attention_weights(gated=True),
    *QK_NORMS,
    *weights_outside_layers(),
)
_MIXTURE_WEIGHTS = (
    MIXTURE_NORM,
    *routed_weights(_experts),
    *mlp_weights("mlp.shared_experts", "mlp.shared_expert", MIXTURE, size="shared_expert_intermediate_size"),
    same_in_vllm(
        "mlp.shared_experts.gate_weight",
        "mlp.shared_expert_gate.weight",
        MIXTURE,
        is_tensor=True,
        width=lambda config: 1,
    ),
)
_GATES_IN_VLLM = VllmParameter("linear_attn.in_proj_ba", ("linear_attn.in_proj_b", "linear_attn.in_proj_a"))
# vLLM builds the tower before it drops it. In `data` mode, the number of ranks need not divide the tower's heads.
_WITHOUT_VISION = {"language_model_only": True, "mm_encoder_tp_mode": "data"}
_TEXT_SERVING = Serving(parameters=lambda config: (_GATES_IN_VLLM,))

QWEN3_5 = Family(
    model_type="qwen3_5",
    layer_pattern=lambda config: "".join(_MIXERS[kind] + MLP for kind in config.layer_types),
    megatron_options=_options,
    weights=(*_COMMON_WEIGHTS, *MLP_WEIGHTS),
    unsupported=("attention_bias",),
    rotary="qwen3_5.modeling_qwen3_5:Qwen3_5TextRotaryEmbedding",
    hf_roots=("model.language_model", "model"),
    serving=replace(_TEXT_SERVING, arguments=_WITHOUT_VISION, prefix="language_model."),
    vision=replace(QWEN_VISION, is_optional=True),
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    model_type="qwen3_5_moe",
    layer_pattern=lambda config: "".join(_MIXERS[kind] + MIXTURE for kind in config.layer_types),
    weights=(*_COMMON_WEIGHTS, *_MIXTURE_WEIGHTS),
    experts=_experts,
)
QWEN3_5_TEXT = replace(QWEN3_5, model_type="qwen3_5_text", serving=_TEXT_SERVING, vision=None)
QWEN3_5_MOE_TEXT = replace(QWEN3_5_MOE, model_type="qwen3_5_moe_text", serving=_TEXT_SERVING, vision=None)
