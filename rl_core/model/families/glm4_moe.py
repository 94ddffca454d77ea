"""GLM-4.5 and its successors: attention that rotates half of each head, and DeepSeek-V3's mixtures."""

from rl_core.model.families.dense import DENSE_WEIGHTS, QK_NORMS
from rl_core.model.families.family import ATTENTION, Family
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
