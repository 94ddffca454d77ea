"""Counts the bytes that one GPU of a vLLM server holds: its share of the weights, and the cache of one sequence."""

from rl_core.config.recipe import Recipe
from rl_core.model.families.family import (
    DELTA,
    LATENT_ATTENTION,
    MAMBA,
    MIXTURE,
    MLP,
    SHARING_ATTENTION,
    SHARING_GLOBAL_ATTENTION,
    Heads,
    in_megatron,
)
from rl_core.model.fp8 import quantised_rules
from rl_core.model.source import ModelSpec
from rl_core.run.memory.layers import FLOAT32, recurrence


def weight_bytes_per_gpu(model: ModelSpec, gpus: int) -> float:
    """A GPU has the same share of the experts whether it holds whole ones or a slice of each."""
    config = model.config
    pattern = model.family.layer_pattern(config)
    entries = model.family.count_parameters(config) / gpus
    for rule in model.family.weights:
        if rule.layer is None or rule.layer not in pattern or rule.is_routed:
            continue
        repeated_rows = 0.0
        if rule.split_dim is None:
            repeated_rows = rule.width(config) * (1 - 1 / gpus)
        elif rule.heads and len(rule.hf) > 1:  # vLLM holds a matrix for values even where it repeats that for keys.
            heads = rule.heads(config)
            repeated_rows = heads.size * (2 * _key_heads(heads, gpus) - (len(rule.hf) - 1) * heads.keys / gpus)
        entries += pattern.count(rule.layer) * repeated_rows * rule.depth(config)
    return entries * model.dtype.itemsize - bytes_saved_by_fp8(model) / gpus


def bytes_saved_by_fp8(model: ModelSpec) -> int:
    """Each quantised entry takes one byte instead of two. The scales are too small to count."""
    if not model.generates_in_fp8:
        return 0
    pattern = model.family.layer_pattern(model.config)
    saved = 0
    for rule in quantised_rules(model.family, model.config):
        experts = model.experts.count if model.experts and rule.is_routed else 1
        saved += pattern.count(str(rule.layer)) * experts * rule.width(model.config) * rule.depth(model.config)
    return saved


def cache_bytes_per_gpu(recipe: Recipe, model: ModelSpec, gpus: int) -> float:
    """Counts the keys and values of one sequence of the full length, and its recurrent states."""
    arguments = {name.replace("-", "_"): value for name, value in recipe.policy.generation.vllm_kwargs.items()}
    cache_dtype = arguments.get("kv_cache_dtype", recipe.policy.generation.vllm_cfg.kv_cache_dtype)
    value_bytes = 1 if str(cache_dtype).startswith("fp8") else model.dtype.itemsize
    pattern = model.family.layer_pattern(model.config)
    return sum(pattern.count(symbol) * _layer_cache(model, symbol, gpus, value_bytes) for symbol in set(pattern))


def state_bytes_per_gpu(model: ModelSpec, gpus: int) -> float:
    """Counts one sequence's recurrent states, which do not grow with its length."""
    layers = [symbol for symbol in model.family.layer_pattern(model.config) if symbol in (DELTA, MAMBA)]
    return sum(_layer_cache(model, symbol, gpus, model.dtype.itemsize) for symbol in layers)


def _layer_cache(model: ModelSpec, symbol: str, gpus: int, value_bytes: int) -> float:
    if in_megatron(symbol) in (MLP, MIXTURE) or symbol in (SHARING_ATTENTION, SHARING_GLOBAL_ATTENTION):
        return 0
    if symbol in (DELTA, MAMBA):
        sizes = recurrence(model, symbol)
        state = sizes.heads * sizes.key_size * sizes.value_size * FLOAT32
        filter_inputs = sizes.filtered_width * (sizes.filter_taps - 1) * model.dtype.itemsize
        return (state + filter_inputs) / gpus
    if symbol == LATENT_ATTENTION:  # Every GPU keeps the whole latent.
        return int(model.config.kv_lora_rank + model.config.qk_rope_head_dim) * model.context * value_bytes
    heads = model.family.heads(model.config, symbol)
    return 2 * _key_heads(heads, gpus) * heads.size * model.context * value_bytes


def _key_heads(heads: Heads, gpus: int) -> int:
    """With more GPUs than heads, neighbours each have a copy of one."""
    return max(1, heads.keys // gpus)
