"""Builds the random models of the workloads that have no published model of their size."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads import MODEL

# The tokenizer and these sizes are SmolLM2-135M's, and a token uses about as many parameters as it does there.
_SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3_moe": {
        **_SMOLLM2,
        "num_hidden_layers": 30,
        "num_experts": 16,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 384,
        "norm_topk_prob": True,
    },
    "qwen3_5_text": {
        **_SMOLLM2,
        "num_hidden_layers": 28,  # Three gated delta layers come before each attention layer.
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e5,
            "partial_rotary_factor": 0.25,
            "mrope_section": [3, 3, 2],
            "mrope_interleaved": True,
        },
    },
}


def save_random_model(model_type: str, folder: Path) -> Path:
    """Writes a newly initialised model of this type, and returns the folder. It needs the tokenizer of `MODEL`."""
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    special_tokens = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    config = AutoConfig.for_model(model_type, **SHAPES[model_type], **special_tokens)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder
