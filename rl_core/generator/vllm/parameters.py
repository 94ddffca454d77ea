"""Works out what vLLM's loader makes of a checkpoint: which tensors it fuses, and which piece each rank holds."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rl_core.generator.protocol import Sharding
from rl_core.model.families.family import WeightRule
from rl_core.model.families.serving import VllmParameter
from rl_core.model.fp8 import SCALE_SUFFIX
from rl_core.model.naming import TensorPlace, full_name, locate
from rl_core.model.source import ModelSpec

_VOCABULARY_MULTIPLE = 64
"""vLLM pads the embedding and the output layer to a multiple of this many rows."""
_CACHE_SCALES = (".q_scale", ".k_scale", ".v_scale", ".prob_scale")
"""A quantised model's attention has these parameters for its cache. No checkpoint of Winnow's sets them."""
_TOWER_QKV = VllmParameter("qkv_proj", ("q_proj", "k_proj", "v_proj"))


@dataclass(frozen=True)
class Part:
    """The tensor that one of a rule's `hf` names stands for."""

    rule: WeightRule
    index: int
    tensor: Tensor


@dataclass(frozen=True)
class Parameter:
    """One of vLLM's parameters, with all the tensors that go into it."""

    name: str
    declaration: VllmParameter
    experts: list[list[Part]]
    """The parts of each routed expert. Any other parameter has one such list."""

    @property
    def rule(self) -> WeightRule:
        return self.experts[0][0].rule

    @property
    def is_quantised(self) -> bool:
        """Whether it holds FP8 entries or their scales, which vLLM keeps in the dtype in which they arrive."""
        return self.name.endswith(SCALE_SUFFIX) or self.experts[0][0].tensor.dtype == torch.float8_e4m3fn

    @property
    def nbytes(self) -> int:
        return sum(part.tensor.nbytes for parts in self.experts for part in parts)


class Fuser:
    """Collects a checkpoint's tensors, in any order, into vLLM's parameters. It holds only the incomplete ones."""

    def __init__(self, model: ModelSpec) -> None:
        self.model = model
        self._declared = model.family.serving.parameters(model.config)
        self._waiting: dict[str, dict[tuple[int, str], Part]] = defaultdict(dict)

    def add(self, hf_name: str, tensor: Tensor) -> list[Parameter]:
        """Returns the parameters that this tensor completes."""
        scale_suffix = SCALE_SUFFIX if hf_name.endswith(SCALE_SUFFIX) else ""
        place = locate(self.model.family, self.model.config, hf_name.removesuffix(scale_suffix))
        if place is None:
            return []
        if place.rule.is_in_tower:
            return self._add_to_tower(place.rule, tensor)
        experts = self.model.experts.count if self.model.experts and place.rule.is_routed else 1
        serving = self.model.family.serving
        completed = []
        for expert, part in _unstack(place, tensor):
            source = part.rule.hf[part.index]
            for declaration in self._parameters_with(source, part.rule):
                name = serving.prefix + full_name(declaration.name, serving.root, place.layer)
                name += "" if declaration.derive else place.suffix + scale_suffix
                self._waiting[name][expert, source] = part
                if len(self._waiting[name]) == experts * len(set(declaration.hf)):
                    parts = self._waiting.pop(name)
                    ordered = [[parts[number, hf] for hf in declaration.hf] for number in range(experts)]
                    completed.append(Parameter(name, declaration, ordered))
        return completed

    def _add_to_tower(self, rule: WeightRule, tensor: Tensor) -> list[Parameter]:
        """vLLM fuses only the queries, keys and values of a vision tower."""
        assert self.model.vision
        module = rule.vllm.split(".")[-2]
        is_fused = module in _TOWER_QKV.hf
        declaration = _TOWER_QKV if is_fused else VllmParameter(module, (module,))
        name = rule.vllm.replace(module, declaration.name)
        split_rule = replace(rule, split_dim=self.model.vision.vllm_splits.get(module))
        self._waiting[name][0, module] = Part(split_rule, 0, tensor)
        if len(self._waiting[name]) < len(declaration.hf):
            return []
        parts = self._waiting.pop(name)
        return [Parameter(name, declaration, [[parts[0, source] for source in declaration.hf]])]

    def _parameters_with(self, source: str, rule: WeightRule) -> list[VllmParameter]:
        """Returns the parameters that this one of the rule's `hf` goes into, and that can be checked."""
        declared = [parameter for parameter in self._declared if parameter.layer in (None, rule.layer)]
        taken = {hf for parameter in declared if not parameter.derive for hf in parameter.hf}
        by_rule = VllmParameter(rule.vllm, tuple(hf for hf in rule.hf if hf not in taken))
        return [parameter for parameter in (by_rule, *declared) if source in parameter.hf and parameter.is_checked]


def unfused(parameter: Parameter, hf_name: str) -> list[Parameter]:
    """Splits a fused parameter into the checkpoint's tensors. `hf_name` is the name of any one of them."""
    if parameter.rule.is_routed or len(parameter.declaration.hf) == 1:
        return [parameter]
    sources = parameter.declaration.hf
    named = next(source for source in sources if source in hf_name)
    return [
        Parameter(hf_name.replace(named, source), parameter.declaration, [[part]])
        for source, part in zip(sources, parameter.experts[0], strict=True)
    ]


def is_checked(name: str, model: ModelSpec) -> bool:
    """Tells whether a parameter that vLLM reports is synced, and its bits can be predicted."""
    serving = model.family.serving
    unchecked = tuple(
        f".{parameter.name}" for parameter in serving.parameters(model.config) if not parameter.is_checked
    )
    prefixes = (serving.prefix, *(model.vision.tower.values() if model.vision else ()))
    return name.startswith(prefixes) and not name.endswith(unchecked + _CACHE_SCALES)


def distinct_shards(parameter: Parameter, sharding: Sharding) -> int:
    """Returns how many different shards there are. Rank r holds the one numbered r modulo that."""
    if parameter.rule.is_routed:
        return sharding.ranks
    return 1 if parameter.rule.split_dim is None else sharding.tensor


def shard(parameter: Parameter, rank: int, sharding: Sharding, model: ModelSpec) -> Iterator[Tensor]:
    """Yields the pieces that follow one another in this rank's parameter."""
    if parameter.rule.is_routed:
        yield from _expert_pieces(parameter, rank, sharding)
        return
    (parts,) = parameter.experts
    derive = parameter.declaration.derive
    for part in parts:
        for piece in _pieces(part, rank, sharding.tensor, model):
            yield derive(model.config, piece) if derive else piece


def _unstack(place: TensorPlace, tensor: Tensor) -> Iterator[tuple[int, Part]]:
    """Yields each expert's number with each of its parts. A tensor outside the experts counts as the first one's."""
    tensor = tensor.mT if place.rule.transposed else tensor
    if place.part is not None:
        yield place.expert or 0, Part(place.rule, place.part, tensor)
        return
    for expert, matrix in enumerate(tensor):
        for index, rows in enumerate(matrix.chunk(len(place.rule.hf))):
            yield expert, Part(place.rule, index, rows)


def _expert_pieces(parameter: Parameter, rank: int, sharding: Sharding) -> Iterator[Tensor]:
    if sharding.whole_experts:
        for expert in torch.arange(len(parameter.experts)).tensor_split(sharding.ranks)[rank].tolist():
            yield from (part.tensor for part in parameter.experts[expert])
        return
    for parts in parameter.experts:
        for part in parts:
            if part.rule.vllm_expert_dim is None:  # A bias on the output must enter the ranks' sum only once.
                yield torch.zeros_like(part.tensor) if rank else part.tensor
            else:
                yield part.tensor.chunk(sharding.ranks, part.rule.vllm_expert_dim)[rank]


def _pieces(part: Part, rank: int, ranks: int, model: ModelSpec) -> list[Tensor]:
    rule = part.rule
    if rule.split_dim is None or rule.split_dim >= part.tensor.ndim:  # The second kind is a bias on the output.
        return [part.tensor]
    if rule.split_unit == "vocab_size":
        return _vocabulary_pieces(part.tensor, rank, ranks)
    if rule.heads and part.index > 0:
        count = min(ranks, rule.heads(model.config).keys)  # With more ranks than heads, neighbours share a head.
        return [part.tensor.chunk(count)[rank * count // ranks]]
    sections = [part.tensor]
    if rule.sections and not rule.heads:  # Queries are one section, and FP8's scales for them have fewer rows.
        sections = list(part.tensor.split(list(rule.sections(model.config)[part.index])))
    return [section.chunk(ranks, rule.split_dim)[rank] for section in sections]


def _vocabulary_pieces(matrix: Tensor, rank: int, ranks: int) -> list[Tensor]:
    length = (len(matrix) + -len(matrix) % _VOCABULARY_MULTIPLE) // ranks
    rows = matrix[rank * length : (rank + 1) * length]
    return [rows, matrix.new_zeros(length - len(rows), matrix.shape[1])]
