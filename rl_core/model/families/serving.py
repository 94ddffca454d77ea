"""The part of a family's declaration that says what vLLM needs, and where it departs from the weight rules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class VllmParameter:
    """One of vLLM's parameters, or a module of them. Its names are relative, as those of a weight rule are."""

    name: str
    hf: tuple[str, ...]
    """The parts of the checkpoint that it joins, in order. Each is split over ranks as its own rule says."""
    derive: Callable[[Any, Any], Any] | None = None
    """For a further copy that vLLM makes after loading: takes the config and a rank's shard, and gives the copy."""
    is_checked: bool = True
    """False if vLLM computes it with arithmetic whose last bit depends on the device, or does not report it."""
    layer: str | None = None
    """The symbol of the only layers that have it, if other layers have parts of the same names."""


@dataclass(frozen=True)
class Serving:
    """How vLLM serves a family."""

    arguments: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of `vllm serve` that the family needs."""
    prefix: str = ""
    """What vLLM puts before the names of the language model's parameters. Other parameters are not trained."""
    root: str = "model"
    """What vLLM calls the module that holds the embedding and `layers`, after `prefix`."""
    reloads_stacked_experts: bool = True
    """False if a reload passes over a tensor that holds all experts, so that they must be sent one by one."""
    loads_fp8: bool = True
    """vLLM's loader takes the family's matrices in blocks of FP8."""
    parameters: Callable[[Any], tuple[VllmParameter, ...]] = lambda config: ()
    """Gives the parameters that no rule's `vllm` describes. One that is not derived takes the rules' parts."""
