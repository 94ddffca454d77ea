"""Chooses the matrices that get a LoRA adapter, and names adapters as peft does."""

import fnmatch
from typing import Any

from rl_core.config.policy import Peft
from rl_core.errors import BadInput
from rl_core.model.families.family import Family, WeightRule

# peft refuses Mamba's output projection, because transformers' fused kernel would pass its adapter by.
_NEVER_ADAPTED = ("mlp.router", "mlp.shared_experts.gate_weight", "mixer.out_proj")
_EXPERT_NAMES = {
    "mlp.experts.weight1": ("linear_fc1", "gate_proj", "up_proj", "gate_up_proj"),
    "mlp.experts.weight2": ("linear_fc2", "down_proj"),
}


def adapted_parts(family: Family, config: Any, peft: Peft) -> dict[WeightRule, list[int]]:
    """Returns each rule whose matrix is adapted, with the indices in `rule.hf` that get an adapter each.

    A routed expert's fused matrix has one adapter, as in peft.
    """
    pattern = family.layer_pattern(config)
    names = {
        rule: _names_by_part(rule)
        for rule in family.weights
        if rule.layer and rule.layer in pattern and rule.megatron not in _NEVER_ADAPTED
        if rule.width(config) and rule.depth(config)
    }
    known = {name for parts in names.values() for part in parts for name in part}
    targets = set(peft.target_modules or known)
    if unknown := targets - known:
        raise BadInput(
            f"policy.megatron_cfg.peft.target_modules: the model has no {', '.join(sorted(unknown))} to adapt. "
            f"It has {', '.join(sorted(known))}."
        )
    excluded = {name for pattern in peft.exclude_modules for name in fnmatch.filter(known, pattern)}
    chosen = {
        rule: [index for index, part in enumerate(parts) if part & targets and not part & excluded]
        for rule, parts in names.items()
    }
    if not any(chosen.values()):
        raise BadInput("policy.megatron_cfg.peft.exclude_modules leaves no matrix to adapt.")
    return {rule: indices for rule, indices in chosen.items() if indices}


def adapter_entries(family: Family, config: Any, peft: Peft) -> dict[WeightRule, float]:
    """Returns the size of each rule's adapters in one layer. It takes a matrix's parts to be equally wide."""
    experts = family.experts(config)
    entries = {}
    for rule, parts in adapted_parts(family, config, peft).items():
        if experts and rule.is_routed:
            sides: float = experts.count * (rule.width(config) + rule.depth(config))
        else:
            sides = len(parts) * (rule.width(config) / len(rule.hf) + rule.depth(config))
        entries[rule] = peft.dim * sides
    return entries


def _names_by_part(rule: WeightRule) -> list[set[str]]:
    """Returns what a recipe may call each part: its name in the checkpoint, or Megatron's name for all parts."""
    if rule.is_routed:
        return [set(_EXPERT_NAMES[rule.megatron])]
    return [{name.rpartition(".")[2], rule.megatron.rpartition(".")[2]} for name in rule.hf]
