"""Qwen3's mixtures of experts, such as Qwen3-30B-A3B."""

from typing import Any

from rl_core.model.families.dense import DENSE_WEIGHTS, QK_NORMS
from rl_core.model.families.family import ATTENTION, MIXTURE, MLP, Experts, Family
from rl_core.model.families.mixture import MIXTURE_NORM, routed_weights


def _pattern(config: Any) -> str:
    pattern = ""
    for number in range(config.num_hidden_layers):
        is_sparse = number not in config.mlp_only_layers and (number + 1) % config.decoder_sparse_step == 0
        pattern += ATTENTION + (MIXTURE if is_sparse else MLP)
    return pattern


def _experts(config: Any) -> Experts:
    return Experts(
        count=config.num_experts,
        top_k=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        normalised=config.norm_topk_prob,
    )


QWEN3_MOE = Family(
    model_type="qwen3_moe",
    layer_pattern=_pattern,
    megatron_options=lambda config: {"qk_layernorm": True},
    weights=(*DENSE_WEIGHTS, *QK_NORMS, MIXTURE_NORM, *routed_weights(_experts)),
    unsupported=("attention_bias", "use_sliding_window"),
    experts=_experts,
)
