"""The parts that dense decoders share: grouped-query attention and a gated MLP, each after an RMSNorm."""

from typing import Any

from rl_core.model.families.family import (
    ATTENTION,
    EMBEDDING_MODULE,
    MLP,
    OUTPUT_MODULE,
    Fusion,
    WeightRule,
    head_size,
)

ATTENTION_WEIGHTS = (
    WeightRule(megatron="input_layernorm", hf=("input_layernorm",), vllm="input_layernorm", layer=ATTENTION),
    WeightRule(
        megatron="self_attention.linear_qkv",
        hf=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        vllm="self_attn.qkv_proj",
        layer=ATTENTION,
        fusion=Fusion.BY_QUERY_GROUP,
        split_dim=0,
        split_unit="num_key_value_heads",
        width=lambda config: (config.num_attention_heads + 2 * config.num_key_value_heads) * head_size(config),
    ),
    WeightRule(
        megatron="self_attention.linear_proj",
        hf=("self_attn.o_proj",),
        vllm="self_attn.o_proj",
        layer=ATTENTION,
        split_dim=1,
        split_unit="num_key_value_heads",
        width=lambda config: config.num_attention_heads * head_size(config),
    ),
)

MLP_WEIGHTS = (
    WeightRule(
        megatron="pre_mlp_layernorm", hf=("post_attention_layernorm",), vllm="post_attention_layernorm", layer=MLP
    ),
    WeightRule(
        megatron="mlp.linear_fc1",
        hf=("mlp.gate_proj", "mlp.up_proj"),
        vllm="mlp.gate_up_proj",
        layer=MLP,
        split_dim=0,
        split_unit="intermediate_size",
        width=lambda config: 2 * config.intermediate_size,
    ),
    WeightRule(
        megatron="mlp.linear_fc2",
        hf=("mlp.down_proj",),
        vllm="mlp.down_proj",
        layer=MLP,
        split_dim=1,
        split_unit="intermediate_size",
        width=lambda config: config.intermediate_size,
    ),
)

WEIGHTS_OUTSIDE_LAYERS = (
    WeightRule(
        megatron=EMBEDDING_MODULE,
        hf=("model.embed_tokens",),
        vllm="model.embed_tokens",
        split_dim=0,
        split_unit="vocab_size",
        width=lambda config: config.vocab_size,
    ),
    WeightRule(megatron="decoder.final_norm", hf=("model.norm",), vllm="model.norm"),
    WeightRule(
        megatron=OUTPUT_MODULE,
        hf=("lm_head",),
        vllm="lm_head",
        split_dim=0,
        split_unit="vocab_size",
        width=lambda config: config.vocab_size,
    ),
)

DENSE_WEIGHTS = (*ATTENTION_WEIGHTS, *MLP_WEIGHTS, *WEIGHTS_OUTSIDE_LAYERS)


def dense_pattern(config: Any) -> str:
    return (ATTENTION + MLP) * int(config.num_hidden_layers)
