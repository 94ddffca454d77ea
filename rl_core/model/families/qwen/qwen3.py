"""Qwen3: a dense decoder that normalises each query and key head."""

from rl_core.model.families.dense import DENSE_WEIGHTS, QK_NORMS, dense_pattern
from rl_core.model.families.family import Family

QWEN3 = Family(
    model_type="qwen3",
    layer_pattern=dense_pattern,
    megatron_options=lambda config: {"qk_layernorm": True},
    weights=(*DENSE_WEIGHTS, *QK_NORMS),
    unsupported=("attention_bias", "mlp_bias", "use_sliding_window"),
)
