"""Qwen2 and Qwen2.5: a dense decoder whose queries, keys and values always have a bias."""

from rl_core.model.families.dense import DENSE_WEIGHTS, dense_pattern
from rl_core.model.families.family import Family

QWEN2 = Family(
    model_type="qwen2",
    layer_pattern=dense_pattern,
    megatron_options=lambda config: {"add_qkv_bias": True},
    weights=DENSE_WEIGHTS,
    unsupported=("mlp_bias", "use_sliding_window"),
)
