"""Counts the vision tower's parameters and activations. Every GPU that has the tower is taken to hold all of it."""

from dataclasses import dataclass

import torch

from rl_core.config.policy import Policy
from rl_core.model.source import ModelSpec
from rl_core.system.files import hash_json


@dataclass(frozen=True)
class TowerSize:
    """The default is that of a run without a tower."""

    parameters: int = 0
    layers: int = 0
    layer_entries: int = 0
    """What one layer keeps for its backward pass, for the patches of one placeholder token."""
    feature_entries: int = 0
    """What the tower gives the language model for one placeholder token."""
    image_tokens: int = 0
    """The placeholders of the largest image that the processor makes and the context holds."""

    @property
    def encoding(self) -> int:
        """The entries that the largest image needs without a gradient, which are those of one layer."""
        return self.image_tokens * self.layer_entries


_measured: dict[str, TowerSize] = {}


def tower_size(policy: Policy, model: ModelSpec) -> TowerSize:
    if not model.vision:
        return TowerSize()
    key = hash_json([str(model.folder), model.settings, model.context, policy.processor_kwargs])
    if key not in _measured:  # The search for a pack size asks many times.
        _measured[key] = _measure(policy, model)
    return _measured[key]


def _measure(policy: Policy, model: ModelSpec) -> TowerSize:
    # These load the modelling code, which a run without images does not need for its plan.
    from rl_core.chat.images import ImageProcessor
    from rl_core.model.tower import Tower

    assert model.vision
    with torch.device("meta"):
        tower = Tower(model)
    config = model.whole_config.vision_config
    patch_entries = 11 * config.hidden_size + 2 * config.intermediate_size
    return TowerSize(
        parameters=sum(parameter.numel() for parameter in tower.parameters()),
        layers=config.num_hidden_layers,
        layer_entries=model.vision.patches_per_token(model.whole_config) * patch_entries,
        feature_entries=(1 + model.vision.deepstack(model.whole_config)) * model.config.hidden_size,
        image_tokens=min(model.context, ImageProcessor(policy, model).most_tokens),
    )
