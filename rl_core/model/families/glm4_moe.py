"""GLM-4.5 and its successors: attention that rotates half of each head, and DeepSeek-V3's mixtures.

GLM-4.7-Flash has the type `glm4_moe_lite`, and DeepSeek-V3's latent attention too.
"""

from dataclasses import replace
from typing import Any

from rl_core.model.families.deepseek_v3 import DEEPSEEK_V3, ROUTING
from rl_core.model.families.dense import DENSE_WEIGHTS, QK_NORMS
from rl_core.model.families.family import ATTENTION, LATENT_ATTENTION, MIXTURE, MLP, Family
from rl_core.model.families.mixture import DEEPSEEK_MIXTURE_WEIGHTS, deepseek_experts, deepseek_pattern

GLM4_MOE = Family(
    model_type="glm4_moe",
    layer_pattern=lambda config: deepseek_pattern(config, ATTENTION),
    megatron_options=lambda config: {"add_qkv_bias": config.attention_bias, "qk_layernorm": config.use_qk_norm},
    weights=(*DENSE_WEIGHTS, *QK_NORMS, *DEEPSEEK_MIXTURE_WEIGHTS),
    unsupported=(),
    experts=deepseek_experts,
    rotary="glm4_moe.modeling_glm4_moe:Glm4MoeRotaryEmbedding",
)


def _lite_pattern(config: Any) -> str:
    return "".join(LATENT_ATTENTION + (MIXTURE if kind == "sparse" else MLP) for kind in config.mlp_layer_types)


def _lite_problem(config: Any) -> str | None:
    if config.mlp_layer_types != ["dense"] + ["sparse"] * (config.num_hidden_layers - 1):
        return "sets mlp_layer_types to other than one dense layer and then sparse ones, which vLLM would not follow"
    return None


# transformers reads `mlp_layer_types`, and vLLM reads this.
_ONE_DENSE_LAYER = {"first_k_dense_replace": 1}

GLM4_MOE_LITE = replace(
    DEEPSEEK_V3,
    model_type="glm4_moe_lite",
    layer_pattern=_lite_pattern,
    required={**DEEPSEEK_V3.required, **_ONE_DENSE_LAYER},
    problem=_lite_problem,
    rotary="glm4_moe_lite.modeling_glm4_moe_lite:Glm4MoeLiteRotaryEmbedding",
    serving=replace(DEEPSEEK_V3.serving, arguments={"hf_overrides": ROUTING | _ONE_DENSE_LAYER}),
)
