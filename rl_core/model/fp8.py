"""Quantises weights for FP8 generation. Each block of 128 × 128 entries has a scale, as in DeepSeek's checkpoints."""

from typing import Any

import torch
from torch import Tensor

from rl_core.model.families.family import ATTENTION, MIXTURE, MLP, Family, WeightRule, in_megatron

BLOCK = 128
SCALE_SUFFIX = "_scale_inv"
"""A matrix's scales have its name, with this appended."""
_LARGEST = torch.finfo(torch.float8_e4m3fn).max
_SMALLEST_RANGE = 1e-4


def quantised_rules(family: Family, config: Any) -> list[WeightRule]:
    """Returns the rules of the matrices that go to FP8: those of attention, MLPs and experts that fill whole blocks."""
    layers = {symbol for symbol in family.layer_pattern(config) if in_megatron(symbol) in (ATTENTION, MLP, MIXTURE)}
    return [
        rule
        for rule in family.weights
        if rule.layer in layers and (rule.is_routed or rule.split_unit) and rule.width(config)
        if all(size % BLOCK == 0 for size in (*_part_widths(rule, config), rule.depth(config)))
    ]


def fp8_problem(family: Family, config: Any, server_ranks: int, *, whole_experts: bool) -> str | None:
    """Says why vLLM cannot generate with this model in FP8, if it cannot."""
    rules = quantised_rules(family, config)
    if not family.serving.loads_fp8:
        return f"vLLM does not load {family.model_type} in blocks of FP8."
    if not rules:
        return f"none of the model's matrices divides into blocks of {BLOCK} × {BLOCK}."
    for rule in rules:
        ranks = 1 if rule.is_routed and whole_experts else server_ranks
        widths = _part_widths(rule, config, ranks)
        if any(width % BLOCK for width in widths):
            advice = " or set expert_parallel_size to it" if rule.is_routed else ""
            return f"{ranks} GPUs would cut the blocks of {rule.vllm}. Lower vllm_cfg.tensor_parallel_size{advice}."
    return None


def quantise(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the matrix in FP8, and for each block the float32 factor that restores it."""
    blocks = matrix.bfloat16().float().reshape(len(matrix) // BLOCK, BLOCK, -1, BLOCK)
    scales = blocks.abs().amax(dim=(1, 3), keepdim=True).clamp(min=_SMALLEST_RANGE) / _LARGEST
    entries = (blocks * scales.reciprocal()).to(torch.float8_e4m3fn)
    return entries.reshape(matrix.shape), scales[:, 0, :, 0].contiguous()


def quantization_config(unquantised_modules: list[str]) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "modules_to_not_convert": unquantised_modules,
    }


def _part_widths(rule: WeightRule, config: Any, ranks: int = 1) -> list[float]:
    """Returns the size that one rank has of each of the rule's parts, along the dimension that ranks split."""
    width = rule.width(config)
    if rule.heads is None:
        return [width / len(rule.hf) / ranks]
    heads = rule.heads(config)
    key_parts = len(rule.hf) - 1
    query_width = width - key_parts * heads.keys * heads.size
    return [query_width / ranks] + [max(1, heads.keys / ranks) * heads.size] * key_parts
