"""Gemma 4's language model. Layers that see all tokens have larger heads than those with a sliding window.

The small models give each layer an embedding of its own, and their later layers use earlier layers' keys and values.
The mixture has routed experts beside each MLP. Checkpoints of the type `gemma4` nest the language model beside towers
for images and audio.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rl_core.model.families.dense import mlp_weights, same_in_vllm, weights_outside_layers, window_by_layer_type
from rl_core.model.families.family import (
    ATTENTION,
    GLOBAL_ATTENTION,
    KEYS_AS_VALUES,
    MIXTURE,
    MLP,
    SHARING_ATTENTION,
    SHARING_GLOBAL_ATTENTION,
    WIDE_MLP,
    Experts,
    Family,
    Heads,
    Multipliers,
    WeightRule,
)
from rl_core.model.families.mixture import routed_weights
from rl_core.model.families.serving import Serving, VllmParameter

_SLIDING = "sliding_attention"
_FULL = "full_attention"


def _pattern(config: Any) -> str:
    first_sharing = config.num_hidden_layers - config.num_kv_shared_layers
    own = {_SLIDING: ATTENTION, _FULL: KEYS_AS_VALUES if config.attention_k_eq_v else GLOBAL_ATTENTION}
    sharing = {_SLIDING: SHARING_ATTENTION, _FULL: SHARING_GLOBAL_ATTENTION}
    pattern = ""
    for number, kind in enumerate(config.layer_types):
        if number < first_sharing:
            pattern += own[kind] + (MIXTURE if config.enable_moe_block else MLP)
        else:
            pattern += sharing[kind] + (WIDE_MLP if config.use_double_wide_mlp else MLP)
    return pattern


def _experts(config: Any) -> Experts | None:
    if not config.enable_moe_block:
        return None
    return Experts(count=config.num_experts, top_k=config.top_k_experts, width=config.moe_intermediate_size)


def _problem(config: Any) -> str | None:
    kinds = config.layer_types
    if config.use_bidirectional_attention == "all":
        return "sets use_bidirectional_attention to all, which Winnow does not support"
    if config.hidden_size_per_layer_input and config.vocab_size_per_layer_input != config.vocab_size:
        return "has a vocab_size_per_layer_input that is not its vocab_size"
    if config.enable_moe_block != (config.num_experts is not None):
        return "sets only one of enable_moe_block, which transformers reads, and num_experts, which vLLM reads"
    if config.enable_moe_block and config.num_kv_shared_layers:
        return "sets both enable_moe_block and num_kv_shared_layers, which Winnow does not support"
    if set(kinds[: max(0, len(kinds) - config.num_kv_shared_layers)]) != set(kinds):
        return "has a num_kv_shared_layers that leaves some layers no earlier one of their kind to share with"
    layers = config.per_layer_config
    shapes = {(kind, layer.head_dim, layer.num_key_value_heads) for kind, layer in zip(kinds, layers, strict=True)}
    if len(shapes) > len(set(kinds)) or set(config.per_layer_attributes or ()) - {"head_dim", "num_key_value_heads"}:
        return "has a per_layer_config that does more than give each kind of attention its heads"
    return None


def _attention_weights(layer: str, kind: str, parts: str) -> tuple[WeightRule, ...]:
    """Returns the rules of one variant of attention. `parts` has a letter for each projection that it has."""

    def heads(config: Any) -> Heads:
        sizes = config.per_layer_config[config.layer_types.index(kind)]
        return Heads(sizes.head_dim, sizes.num_key_value_heads)

    def rows(config: Any) -> tuple[tuple[int], ...]:
        sizes = heads(config)
        return tuple((sizes.size * (config.num_attention_heads if part == "q" else sizes.keys),) for part in parts)

    return (
        same_in_vllm("input_layernorm", "input_layernorm", layer),
        WeightRule(
            megatron="self_attention.linear_qkv",
            hf=tuple(f"self_attn.{part}_proj" for part in parts),
            vllm="self_attn.q_proj" if parts == "q" else "self_attn.qkv_proj",
            layer=layer,
            sections=rows,
            split_dim=0,
            split_unit="num_attention_heads",
            width=lambda config: sum(map(sum, rows(config))),
            heads=heads,
        ),
        *(same_in_vllm(f"self_attention.{part}_layernorm", f"self_attn.{part}_norm", layer) for part in parts[:2]),
        same_in_vllm(
            "self_attention.linear_proj",
            "self_attn.o_proj",
            layer,
            split_dim=1,
            split_unit="num_attention_heads",
            width=lambda config: config.num_attention_heads * heads(config).size,
        ),
        same_in_vllm("output_norm", "post_attention_layernorm", layer),
    )


def _input_width(config: Any) -> int:
    """Returns the width of a layer's own embedding, which is 0 in a model without them."""
    return int(config.hidden_size_per_layer_input or 0)


def _all_inputs_width(config: Any) -> int:
    return int(config.num_hidden_layers) * _input_width(config)


def _with_inputs(size: str) -> Callable[[Any], int]:
    return lambda config: getattr(config, size) if _input_width(config) else 0


def _feed_forward_weights(layer: str) -> tuple[WeightRule, ...]:
    """Returns the rules of a layer's MLP, and of all that follows it."""
    return (
        same_in_vllm("pre_mlp_layernorm", "pre_feedforward_layernorm", layer),
        *mlp_weights("mlp.dense" if layer == MIXTURE else "mlp", layer=layer, copies=2 if layer == WIDE_MLP else 1),
        same_in_vllm("output_norm", "post_feedforward_layernorm", layer),
        same_in_vllm("own_input.per_layer_input_gate", "per_layer_input_gate", layer, width=_input_width),
        same_in_vllm(
            "own_input.per_layer_projection",
            "per_layer_projection",
            layer,
            width=_with_inputs("hidden_size"),
            depth=_input_width,
        ),
        same_in_vllm("own_input.norm", "post_per_layer_input_norm", layer),
        same_in_vllm("layer_scalar", "layer_scalar", layer, is_tensor=True),
    )


_ROUTER, *_ROUTED_WEIGHTS = routed_weights(_experts, module="")
_MIXTURE_WEIGHTS = (
    replace(_ROUTER, hf=("router.proj",), vllm="router.proj"),
    same_in_vllm("mlp.router.scale", "router.scale", MIXTURE, is_tensor=True),
    same_in_vllm("mlp.router.expert_scale", "router.per_expert_scale", MIXTURE, is_tensor=True),
    *_ROUTED_WEIGHTS,
    same_in_vllm("mlp.dense_output_norm", "post_feedforward_layernorm_1", MIXTURE),
    same_in_vllm("mlp.routed_input_norm", "pre_feedforward_layernorm_2", MIXTURE),
    same_in_vllm("mlp.routed_output_norm", "post_feedforward_layernorm_2", MIXTURE),
)
_LAYER_INPUT_WEIGHTS = (
    same_in_vllm(
        "embedding.layer_inputs.table",
        "{root}.embed_tokens_per_layer",
        None,
        split_dim=0,
        split_unit="vocab_size",
        width=_with_inputs("vocab_size"),
        depth=_all_inputs_width,
    ),
    same_in_vllm(
        "embedding.layer_inputs.projection",
        "{root}.per_layer_model_projection",
        None,
        split_dim=0,
        split_unit="hidden_size_per_layer_input",
        width=_all_inputs_width,
    ),
    same_in_vllm("embedding.layer_inputs.norm", "{root}.per_layer_projection_norm", None),
)
_VLLM_PARAMETERS = (
    VllmParameter(
        "self_attn.qkv_proj", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.k_proj"), layer=KEYS_AS_VALUES
    ),
    VllmParameter("layer_scalar", ("layer_scalar",), is_checked=False),  # It is a buffer, and never trained.
)


def _twin_settings(config: Any, twin: dict[str, Any]) -> dict[str, Any]:
    """Keeps one layer of each variant of attention, with its heads' size."""
    kinds = list(dict.fromkeys(config.layer_types))
    layer_types = kinds * (2 if config.num_kv_shared_layers or len(kinds) == 1 else 1)
    full = config.per_layer_config[-1]
    full_heads = {
        "head_dim": full.head_dim,
        "num_key_value_heads": min(twin["num_key_value_heads"], full.num_key_value_heads),
    }
    return {
        "layer_types": layer_types,
        "num_hidden_layers": len(layer_types),
        "num_kv_shared_layers": len(kinds) if config.num_kv_shared_layers else 0,
        "per_layer_config": {number: full_heads for number, kind in enumerate(layer_types) if kind == _FULL},
        "pad_token_id": 0,
        "vocab_size_per_layer_input": twin["vocab_size"],
        "hidden_size_per_layer_input": min(twin["hidden_size"], _input_width(config)),
        "top_k_experts": config.top_k_experts and min(2, config.top_k_experts),
    }


GEMMA4_TEXT = Family(
    model_type="gemma4_text",
    layer_pattern=_pattern,
    megatron_options=lambda config: {
        "qk_layernorm": True,
        "activation_func": "gelu_pytorch_tanh",
        "softmax_scale": 1.0,
    },
    weights=(
        *_attention_weights(ATTENTION, _SLIDING, "qkv"),
        *_attention_weights(GLOBAL_ATTENTION, _FULL, "qkv"),
        *_attention_weights(KEYS_AS_VALUES, _FULL, "qk"),
        *_attention_weights(SHARING_ATTENTION, _SLIDING, "q"),
        *_attention_weights(SHARING_GLOBAL_ATTENTION, _FULL, "q"),
        *_feed_forward_weights(MLP),
        *_feed_forward_weights(WIDE_MLP),
        *_feed_forward_weights(MIXTURE),
        *_MIXTURE_WEIGHTS,
        *_LAYER_INPUT_WEIGHTS,
        *weights_outside_layers(),
    ),
    unsupported=("attention_bias", "attn_logit_softcapping"),
    required={"hidden_activation": "gelu_pytorch_tanh"},
    problem=_problem,
    experts=_experts,
    window=window_by_layer_type,
    multipliers=lambda config: Multipliers(embedding=math.sqrt(config.hidden_size)),
    logit_cap=lambda config: config.final_logit_softcapping,
    rotary="gemma4.modeling_gemma4:Gemma4TextRotaryEmbedding",
    serving=Serving(parameters=lambda config: _VLLM_PARAMETERS),
    twin_settings=_twin_settings,
)
GEMMA4 = replace(
    GEMMA4_TEXT,
    model_type="gemma4",
    hf_roots=("model.language_model",),
    serving=replace(GEMMA4_TEXT.serving, arguments={"language_model_only": True}, prefix="language_model."),
)
