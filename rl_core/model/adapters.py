"""Chooses the matrices that get a LoRA adapter, and names adapters as peft does."""

from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import product
from typing import Any

from rl_core.config.policy.trainer import Peft
from rl_core.errors import BadInput
from rl_core.model.families.family import Family, WeightRule
from rl_core.model.naming import full_name

type _Part = tuple[int | None, WeightRule, int]
"""The number of a layer, a rule, and an index in `rule.hf`."""

# peft refuses Mamba's output projection, because transformers' fused kernel would pass its adapter by.
_NEVER_ADAPTED = ("mlp.router", "mlp.shared_experts.gate_weight", "mixer.out_proj")
_EXPERT_NAMES = {
    "mlp.experts.weight1": ("linear_fc1", "gate_proj", "up_proj", "gate_up_proj"),
    "mlp.experts.weight2": ("linear_fc2", "down_proj"),
}


def parts_by_layer(family: Family, config: Any, peft: Peft) -> list[dict[WeightRule, list[int]]]:
    """Returns each layer's adapted rules, with the indices in `rule.hf` that get an adapter each.

    A routed expert's fused matrix has one adapter, as in peft.
    """
    targeted = _targeted_parts(family, config, peft)
    exclude = _excluded_parts if peft.match_paths else _excluded_by_last_name
    excluded = exclude(family, config, peft.exclude_modules)
    layers = []
    for layer, symbols in enumerate(family.layers(config)):
        chosen = {
            rule: [part for part in parts if (layer, rule, part) not in excluded]
            for rule, parts in targeted.items()
            if str(rule.layer) in symbols
        }
        layers.append({rule: parts for rule, parts in chosen.items() if parts})
    if not any(layers):
        raise BadInput("policy.megatron_cfg.peft.exclude_modules leaves no matrix to adapt.")
    return layers


def adapter_entries(family: Family, config: Any, peft: Peft) -> dict[WeightRule, float]:
    """Returns the mean size of each rule's adapters in a layer. It takes a matrix's parts to be equally wide."""
    experts = family.experts(config)
    pattern = family.layer_pattern(config)
    totals: dict[WeightRule, float] = defaultdict(float)
    for layer in parts_by_layer(family, config, peft):
        for rule, parts in layer.items():
            if experts and rule.is_routed:
                totals[rule] += experts.count * (rule.width(config) + rule.depth(config))
            else:
                totals[rule] += len(parts) * (rule.width(config) / len(rule.hf) + rule.depth(config))
    return {rule: peft.dim * sides / pattern.count(str(rule.layer)) for rule, sides in totals.items()}


def _targeted_parts(family: Family, config: Any, peft: Peft) -> dict[WeightRule, list[int]]:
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
    return {rule: [index for index, part in enumerate(parts) if part & targets] for rule, parts in names.items()}


def _excluded_parts(family: Family, config: Any, patterns: list[str]) -> set[_Part]:
    """Returns the parts that the patterns match. A pattern may match a matrix that never gets an adapter."""
    if not patterns:
        return set()
    paths = dict(_matrix_paths(family, config))
    excluded = set()
    for pattern in patterns:
        matched = {part for part, names in paths.items() if any(_matches(name, pattern) for name in names)}
        if not matched:
            examples = [names[0] for (layer, _, _), names in paths.items() if layer == config.num_hidden_layers - 1]
            raise BadInput(
                f"policy.megatron_cfg.peft.exclude_modules: {pattern} matches no matrix of the model. Correct it, or "
                f"remove it. The last layer has {', '.join(examples)}."
            )
        excluded |= matched
    return excluded


def _excluded_by_last_name(family: Family, config: Any, patterns: list[str]) -> set[_Part]:
    excluded: set[_Part] = set()
    for layer, rule in product(range(len(family.layers(config))), family.weights):
        for part, names in enumerate(_names_by_part(rule)):
            if any(fnmatchcase(name, pattern) for name, pattern in product(names, patterns)):
                excluded.add((layer, rule, part))
    return excluded


def _matches(path: str, pattern: str) -> bool:
    """Says whether a pattern matches a whole path, or its last names."""
    if fnmatchcase(path, pattern):
        return True
    if "." in pattern:
        return fnmatchcase(path, f"*.{pattern}")
    return fnmatchcase(path.rpartition(".")[2], pattern)


def _matrix_paths(family: Family, config: Any) -> Iterator[tuple[_Part, list[str]]]:
    """Yields each part of each matrix with its paths: in a checkpoint, in transformers and in Megatron."""
    layers = family.layers(config)
    roots = dict.fromkeys([*family.hf_roots, "model"])
    for rule in family.weights:
        numbers: list[int | None] = [number for number, symbols in enumerate(layers) if str(rule.layer) in symbols]
        if rule.layer is None:
            numbers = [None]
        if not numbers or not rule.width(config):
            continue
        for layer, (part, (hf_names, megatron_names)) in product(numbers, enumerate(_paths_in_layer(rule))):
            prefix = "" if layer is None else f"decoder.layers.{layer}."
            paths = [full_name(name, root, layer) for name in hf_names for root in roots]
            yield (layer, rule, part), paths + [prefix + name for name in megatron_names]


def _paths_in_layer(rule: WeightRule) -> list[tuple[list[str], list[str]]]:
    """Returns each part's paths within its layer, for Hugging Face and for Megatron."""
    if not rule.is_routed:
        return [([name], [rule.megatron]) for name in rule.hf]
    # The experts are adapted all together. So only a wildcard matches an expert's number.
    stored = [name.replace("{expert}", "*").removesuffix(".weight") for name in (*rule.hf, rule.hf_stacked) if name]
    module = stored[0].partition(".*")[0]
    megatron_name, *hf_names = _EXPERT_NAMES[rule.megatron]
    return [(stored + [f"{module}.{name}" for name in hf_names], [f"mlp.experts.{megatron_name}"])]


def _names_by_part(rule: WeightRule) -> list[set[str]]:
    """Returns what a recipe may call each part: its name in the checkpoint, or Megatron's name for all parts."""
    if rule.is_routed:
        return [set(_EXPERT_NAMES[rule.megatron])]
    return [{name.rpartition(".")[2], rule.megatron.rpartition(".")[2]} for name in rule.hf]
