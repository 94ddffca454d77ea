"""The parts that mixtures of experts share: a router, and the two matrices of each routed expert."""

from collections.abc import Callable
from typing import Any

from rl_core.model.families.dense import mlp_weights, same_in_vllm
from rl_core.model.families.family import MIXTURE, MLP, Experts, WeightRule

MIXTURE_NORM = same_in_vllm("pre_mlp_layernorm", "post_attention_layernorm", MIXTURE)


def routed_weights(
    experts: Callable[[Any], Experts | None], module: str = "mlp", *, gated: bool = True
) -> tuple[WeightRule, WeightRule, WeightRule]:
    """Returns the rules of the router and of the experts. Tensor parallelism does not split an expert."""

    def sizes(config: Any) -> Experts:
        return experts(config) or Experts(count=0, top_k=0, width=0)

    def depth(config: Any) -> int:
        return int(sizes(config).latent_width or config.hidden_size)

    stack = f"{module}.experts".removeprefix(".")
    each = stack + ".{expert}"
    return (
        same_in_vllm(
            "mlp.router", f"{module}.gate", MIXTURE, width=lambda config: sizes(config).count, vllm_may_widen=True
        ),
        WeightRule(
            megatron="mlp.experts.weight1",
            hf=(f"{each}.gate_proj.weight", f"{each}.up_proj.weight") if gated else (f"{each}.up_proj.weight",),
            hf_stacked=f"{stack}.gate_up_proj" if gated else f"{stack}.up_proj",
            vllm=f"{stack}.routed_experts.w13_weight",
            vllm_expert_dim=0,
            layer=MIXTURE,
            is_tensor=True,
            width=lambda config: sizes(config).width * (2 if gated else 1),
            depth=depth,
        ),
        WeightRule(
            megatron="mlp.experts.weight2",
            hf=(f"{each}.down_proj.weight",),
            hf_stacked=f"{stack}.down_proj",
            vllm=f"{stack}.routed_experts.w2_weight",
            vllm_expert_dim=1,
            layer=MIXTURE,
            is_tensor=True,
            width=lambda config: sizes(config).width,
            depth=depth,
        ),
    )


def router_bias(module: str = "mlp") -> WeightRule:
    name = f"{module}.gate.e_score_correction_bias"
    return same_in_vllm("mlp.router.expert_bias", name, MIXTURE, is_tensor=True, float32=True)


def sigmoid_experts(config: Any, shared_width: int) -> Experts:
    """Describes experts that are routed as in DeepSeek-V3."""
    return Experts(
        count=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        score="sigmoid",
        normalised=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        groups=config.n_group,
        top_groups=config.topk_group,
        shared_width=shared_width,
    )


def deepseek_experts(config: Any) -> Experts:
    return sigmoid_experts(config, config.n_shared_experts * config.moe_intermediate_size)


def deepseek_pattern(config: Any, attention: str) -> str:
    """Returns the pattern of a model whose first layers are dense, and whose others are mixtures."""
    layers = range(config.num_hidden_layers)
    return "".join(attention + (MLP if number < config.first_k_dense_replace else MIXTURE) for number in layers)


DEEPSEEK_MIXTURE_WEIGHTS = (
    MIXTURE_NORM,
    *routed_weights(deepseek_experts),
    router_bias(),
    *mlp_weights(
        "mlp.shared_experts", "mlp.shared_experts", MIXTURE, size="moe_intermediate_size", copies="n_shared_experts"
    ),
)
