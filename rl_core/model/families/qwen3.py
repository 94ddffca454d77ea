"""Qwen3: a dense decoder that normalises each query and key head."""

from rl_core.model.families.dense import DENSE_WEIGHTS, dense_pattern
from rl_core.model.families.family import ATTENTION, Family, WeightRule

QK_NORMS = (
    WeightRule(
        megatron="self_attention.q_layernorm", hf=("self_attn.q_norm",), vllm="self_attn.q_norm", layer=ATTENTION
    ),
    WeightRule(
        megatron="self_attention.k_layernorm", hf=("self_attn.k_norm",), vllm="self_attn.k_norm", layer=ATTENTION
    ),
)

QWEN3 = Family(
    model_type="qwen3",
    layer_pattern=dense_pattern,
    megatron_options=lambda config: {"qk_layernorm": True},
    weights=(*DENSE_WEIGHTS, *QK_NORMS),
    unsupported=("attention_bias", "mlp_bias", "use_sliding_window"),
)
