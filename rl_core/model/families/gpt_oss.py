"""gpt-oss: attention with sinks and, in every other layer, a sliding window, and mixtures with biases throughout."""

from dataclasses import replace
from typing import Any

from rl_core.model.families.dense import ATTENTION_WEIGHTS, same_in_vllm, weights_outside_layers, window_by_layer_type
from rl_core.model.families.family import ATTENTION, MIXTURE, Experts, Family, WeightRule
from rl_core.model.families.mixture import MIXTURE_NORM, routed_weights
from rl_core.model.families.serving import Serving

_ALPHA = 1.702
"""Older releases of transformers fix the activation's sharpness at this, and their config does not have it."""


def _experts(config: Any) -> Experts:
    return Experts(
        count=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        width=config.intermediate_size,
        clamped_swiglu=(getattr(config, "swiglu_alpha", _ALPHA), config.swiglu_limit),
    )


def _stacked(rule: WeightRule, name: str, **facts: Any) -> WeightRule:
    """Checkpoints hold the experts stacked. The name of a single expert's tensor is the one that vLLM takes."""
    single = "mlp.experts.{expert}." + rule.vllm.rpartition(".")[2]
    return replace(rule, hf=(single,), hf_stacked=f"mlp.experts.{name}", **facts)


def _bias(megatron: str, name: str, vllm: str, **facts: Any) -> WeightRule:
    rule = WeightRule(f"mlp.experts.{megatron}", (), f"mlp.experts.routed_experts.{vllm}", MIXTURE, is_tensor=True)
    return _stacked(rule, name, **facts)


def _renamed_in_vllm(rule: WeightRule) -> WeightRule:
    return replace(rule, vllm=rule.vllm.replace("self_attn.", "attn.").replace("embed_tokens", "embedding"))


_ROUTER, _FIRST_MATRIX, _SECOND_MATRIX = routed_weights(_experts)
_SINKS = same_in_vllm(
    "self_attention.core_attention.sinks",
    "self_attn.sinks",
    ATTENTION,
    is_tensor=True,
    split_dim=0,
    vllm_may_widen=True,
)

GPT_OSS = Family(
    model_type="gpt_oss",
    layer_pattern=lambda config: (ATTENTION + MIXTURE) * config.num_hidden_layers,
    megatron_options=lambda config: {"add_bias_linear": True, "softmax_type": "learnable"},
    weights=(
        *map(_renamed_in_vllm, (*ATTENTION_WEIGHTS, _SINKS, *weights_outside_layers())),
        MIXTURE_NORM,
        replace(_ROUTER, hf=("mlp.router",), vllm="mlp.router"),
        _stacked(_FIRST_MATRIX, "gate_up_proj", transposed=True),
        _stacked(_SECOND_MATRIX, "down_proj", transposed=True),
        _bias("first.bias", "gate_up_proj_bias", "w13_bias", vllm_expert_dim=0),
        _bias("second.bias", "down_proj_bias", "w2_bias"),
    ),
    unsupported=(),
    required={"attention_bias": True},
    experts=_experts,
    window=window_by_layer_type,
    rotary="gpt_oss.modeling_gpt_oss:GptOssRotaryEmbedding",
    serving=Serving(reloads_stacked_experts=False, loads_fp8=False),
)
