"""Llama, and the models that share its architecture, such as SmolLM2."""

from rl_core.model.families.dense import DENSE_WEIGHTS, dense_pattern
from rl_core.model.families.family import Family

LLAMA = Family(
    model_type="llama",
    layer_pattern=dense_pattern,
    megatron_options=lambda config: {},
    weights=DENSE_WEIGHTS,
    unsupported=("attention_bias", "mlp_bias", "use_sliding_window"),
)
