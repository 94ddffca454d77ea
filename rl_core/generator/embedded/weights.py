"""Copies tensors that have a checkpoint's names into a transformers model, which renames some and fuses experts."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from rl_core.errors import RunFailed
from rl_core.model.naming import TensorPlace, locate
from rl_core.model.source import ModelSpec


@dataclass(frozen=True)
class _Target:
    """The parameter or buffer that a checkpoint's tensor goes to."""

    name: str
    place: TensorPlace

    def view(self, whole: Tensor) -> Tensor:
        """Returns the part of the model's tensor that the checkpoint's tensor fills."""
        place = self.place
        if place.expert is None or place.part is None:
            return whole
        return whole[place.expert].chunk(len(place.rule.hf))[place.part]


def unnesting(spec: ModelSpec) -> dict[str, str] | None:
    """Returns the renaming that takes a language model's tensors out from beside an unused vision tower."""
    if spec.config is spec.whole_config or spec.vision:
        return None
    return {rf"^{re.escape(root)}\.": "model." for root in spec.family.hf_roots if root != "model"}


class WeightWriter:
    """Writes one tensor at a time, in place, so that it needs no memory of its own."""

    def __init__(self, spec: ModelSpec, model: Any) -> None:
        self.spec = spec
        self.model = model
        conversions = get_model_conversion_mapping(model, key_mapping=unnesting(spec))
        self._renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        self._converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
        self._targets: dict[str, _Target | None] = {}

    def write(self, tensors: Iterable[tuple[str, Tensor]]) -> bool:
        """Raises unless the tensors fill every parameter and stored buffer. Returns whether the tower has changed."""
        has_new_tower = False
        weights = self.model.state_dict(keep_vars=True)
        # Tied weights are one object under two names, so they are counted by identity.
        filled: dict[int, dict[tuple[int | None, int | None], int]] = defaultdict(dict)
        for name, tensor in tensors:
            target = self._target(name)
            if target is None:
                continue
            if target.name not in weights:
                raise RunFailed(f"A weight sync sent {name}, which the generator's model does not have.")
            whole = weights[target.name]
            view = target.view(whole)
            if view.shape != tensor.shape:
                raise RunFailed(f"A weight sync sent {name} as {list(tensor.shape)}, and not as {list(view.shape)}.")
            if target.place.rule.is_in_tower and not has_new_tower:
                has_new_tower = not view.equal(tensor.to(view))
            view.copy_(tensor)
            filled[id(whole)][target.place.expert, target.place.part] = view.numel()
        missed = [name for name, whole in weights.items() if sum(filled[id(whole)].values()) < whole.numel()]
        if missed:
            raise RunFailed(f"A weight sync did not reach all of {', '.join(missed[:3])}.")
        return has_new_tower

    def restore_float32(self, checkpoint: Mapping[str, Tensor]) -> None:
        """Undoes the rounding of the weights that the trainer holds in float32 at any precision."""
        weights = self.model.state_dict(keep_vars=True)
        for name in checkpoint:
            target = self._target(name)
            if target and target.place.rule.float32:
                weights[target.name].data = checkpoint[name].float().clone()

    def _target(self, name: str) -> _Target | None:
        if name not in self._targets:
            place = locate(self.spec.family, self.spec.config, name)
            own_name, _ = rename_source_key(name, self._renamings, self._converters)
            self._targets[name] = _Target(own_name, place) if place else None
        return self._targets[name]
