"""Mistral: Llama's architecture, in which every layer may see only a sliding window. In Ministral, some layers do."""

from dataclasses import replace

from rl_core.model.families.dense import DENSE_WEIGHTS, dense_pattern, window_by_layer_type
from rl_core.model.families.family import Family
from rl_core.model.families.serving import Serving

# Mistral's repositories also have the model in Mistral's own format, which vLLM would prefer.
_HUGGING_FACE_FILES = {"config_format": "hf", "load_format": "hf", "tokenizer_mode": "hf"}

MISTRAL = Family(
    model_type="mistral",
    layer_pattern=dense_pattern,
    megatron_options=lambda config: {},
    weights=DENSE_WEIGHTS,
    unsupported=(),
    window=lambda config, layer: config.sliding_window,
    serving=Serving(arguments=_HUGGING_FACE_FILES),
)

# transformers gives this type to a `mistral` config that has `layer_types`. vLLM has one class for both.
MINISTRAL = replace(
    MISTRAL,
    model_type="ministral",
    window=window_by_layer_type,
    serving=Serving(arguments=_HUGGING_FACE_FILES | {"hf_overrides": {"architectures": ["MistralForCausalLM"]}}),
)
