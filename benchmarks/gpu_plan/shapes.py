"""The published shapes of the bundled recipes' models, as the arguments of `AutoConfig.for_model`."""

from typing import Any

_QWEN3 = {
    "model_type": "qwen3",
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}
_QWEN3_5 = {
    "num_hidden_layers": 60,
    "hidden_size": 4096,
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 64,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 1024,
    "shared_expert_intermediate_size": 1024,
}
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen/Qwen3-0.6B": _QWEN3
    | {"num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
    | {"tie_word_embeddings": True},
    "Qwen/Qwen3-4B-Instruct-2507": _QWEN3
    | {"num_hidden_layers": 36, "hidden_size": 2560, "intermediate_size": 9728}
    | {"tie_word_embeddings": True, "max_position_embeddings": 262144},
    "Qwen/Qwen3-8B": _QWEN3 | {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288},
    "Qwen/Qwen3-30B-A3B": _QWEN3
    | {"model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "Qwen/Qwen3.5-397B-A17B": {"model_type": "qwen3_5_moe", "text_config": _QWEN3_5},
    "nvidia/NVIDIA-Nemotron-Nano-9B-v2": {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-",
        "hidden_size": 4480,
        "intermediate_size": 15680,
        "vocab_size": 131072,
        "max_position_embeddings": 131072,
        "num_attention_heads": 40,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "mamba_num_heads": 128,
        "mamba_head_dim": 80,
        "n_groups": 8,
        "ssm_state_size": 128,
    },
    # No recipe has this one. It is here for the optimizer on the host.
    "Qwen/Qwen3-1.7B": _QWEN3
    | {"num_hidden_layers": 28, "hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16}
    | {"tie_word_embeddings": True},
    # No recipe has this one. It is the hybrid that has been timed on a GPU.
    "Qwen/Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "vocab_size": 248320,
        "max_position_embeddings": 262144,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "tie_word_embeddings": True,
    },
    # No recipe has this one. It is here for its latent attention.
    "moonshotai/Moonlight-16B-A3B": {
        "model_type": "deepseek_v3",
        "num_hidden_layers": 27,
        "hidden_size": 2048,
        "intermediate_size": 11264,
        "vocab_size": 163840,
        "max_position_embeddings": 8192,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
        "first_k_dense_replace": 1,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1408,
        "n_group": 1,
        "topk_group": 1,
    },
    "google/gemma-4-E2B-it": {
        "model_type": "gemma4",
        "text_config": {
            "num_hidden_layers": 35,
            "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
            "hidden_size": 1536,
            "intermediate_size": 6144,
            "num_key_value_heads": 1,
            "num_kv_shared_layers": 20,
            "use_double_wide_mlp": True,
            "final_logit_softcapping": 30.0,
        },
    },
    "google/gemma-4-26B-A4B-it": {
        "model_type": "gemma4",
        "text_config": {
            "hidden_size": 2816,
            "intermediate_size": 2112,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "num_global_key_value_heads": 2,
            "attention_k_eq_v": True,
            "sliding_window": 1024,
            "use_bidirectional_attention": "vision",
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 128,
            "top_k_experts": 8,
            "moe_intermediate_size": 704,
            "final_logit_softcapping": 30.0,
        },
    },
    "zai-org/GLM-4.7-Flash": {"model_type": "glm4_moe_lite"},  # transformers' defaults are this model's.
    "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16": {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*E" + "MEMEMEME",
        "max_position_embeddings": 262144,
        "vocab_size": 131072,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "ssm_state_size": 128,
        "n_routed_experts": 512,
        "num_experts_per_tok": 22,
        "moe_intermediate_size": 2688,
        "moe_latent_size": 1024,
        "moe_shared_expert_intermediate_size": 5376,
    },
}


def shape_of(model_name: str, layers: int | None = None) -> dict[str, Any]:
    """Returns a model's shape, or that of its first `layers` layers."""
    shape = SHAPES[model_name]
    if layers is None:
        return shape
    if "text_config" in shape:
        return shape | {"text_config": shape["text_config"] | {"num_hidden_layers": layers}}
    if "hybrid_override_pattern" in shape:
        return shape | {"hybrid_override_pattern": shape["hybrid_override_pattern"][:layers]}
    return shape | {"num_hidden_layers": layers}
