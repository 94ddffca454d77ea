"""The parts that most decoders share: grouped-query attention and a gated MLP, each after an RMSNorm."""

from typing import Any

from rl_core.model.families.family import (
    ATTENTION,
    EMBEDDING_MODULE,
    MLP,
    OUTPUT_MODULE,
    Fusion,
    Heads,
    WeightRule,
    head_size,
)


def same_in_vllm(megatron: str, hf: str, layer: str | None, **facts: Any) -> WeightRule:
    """Returns the rule of something that no library fuses, and that vLLM names as the checkpoint does."""
    return WeightRule(megatron=megatron, hf=(hf,), vllm=hf, layer=layer, **facts)


def attention_weights(module: str = "self_attn", *, gated: bool = False) -> tuple[WeightRule, ...]:
    """Returns the rules of attention's two matrices. With `gated`, each query head is followed by its output gate."""

    def qkv_width(config: Any) -> int:
        query_heads = config.num_attention_heads * (2 if gated else 1)
        return int(query_heads + 2 * config.num_key_value_heads) * head_size(config)

    return (
        WeightRule(
            megatron="self_attention.linear_qkv",
            hf=(f"{module}.q_proj", f"{module}.k_proj", f"{module}.v_proj"),
            vllm=f"{module}.qkv_proj",
            layer=ATTENTION,
            fusion=Fusion.BY_QUERY_GROUP,
            split_dim=0,
            split_unit="num_attention_heads",
            width=qkv_width,
            heads=lambda config: Heads(head_size(config), config.num_key_value_heads),
        ),
        same_in_vllm(
            "self_attention.linear_proj",
            f"{module}.o_proj",
            ATTENTION,
            split_dim=1,
            split_unit="num_attention_heads",
            width=lambda config: config.num_attention_heads * head_size(config),
        ),
    )


def mlp_weights(
    megatron: str = "mlp",
    hf: str = "mlp",
    layer: str = MLP,
    *,
    size: str = "intermediate_size",
    copies: str | int = 1,
    gated: bool = True,
) -> tuple[WeightRule, ...]:
    """Returns the rules of an MLP's two matrices. Its width is the config's entry `size`, times `copies`."""

    def width(config: Any) -> int:
        return int(getattr(config, size) * (getattr(config, copies) if isinstance(copies, str) else copies))

    return (
        WeightRule(
            megatron=f"{megatron}.linear_fc1",
            hf=(f"{hf}.gate_proj", f"{hf}.up_proj") if gated else (f"{hf}.up_proj",),
            vllm=f"{hf}.gate_up_proj" if gated else f"{hf}.up_proj",
            layer=layer,
            split_dim=0,
            split_unit=size,
            width=lambda config: width(config) * (2 if gated else 1),
        ),
        same_in_vllm(f"{megatron}.linear_fc2", f"{hf}.down_proj", layer, split_dim=1, split_unit=size, width=width),
    )


def weights_outside_layers(embedding: str = "embed_tokens", norm: str = "norm") -> tuple[WeightRule, ...]:
    by_vocabulary = {"split_dim": 0, "split_unit": "vocab_size", "width": lambda config: config.vocab_size}
    return (
        same_in_vllm(EMBEDDING_MODULE, "{root}." + embedding, None, **by_vocabulary),
        same_in_vllm("decoder.final_norm", "{root}." + norm, None),
        same_in_vllm(OUTPUT_MODULE, "lm_head", None, **by_vocabulary),
    )


ATTENTION_NORM = same_in_vllm("input_layernorm", "input_layernorm", ATTENTION)
QK_NORMS = (
    same_in_vllm("self_attention.q_layernorm", "self_attn.q_norm", ATTENTION),
    same_in_vllm("self_attention.k_layernorm", "self_attn.k_norm", ATTENTION),
)
ATTENTION_WEIGHTS = (ATTENTION_NORM, *attention_weights())
MLP_WEIGHTS = (same_in_vllm("pre_mlp_layernorm", "post_attention_layernorm", MLP), *mlp_weights())
DENSE_WEIGHTS = (*ATTENTION_WEIGHTS, *MLP_WEIGHTS, *weights_outside_layers())


def dense_pattern(config: Any) -> str:
    return (ATTENTION + MLP) * int(config.num_hidden_layers)


def window_by_layer_type(config: Any, layer: int) -> int | None:
    return int(config.sliding_window) if config.layer_types[layer] == "sliding_attention" else None
