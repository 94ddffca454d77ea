"""A tiny model of each family, in which no weight keeps its initial value, so that a wrong mapping cannot hide."""

from functools import cache

from rl_core.system.files import hash_json
from rl_core.system.machine import home

_LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SIGMOID_EXPERTS = _EXPERTS | {"n_routed_experts": 8, "routed_scaling_factor": 2.5}
_DELTA = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_DELTA_MOE = _DELTA | _EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 48}
_MAMBA = {"head_dim": 32, "mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16}
_MAMBA |= {"chunk_size": 32, "pad_token_id": None}
_LATENT = _SIGMOID_EXPERTS | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "n_shared_experts": 2}
_LATENT |= {"kv_lora_rank": 24, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 24}
_WINDOWS = {
    "head_dim": 32,
    "sliding_window": 16,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
_GEMMA = _WINDOWS | {"query_pre_attn_scalar": 48, "pad_token_id": None, "tie_word_embeddings": True}
_GEMMA4 = {"head_dim": 32, "global_head_dim": 64, "sliding_window": 16}
_GEMMA4 |= {"final_logit_softcapping": 2.0, "tie_word_embeddings": True}
# On two pipeline stages, the second shares the keys of two layers of the first. Two ranks share the one key head.
_GEMMA4_SMALL = _GEMMA4 | {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "num_key_value_heads": 1}
_GEMMA4_SMALL |= {"layer_types": [f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "full")]}
_GEMMA4_SMALL |= {"hidden_size_per_layer_input": 16, "use_double_wide_mlp": True}
_GEMMA4_LARGE = _GEMMA4 | {"layer_types": [f"{kind}_attention" for kind in ("sliding", "sliding", "full")]}
_GEMMA4_LARGE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32}
_GEMMA4_VISION = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "position_embedding_size": 16}
_GEMMA4_VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
_SIGLIP = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 32, "patch_size": 2}
_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
_VISION |= {"num_position_embeddings": 16}

# A name is a `model_type`. After a colon, it says how a further model of that family differs.
ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True, "rope_parameters": _LLAMA3 | {"original_max_position_embeddings": 16}},
    "qwen2": {"tie_word_embeddings": False},
    "qwen3": {"tie_word_embeddings": True, "head_dim": 32},
    "qwen3_moe": _EXPERTS | {"head_dim": 32, "num_experts": 8, "norm_topk_prob": False, "mlp_only_layers": [1]},
    "qwen3_5": _DELTA | {"tie_word_embeddings": True},
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe": _DELTA_MOE,
    "qwen3_5_moe_text": _DELTA_MOE,
    "nemotron_h": _MAMBA
    | _SIGMOID_EXPERTS
    | {"hybrid_override_pattern": "M-M*E", "moe_shared_expert_intermediate_size": 48},
    "nemotron_h:dense": _MAMBA | {"hybrid_override_pattern": "M*-M"},
    "deepseek_v3": _LATENT
    | {"q_lora_rank": 40, "n_group": 4, "topk_group": 2, "rope_parameters": _YARN | {"mscale": 1, "mscale_all_dim": 1}},
    "deepseek_v3:moonlight": _LATENT | {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5},
    "qwen3_5_text:one_key_head": _DELTA | {"num_key_value_heads": 1},
    "mistral": {"head_dim": 32, "sliding_window": 16},
    "ministral": _WINDOWS,
    "gemma3": _GEMMA,
    "gemma3_text": _GEMMA,
    "gpt_oss": _WINDOWS
    | {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 32, "swiglu_limit": 0.9}
    | {"rope_parameters": _YARN | {"truncate": False, "beta_fast": 32.0, "beta_slow": 1.0}},
    "glm4_moe": _SIGMOID_EXPERTS | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": _LATENT | {"q_lora_rank": 40, "n_shared_experts": 1, "v_head_dim": 32},
    "nemotron_h:latent": _MAMBA
    | _SIGMOID_EXPERTS
    | {"hybrid_override_pattern": "ME*E", "moe_shared_expert_intermediate_size": 48, "moe_latent_size": 24},
    "gemma4": _GEMMA4_SMALL,
    "gemma4:experts": _GEMMA4_LARGE | _GEMMA4_EXPERTS,
    "gemma4_text": _GEMMA4_SMALL | {"num_key_value_heads": 2},
    "granitemoe": {
        "hidden_size": 128,
        "intermediate_size": 32,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "embedding_multiplier": 12.0,
        "attention_multiplier": 1 / 32,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
        "tie_word_embeddings": True,
    },
}
TEXT_FAMILIES = tuple(name for name in ARCHITECTURES if ":" not in name)
"""Every family but those that always have their tower, whose models are in `vision_models.py`."""
DENSE = ("llama", "qwen2", "qwen3")
MIXTURES = tuple(
    name for name, shape in ARCHITECTURES.items() if shape.keys() & {"num_experts_per_tok", "top_k_experts"}
)
WITH_VISION = {"qwen3_5": _VISION, "qwen3_5_moe": _VISION, "gemma3": _SIGLIP, "gemma4": _GEMMA4_VISION}


@cache
def random_model(architecture="llama", **changes):
    """Returns the folder of a tiny model, with its tensors named as in the family's published checkpoints."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    from rl_core.model.tiny import byte_tokenizer

    tokenizer = byte_tokenizer()
    shape = {"num_hidden_layers": 3, "hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 512}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": len(tokenizer) + 2}
    shape |= {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    shape |= ARCHITECTURES[architecture] | changes
    if sections := shape.get("rope_parameters", {}).get("mrope_section"):  # They divide a quarter of the head.
        scaled = [size * shape["head_dim"] // 32 for size in sections]
        shape["rope_parameters"] = shape["rope_parameters"] | {"mrope_section": scaled}
    if "hybrid_override_pattern" in shape:
        del shape["num_hidden_layers"]
    if "hidden_size_per_layer_input" in shape:
        shape["vocab_size_per_layer_input"] = shape["vocab_size"]
        shape["pad_token_id"] = shape["vocab_size"] - 1  # transformers needs one, and gives its embedding no gradient.
    model_type = architecture.partition(":")[0]
    torch.manual_seed(0)
    if model_type in WITH_VISION:
        tied = shape.get("tie_word_embeddings", False)
        config = AutoConfig.for_model(
            model_type, text_config=shape, vision_config=WITH_VISION[model_type], tie_word_embeddings=tied
        )
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shape))
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.uniform_(-5, -1)  # The state decays slowly, so that a lost prompt shows in its reply.
        elif not (name == "lm_head.weight" and model.config.tie_word_embeddings):
            tensor += 0.08 * torch.randn_like(tensor)
        if model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
            tensor /= len(tensor) ** 0.5  # This family does not scale attention's scores, so its norms must.
    name = architecture.replace(":", "-") + (f"-{hash_json(changes)[:8]}" if changes else "")
    folder = home() / "random" / name
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def blocky_model(architecture):
    """Returns a model whose matrices divide into FP8's blocks of 128, on two ranks too."""
    sizes = {"hidden_size": 512, "intermediate_size": 256}
    if architecture not in ("deepseek_v3", "glm4_moe_lite", "granitemoe"):
        sizes |= {"hidden_size": 128, "head_dim": 128}
    if "global_head_dim" in ARCHITECTURES[architecture]:
        sizes["global_head_dim"] = 256
    sizes |= {name: 256 for name in ARCHITECTURES[architecture] if name.endswith("intermediate_size")}
    return random_model(architecture, **sizes)


def hf_model(folder, **options):
    """Loads a model in transformers, whole, so that a nested language model has the checkpoint's own names."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    is_nested = AutoConfig.from_pretrained(folder).model_type in WITH_VISION
    return (AutoModelForImageTextToText if is_nested else AutoModelForCausalLM).from_pretrained(folder, **options)
