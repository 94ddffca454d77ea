"""Nemotron-H, as in Nemotron Nano and Super. Each layer is one of Mamba-2, attention without RoPE, an MLP or a mixture.

Super's routed experts work on a narrow projection of the hidden state.
"""

import math
from dataclasses import replace
from typing import Any

from rl_core.model.families.dense import attention_weights, mlp_weights, same_in_vllm, weights_outside_layers
from rl_core.model.families.family import ATTENTION, MAMBA, MIXTURE, MLP, Experts, Family
from rl_core.model.families.mixture import routed_weights, router_bias, sigmoid_experts
from rl_core.model.families.serving import Serving, VllmParameter

_SYMBOLS = {"linear_attention": MAMBA, "full_attention": ATTENTION, "mlp": MLP, "moe": MIXTURE}


def _pattern(config: Any) -> str:
    return "".join(_SYMBOLS[kind] for kind in config.layers_block_type)


def _inner_width(config: Any) -> int:
    return int(config.mamba_num_heads * config.mamba_head_dim)


def _filter_rows(config: Any) -> tuple[tuple[int, ...]]:
    """The convolution filters the inputs, then B and C."""
    state_width = config.n_groups * config.ssm_state_size
    return ((_inner_width(config), state_width, state_width),)


def _in_proj_rows(config: Any) -> tuple[tuple[int, ...]]:
    """The projection gives the gate, all that is filtered, and a time step for each head."""
    (filtered,) = _filter_rows(config)
    return ((_inner_width(config), *filtered, config.mamba_num_heads),)


def _options(config: Any) -> dict[str, Any]:
    return {
        "gated_linear_unit": False,
        "activation_func": "relu2",
        "layernorm_epsilon": config.layer_norm_epsilon,
        "mamba_num_heads": config.mamba_num_heads,
        "mamba_head_dim": config.mamba_head_dim,
        "mamba_state_dim": config.ssm_state_size,
        "mamba_num_groups": config.n_groups,
    }


def _experts(config: Any) -> Experts | None:
    if MIXTURE not in _pattern(config):
        return None
    experts = sigmoid_experts(config, config.moe_shared_expert_intermediate_size)
    return replace(experts, latent_width=config.moe_latent_size)


def _latent_width(config: Any) -> int:
    return int(config.moe_latent_size or 0)


_FILTER = {"is_tensor": True, "sections": _filter_rows, "split_dim": 0}
_PER_HEAD = {"is_tensor": True, "split_dim": 0, "float32": True}
_MAMBA_WEIGHTS = (
    same_in_vllm("norm", "norm", MAMBA),
    same_in_vllm(
        "mixer.in_proj",
        "mixer.in_proj",
        MAMBA,
        sections=_in_proj_rows,
        split_dim=0,
        split_unit="n_groups",
        width=lambda config: sum(*_in_proj_rows(config)),
    ),
    same_in_vllm("mixer.conv1d_weight", "mixer.conv1d.weight", MAMBA, **_FILTER),
    same_in_vllm("mixer.conv1d_bias", "mixer.conv1d.bias", MAMBA, **_FILTER),
    same_in_vllm("mixer.A_log", "mixer.A_log", MAMBA, **_PER_HEAD),
    same_in_vllm("mixer.D", "mixer.D", MAMBA, **_PER_HEAD),
    same_in_vllm("mixer.dt_bias", "mixer.dt_bias", MAMBA, **_PER_HEAD),
    same_in_vllm("mixer.norm", "mixer.norm", MAMBA, split_dim=0),
    same_in_vllm("mixer.out_proj", "mixer.out_proj", MAMBA, split_dim=1, width=_inner_width),
)
_MIXTURE_WEIGHTS = (
    same_in_vllm("pre_mlp_layernorm", "norm", MIXTURE),
    *routed_weights(_experts, "mixer", gated=False),
    router_bias("mixer"),
    same_in_vllm("mlp.fc1_latent_proj", "mixer.fc1_latent_proj", MIXTURE, width=_latent_width),
    same_in_vllm(
        "mlp.fc2_latent_proj",
        "mixer.fc2_latent_proj",
        MIXTURE,
        width=lambda config: config.hidden_size if config.moe_latent_size else 0,
        depth=_latent_width,
    ),
    *mlp_weights(
        "mlp.shared_experts", "mixer.shared_experts", MIXTURE, size="moe_shared_expert_intermediate_size", gated=False
    ),
)
_VLLM_PARAMETERS = (
    VllmParameter("{root}.embed_tokens", ("{root}.embeddings",)),
    VllmParameter("mixer.A", ("mixer.A_log",), is_checked=False),  # It is -exp(A_log).
)

NEMOTRON_H = Family(
    model_type="nemotron_h",
    layer_pattern=_pattern,
    megatron_options=_options,
    weights=(
        *_MAMBA_WEIGHTS,
        same_in_vllm("input_layernorm", "norm", ATTENTION),
        *attention_weights("mixer"),
        same_in_vllm("pre_mlp_layernorm", "norm", MLP),
        *mlp_weights(hf="mixer", gated=False),
        *_MIXTURE_WEIGHTS,
        *weights_outside_layers("embeddings", "norm_f"),
    ),
    unsupported=("attention_bias", "mlp_bias", "use_bias", "mamba_proj_bias", "sliding_window"),
    required={
        "mlp_hidden_act": "relu2",
        "mamba_hidden_act": "silu",
        "use_conv_bias": True,
        "conv_kernel": 4,
        "time_step_limit": [0.0, math.inf],
    },
    experts=_experts,
    rotary=None,
    hf_roots=("backbone", "model"),
    serving=Serving(parameters=lambda config: _VLLM_PARAMETERS),
)
