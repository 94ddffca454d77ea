"""Puts a checkpoint's tensors into the form in which they are sent to vLLM. For most models they are in it already."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from rl_core.model.fp8 import SCALE_SUFFIX, quantise, quantised_rules
from rl_core.model.naming import TensorPlace, full_name, locate
from rl_core.model.source import ModelSpec


def in_vllm_form(tensors: Iterable[tuple[str, Tensor]], model: ModelSpec) -> Iterator[tuple[str, Tensor]]:
    in_fp8 = quantised_rules(model.family, model.config) if model.generates_in_fp8 else []
    for name, tensor in tensors:
        place = locate(model.family, model.config, name)
        if place and place.rule in in_fp8 and place.suffix != ".bias":
            # vLLM reads scales only for experts that are named one by one.
            for own_name, matrix in _unstacked(name, tensor, place):
                entries, scales = quantise(matrix)
                yield own_name, entries
                yield own_name + SCALE_SUFFIX, scales
        elif place and not model.family.serving.reloads_stacked_experts:
            yield from _unstacked(name, tensor, place)
        else:
            yield name, tensor


def _unstacked(name: str, tensor: Tensor, place: TensorPlace) -> Iterator[tuple[str, Tensor]]:
    """Takes a tensor that holds all experts apart. Any other tensor stays as it is."""
    if place.part is not None:
        yield name, tensor
        return
    root = name.partition(".layers.")[0]
    for expert, joined in enumerate(tensor):
        for part_name, part in zip(place.rule.hf, joined.chunk(len(place.rule.hf)), strict=True):
            yield full_name(part_name, root, place.layer, expert), part
