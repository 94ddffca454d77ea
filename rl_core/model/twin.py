"""Builds a model's twin: a tiny one with random weights, and the same family and kinds of layer."""

import shutil
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from rl_core.model.portable import processor_files, tokenizer_files
from rl_core.model.source import ModelSpec
from rl_core.system.files import atomic, hash_content, hash_json
from rl_core.system.machine import home

_WIDTH = 32
_HEADS = 4
# The twin has the smaller of these and the model's own. A head's size stays, because RoPE's settings depend on it.
_LARGEST = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], _WIDTH),
    **dict.fromkeys(["shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"], _WIDTH),
    "moe_latent_size": _WIDTH // 2,
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "linear_key_head_dim", "linear_value_head_dim"], _WIDTH),
    **dict.fromkeys(["mamba_head_dim", "ssm_state_size", "sliding_window"], 16),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 8),
    **dict.fromkeys(["num_experts_per_tok", "n_group", "decoder_sparse_step"], 2),
    **dict.fromkeys(["topk_group", "first_k_dense_replace"], 1),
}
# These are set whatever the model has, so that two ranks can divide them.
_HEAD_COUNTS = {
    "num_attention_heads": _HEADS,
    "mamba_num_heads": _HEADS,
    "n_groups": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": _HEADS,
}
_VISION = {
    **dict.fromkeys(["depth", "num_hidden_layers"], 1),
    **dict.fromkeys(["num_heads", "num_attention_heads", "num_key_value_heads"], 2),
    **dict.fromkeys(["hidden_size", "intermediate_size", "out_hidden_size"], _WIDTH),
    "deepstack_visual_indexes": [0],
}
_LAYER_LISTS = ("layer_types", "layers_block_type", "mlp_layer_types")
_NOT_COPIED = (
    "auto_map",
    "quantization_config",
    "dtype",
    "torch_dtype",
    "hybrid_override_pattern",
    "_name_or_path",
    "audio_config",
)


def build_twin(model: ModelSpec, tokens: int, seed: int = 0) -> Path:
    """Returns the folder of a twin for a tokenizer with this many tokens. The model's own weights are not read."""
    settings = _without_extras(model.whole_config.to_dict())
    is_nested = model.whole_config is not model.config
    if is_nested:
        if vision := settings["vision_config"]:
            settings["vision_config"] = vision | {key: size for key, size in _VISION.items() if key in vision}
        settings["text_config"] = _shrunk(model, settings["text_config"], tokens)
    else:
        settings = _shrunk(model, settings, tokens)
    generation = model.generation_config.to_json_string()
    # A processor does not load without a tokenizer beside it.
    copied = processor_files(model.folder) + tokenizer_files(model.folder) if model.vision else []
    identity = [repr(settings), generation, seed, *(hash_content(file) for file in copied)]
    folder = home() / "models" / f"twin-{hash_json(identity)[:16]}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with atomic(folder) as partial, torch.random.fork_rng(devices=[]):
                torch.manual_seed(seed)
                kind: Any = AutoModelForImageTextToText if is_nested else AutoModelForCausalLM
                kind.from_config(AutoConfig.for_model(**settings)).save_pretrained(partial)
                (partial / "generation_config.json").write_text(generation)
                for file in copied:
                    shutil.copyfile(file, partial / file.name)
    return folder


def _without_extras(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in settings.items() if key not in _NOT_COPIED}
    nested = [key for key, value in kept.items() if key.endswith("_config") and isinstance(value, dict)]
    return kept | {key: _without_extras(kept[key]) for key in nested}


def _shrunk(model: ModelSpec, settings: dict[str, Any], tokens: int) -> dict[str, Any]:
    twin = settings | {key: min(size, settings[key]) for key, size in _LARGEST.items() if settings.get(key)}
    twin |= {key: count for key, count in _HEAD_COUNTS.items() if key in settings}
    shares_keys = settings["num_key_value_heads"] < settings["num_attention_heads"]
    twin["num_key_value_heads"] = min(2, settings["num_key_value_heads"]) if shares_keys else _HEADS
    twin["vocab_size"] = tokens + tokens % 2
    twin["pad_token_id"] = None

    layers = 2  # Two pipeline stages need that many.
    for key in _LAYER_LISTS:
        if settings.get(key):
            kinds = list(dict.fromkeys(settings[key]))
            layers = max(layers, len(kinds))
            twin[key] = (kinds * 2)[:layers]
    if "num_hidden_layers" in settings:
        twin["num_hidden_layers"] = layers
    if settings.get("mlp_only_layers"):
        twin["mlp_only_layers"] = [0]
    return twin | model.family.twin_settings(model.config, twin)
