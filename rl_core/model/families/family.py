"""The declaration of a model family. Import, export, checksums, the memory estimate and layout checks all read it.

A declaration is plain data, and imports no Megatron. Every `config` here is a model's transformers config.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from rl_core.config.parallelism import SplitLimits

# Megatron counts attention and the MLP as a layer each. These are its symbols for them in a layer pattern.
ATTENTION = "*"
MLP = "-"

# Megatron gives these two modules the same name in every family.
EMBEDDING_MODULE = "embedding.word_embeddings"
OUTPUT_MODULE = "output_layer"


class Fusion(Enum):
    """How Megatron joins several of a checkpoint's tensors into one."""

    STACKED = auto()
    """The tensors follow one another."""
    BY_QUERY_GROUP = auto()
    """Queries, keys and values are interleaved: each group's query heads, then its key head, then its value head."""


@dataclass(frozen=True)
class WeightRule:
    """What one module is called in each library, and how its weight and bias are fused and split."""

    megatron: str
    hf: tuple[str, ...]
    """The modules of a Hugging Face checkpoint that Megatron and vLLM fuse into this one."""
    vllm: str
    layer: str | None = None
    """The symbol of the layers that have this module, to which its names are relative. None is outside all layers."""
    fusion: Fusion = Fusion.STACKED
    split_dim: int | None = None
    """The dimension that tensor parallelism splits. With None, every rank holds the whole tensor."""
    split_unit: str | None = None
    """The entry of the config that the tensor-parallel size must divide."""
    width: Callable[[Any], int] = lambda config: 0
    """The size of a matrix along `split_dim`. Its other side is the hidden size. Norms are too small to count."""


@dataclass(frozen=True)
class Family:
    """All that sets one architecture apart from the others."""

    model_type: str
    layer_pattern: Callable[[Any], str]
    """Gives a symbol for each of Megatron's layers, in order."""
    megatron_options: Callable[[Any], dict[str, Any]]
    """Gives the arguments of Megatron's `TransformerConfig` that differ from those of a plain dense model."""
    weights: tuple[WeightRule, ...]
    unsupported: tuple[str, ...]
    """The entries of the config that must be off, because the trainer would otherwise compute another model."""
    hf_layers: str = "model.layers"
    """The module of a Hugging Face checkpoint that holds the layers."""

    def rule_for(self, megatron_module: str) -> WeightRule:
        for rule in self.weights:
            if rule.megatron == megatron_module:
                return rule
        raise KeyError(f"The family {self.model_type} has no weight rule for Megatron's {megatron_module}.")

    def rule_for_tensor(self, hf_name: str) -> tuple[str, WeightRule]:
        """Finds the rule for a checkpoint's tensor. Returns it after its layer's prefix, such as `model.layers.3.`."""
        module = hf_name.rpartition(".")[0]
        prefix = ""
        if module.startswith(f"{self.hf_layers}."):
            number, _, module = module.removeprefix(f"{self.hf_layers}.").partition(".")
            prefix = f"{self.hf_layers}.{number}."
        for rule in self.weights:
            if module in rule.hf:
                return prefix, rule
        raise KeyError(f"The family {self.model_type} has no weight rule for the tensor {hf_name}.")

    def megatron_layers_per_layer(self, config: Any) -> int:
        """Returns how many of Megatron's layers make one layer of the checkpoint."""
        return len(self.layer_pattern(config)) // int(config.num_hidden_layers)

    def layer_width(self, symbol: str, config: Any) -> int:
        """Returns the summed widths of the matrices in one layer of this kind."""
        return sum(rule.width(config) for rule in self.weights if rule.layer == symbol)

    def count_parameters(self, config: Any) -> int:
        """Counts the entries of the model's matrices. Tied embeddings count once."""
        width = sum(self.layer_width(symbol, config) for symbol in self.layer_pattern(config))
        width += self.rule_for(EMBEDDING_MODULE).width(config)
        if not config.tie_word_embeddings:
            width += self.rule_for(OUTPUT_MODULE).width(config)
        return width * int(config.hidden_size)

    def split_limits(self, config: Any) -> SplitLimits:
        dimensions = {rule.split_unit: getattr(config, rule.split_unit) for rule in self.weights if rule.split_unit}
        return SplitLimits(config.num_hidden_layers, config.num_attention_heads, dimensions)


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
