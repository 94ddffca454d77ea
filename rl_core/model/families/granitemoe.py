"""Granite's mixtures of experts. They scale the embedding, attention's scores, each layer's output and the logits."""

from dataclasses import replace
from typing import Any

from rl_core.model.families.dense import ATTENTION_WEIGHTS, weights_outside_layers
from rl_core.model.families.family import ATTENTION, MIXTURE, Experts, Family, Multipliers
from rl_core.model.families.mixture import MIXTURE_NORM, routed_weights


def _experts(config: Any) -> Experts:
    return Experts(count=config.num_local_experts, top_k=config.num_experts_per_tok, width=config.intermediate_size)


def _multipliers(config: Any) -> Multipliers:
    return Multipliers(config.embedding_multiplier, config.residual_multiplier, logits=1 / config.logits_scaling)


_ROUTER, _FIRST_MATRIX, _SECOND_MATRIX = routed_weights(_experts, "block_sparse_moe")

GRANITEMOE = Family(
    model_type="granitemoe",
    layer_pattern=lambda config: (ATTENTION + MIXTURE) * config.num_hidden_layers,
    megatron_options=lambda config: {"softmax_scale": config.attention_multiplier},
    weights=(
        *ATTENTION_WEIGHTS,
        MIXTURE_NORM,
        replace(_ROUTER, hf=("block_sparse_moe.router.layer",)),
        replace(_FIRST_MATRIX, hf_stacked="block_sparse_moe.input_linear.weight"),
        replace(_SECOND_MATRIX, hf_stacked="block_sparse_moe.output_linear.weight"),
        *weights_outside_layers(),
    ),
    unsupported=("attention_bias",),
    experts=_experts,
    multipliers=_multipliers,
)
