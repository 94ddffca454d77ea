"""Gemma 3. Most layers see a sliding window, and each normalises its output as well as its input.

The larger checkpoints have the type `gemma3`, and nest the language model beside a vision tower.
"""

import math
from dataclasses import replace
from typing import Any

from rl_core.model.families.dense import (
    ATTENTION_WEIGHTS,
    QK_NORMS,
    dense_pattern,
    mlp_weights,
    same_in_vllm,
    weights_outside_layers,
    window_by_layer_type,
)
from rl_core.model.families.family import ATTENTION, MLP, Family, Multipliers
from rl_core.model.families.serving import Serving
from rl_core.model.families.vision import SIGLIP_SPLITS, Vision


def _options(config: Any) -> dict[str, Any]:
    return {
        "qk_layernorm": True,
        "layernorm_zero_centered_gamma": True,
        "activation_func": "gelu_pytorch_tanh",
        "softmax_scale": config.query_pre_attn_scalar**-0.5,
    }


def _patches_per_token(config: Any) -> int:
    side = config.vision_config.image_size // config.vision_config.patch_size
    return int(side**2 // config.mm_tokens_per_image)


GEMMA3_TEXT = Family(
    model_type="gemma3_text",
    layer_pattern=dense_pattern,
    megatron_options=_options,
    weights=(
        *ATTENTION_WEIGHTS,
        *QK_NORMS,
        same_in_vllm("output_norm", "post_attention_layernorm", ATTENTION),
        same_in_vllm("pre_mlp_layernorm", "pre_feedforward_layernorm", MLP),
        *mlp_weights(),
        same_in_vllm("output_norm", "post_feedforward_layernorm", MLP),
        *weights_outside_layers(),
    ),
    unsupported=("attention_bias", "attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"),
    required={"hidden_activation": "gelu_pytorch_tanh"},
    window=window_by_layer_type,
    multipliers=lambda config: Multipliers(embedding=math.sqrt(config.hidden_size)),
    rotary="gemma3.modeling_gemma3:Gemma3RotaryEmbedding",
)
GEMMA3 = replace(
    GEMMA3_TEXT,
    model_type="gemma3",
    required={**GEMMA3_TEXT.required, "tie_word_embeddings": True},
    hf_roots=("language_model.model", "model.language_model"),
    serving=Serving(arguments={"language_model_only": True}, prefix="language_model."),
    vision=Vision(
        tower={"vision_tower": "vision_tower.vision_model", "multi_modal_projector": "multi_modal_projector"},
        patches_per_token=_patches_per_token,
        is_optional=True,
        is_bidirectional=True,
        vllm_splits=SIGLIP_SPLITS,
    ),
)
