"""Mistral: Llama's architecture, in which every layer may see only a sliding window."""

from rl_core.model.families.dense import DENSE_WEIGHTS, dense_pattern
from rl_core.model.families.family import Family

MISTRAL = Family(
    model_type="mistral",
    layer_pattern=dense_pattern,
    megatron_options=lambda config: {},
    weights=DENSE_WEIGHTS,
    unsupported=(),
    window=lambda config, layer: config.sliding_window,
)
