"""Connects the names of a checkpoint's tensors with its family's weight rules."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

from rl_core.model.families.family import EMBEDDING_MODULE, TOWER_MODULE, Family, WeightRule


@dataclass(frozen=True)
class TensorPlace:
    """Says which part of which rule a checkpoint's tensor is."""

    rule: WeightRule
    layer: int | None
    """The number of its layer in the checkpoint."""
    part: int | None
    """Its index in `rule.hf`. None means that it is `rule.hf_stacked`."""
    expert: int | None
    suffix: str
    """`.weight` or `.bias` under the rule of a module, and otherwise empty."""


def find_root(family: Family, names: Container[str]) -> str:
    """Returns the one of the family's `hf_roots` that a checkpoint with these tensors uses."""
    (embedding,) = family.rule_for(EMBEDDING_MODULE).hf
    present = (root for root in family.hf_roots if f"{embedding.format(root=root)}.weight" in names)
    return next(present, family.hf_roots[0])


def full_name(name: str, root: str, layer: int | None, expert: int | None = None) -> str:
    """Turns a name in a rule into the name that a checkpoint uses."""
    prefix = "" if layer is None else f"{root}.layers.{layer}."
    return prefix + name.format(root=root, expert=expert)


def locate(family: Family, config: Any, hf_name: str) -> TensorPlace | None:
    """Finds the rule of a checkpoint's tensor. Returns None for one that no engine loads, as in an unused tower."""
    if rule := tower_rule(family, hf_name):
        return TensorPlace(rule, layer=None, part=0, expert=None, suffix="")
    roots = "|".join(map(re.escape, family.hf_roots))
    layer = None
    symbols: list[str | None] = [None]
    if match := re.fullmatch(rf"(?:{roots})\.layers\.(\d+)\.(.+)", hf_name):
        layer = int(match[1])
        hf_name = match[2]
        if layer >= config.num_hidden_layers:
            return None
        symbols = list(family.layers(config)[layer])
    expert = None
    if match := re.search(r"\bexperts\.(\d+)\.", hf_name):
        expert = int(match[1])
    for rule in family.weights:
        if rule.layer in symbols:
            for name, part, suffix in _names(rule, family, expert):
                if name + suffix == hf_name:
                    return TensorPlace(rule, layer, part, expert, suffix)
    return None


def tower_rule(family: Family, hf_name: str) -> WeightRule | None:
    """Returns the rule of a tensor of the vision tower. The trainer holds each one whole, as transformers does."""
    path = family.vision and family.vision.tower_path(hf_name)
    if not (family.vision and path):
        return None
    module, name = path
    return WeightRule(
        megatron=f"{TOWER_MODULE}.base.{module}.{name}",
        hf=(hf_name,),
        vllm=f"{family.vision.tower[module]}.{name}",
        is_tensor=True,
    )


def _names(rule: WeightRule, family: Family, expert: int | None) -> Iterator[tuple[str, int | None, str]]:
    """Yields each name that the rule covers, with its part and its suffix."""
    if rule.hf_stacked:
        yield rule.hf_stacked, None, ""
    for root in family.hf_roots:
        for part, name in enumerate(rule.hf):
            for suffix in ("",) if rule.is_tensor else (".weight", ".bias"):
                yield name.format(root=root, expert=expert), part, suffix
