"""The declaration of a model family. Import, export, checksums, the memory estimate and layout checks all read it.

A declaration is plain data, and imports no Megatron. Every `config` here is a language model's transformers config.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Literal

from rl_core.config.policy.parallelism import SplitLimits
from rl_core.model.families.serving import Serving
from rl_core.model.families.vision import Vision

# Megatron counts attention and the MLP as a layer each. These are its symbols for layers in a layer pattern.
ATTENTION = "*"
LATENT_ATTENTION = "+"
DELTA = "G"
MAMBA = "M"
MLP = "-"
MIXTURE = "E"
# Megatron has no symbols for these variants. Each has its own sizes or matrices, and so its own weight rules.
GLOBAL_ATTENTION = "#"
KEYS_AS_VALUES = "K"
SHARING_ATTENTION = "s"
SHARING_GLOBAL_ATTENTION = "S"
WIDE_MLP = "="
_VARIANTS = {
    GLOBAL_ATTENTION: ATTENTION,
    KEYS_AS_VALUES: ATTENTION,
    SHARING_ATTENTION: ATTENTION,
    SHARING_GLOBAL_ATTENTION: ATTENTION,
    WIDE_MLP: MLP,
}

# Megatron gives these two modules the same name in every family.
EMBEDDING_MODULE = "embedding.word_embeddings"
OUTPUT_MODULE = "output_layer"
TOWER_MODULE = "tower"
"""The first pipeline stage holds the vision tower under this name."""


class Fusion(Enum):
    """How Megatron joins several of a checkpoint's tensors into one."""

    STACKED = auto()
    """The tensors follow one another."""
    BY_QUERY_GROUP = auto()
    """Queries, keys and values are interleaved: each group's query heads, then its key head, then its value head."""


@dataclass(frozen=True)
class Heads:
    """The sizes of a layer's attention."""

    size: int
    keys: int
    """The number of key heads, which is also that of value heads."""


@dataclass(frozen=True)
class WeightRule:
    """What a module or a single tensor is called in each library, and how it is fused and split.

    The rule of a module covers its `weight` and its `bias`. A name may hold `{root}`, which stands for one of the
    family's `hf_roots`, and `{expert}`, which stands for an expert's number.
    """

    megatron: str
    hf: tuple[str, ...]
    """The parts of a Hugging Face checkpoint that Megatron fuses into this one."""
    vllm: str
    layer: str | None = None
    """The symbol of the layers that have this module, to which its names are relative. None is outside all layers."""
    is_tensor: bool = False
    """The names are those of tensors, not of modules."""
    transposed: bool = False
    """The checkpoint keeps each expert's matrix as [inputs, outputs]."""
    fusion: Fusion = Fusion.STACKED
    sections: Callable[[Any], tuple[tuple[int, ...], ...]] | None = None
    """For each of `hf`, the rows of the sections that are split over ranks each on its own. None means equal parts."""
    split_dim: int | None = None
    """The dimension that tensor parallelism splits. With None, every rank holds the whole tensor."""
    split_unit: str | None = None
    """The entry of the config that the tensor-parallel size must divide."""
    width: Callable[[Any], int] = lambda config: 0
    """The size of a matrix along `split_dim`, or else its rows. Norms and filters are too small to count."""
    depth: Callable[[Any], int] = lambda config: config.hidden_size
    """The size of the matrix's other side."""
    hf_stacked: str | None = None
    """For routed experts: the one tensor, of [experts, rows, columns], in which some checkpoints keep them all."""
    float32: bool = False
    """The trainer holds it in float32 at any precision, because rounding it would change the model."""
    vllm_expert_dim: int | None = None
    """For routed experts: the dimension of each one's tensor that vLLM splits, unless its ranks hold whole experts."""
    vllm_may_widen: bool = False
    """vLLM holds it in float32 on some GPUs, and in the model's precision on others."""
    heads: Callable[[Any], Heads] | None = None
    """For attention's first matrix. Its first part gives the queries, and any others give keys or values."""

    @property
    def is_routed(self) -> bool:
        """Whether each routed expert has this matrix. Expert parallelism divides such weights."""
        return self.megatron.startswith("mlp.experts.")

    @property
    def is_in_tower(self) -> bool:
        return self.megatron.startswith(f"{TOWER_MODULE}.")


@dataclass(frozen=True)
class Experts:
    """The routed experts of a mixture, and how a token chooses and weighs them."""

    count: int
    top_k: int
    width: int
    score: Literal["softmax", "sigmoid"] = "softmax"
    """With `sigmoid`, the router also has a bias that counts when it chooses and not when it weighs."""
    normalised: bool = True
    """The weights of a token's experts are divided by their sum."""
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    """A token chooses only within this many of the `groups`."""
    shared_width: int = 0
    """The width of the expert that every token goes through, or 0 if there is none."""
    shared_gate: bool = False
    clamped_swiglu: tuple[float, float] | None = None
    """The sharpness and the limit of gpt-oss's activation, whose gates and values alternate."""
    latent_width: int | None = None
    """The routed experts work on a projection of the hidden state to this width."""


@dataclass(frozen=True)
class Multipliers:
    """Constant factors on the embedding, on each layer's addition to the residual stream, and on the logits."""

    embedding: float = 1.0
    residual: float = 1.0
    logits: float = 1.0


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
    required: Mapping[str, Any] = field(default_factory=lambda: {"hidden_act": "silu"})
    """The entries of the config for which the trainer implements only this value."""
    problem: Callable[[Any], str | None] = lambda config: None
    """Says what else in a config the engines would get wrong, as a phrase that follows the model's name."""
    experts: Callable[[Any], Experts | None] = lambda config: None
    window: Callable[[Any, int], int | None] = lambda config, layer: None
    """Gives the most tokens that a token sees in this layer of the checkpoint, itself included. None means all."""
    multipliers: Callable[[Any], Multipliers] = lambda config: Multipliers()
    logit_cap: Callable[[Any], float | None] = lambda config: None
    """Gives the `cap` of a model whose logits go through `cap × tanh(logit / cap)`."""
    rotary: str | None = "llama.modeling_llama:LlamaRotaryEmbedding"
    """The class in `transformers.models` that computes RoPE's angles. None means that the model has no RoPE."""
    hf_roots: tuple[str, ...] = ("model",)
    """The names that checkpoints give to the module that holds the embedding and `layers`."""
    serving: Serving = field(default_factory=Serving)
    vision: Vision | None = None
    twin_settings: Callable[[Any, dict[str, Any]], dict[str, Any]] = lambda config, twin: {}
    """Takes the config and the settings of its tiny twin, and gives those that this family needs on top."""

    def for_run(self, *, sees_images: bool) -> "Family":
        """Returns the family as a run has it: with its tower, or as the language model alone."""
        if not (self.vision and sees_images):
            return replace(self, vision=None)
        return replace(self, serving=replace(self.serving, arguments=self.vision.vllm_arguments))

    def rule_for(self, megatron_name: str, layer: str | None = None) -> WeightRule:
        """Finds the rule of a module or a tensor, in a layer of this kind."""
        for rule in self.weights:
            if (rule.megatron, rule.layer) == (megatron_name, layer):
                return rule
        raise KeyError(f"The family {self.model_type} has no weight rule for Megatron's {megatron_name}.")

    def heads(self, config: Any, layer: str) -> Heads:
        """Returns the sizes of attention in a layer of this kind."""
        heads = self.rule_for("self_attention.linear_qkv", layer).heads
        assert heads
        return heads(config)

    def megatron_layers_per_layer(self, config: Any) -> int:
        """Returns how many of Megatron's layers make one layer of the checkpoint."""
        return len(self.layer_pattern(config)) // int(config.num_hidden_layers)

    def layers(self, config: Any) -> list[str]:
        """Returns Megatron's symbols for each layer of the checkpoint."""
        pattern = self.layer_pattern(config)
        length = self.megatron_layers_per_layer(config)
        return [pattern[start : start + length] for start in range(0, len(pattern), length)]

    def router_layers(self, config: Any) -> list[int]:
        """Returns the numbers of the checkpoint's layers that have a router."""
        return [number for number, symbols in enumerate(self.layers(config)) if MIXTURE in symbols]

    def count_parameters(self, config: Any, *, active: bool = False) -> int:
        """Counts the entries of the model's matrices, or of those that one token uses. Tied embeddings count once."""
        pattern = self.layer_pattern(config)
        experts = self.experts(config)
        total = 0
        for rule in self.weights:
            copies = pattern.count(rule.layer) if rule.layer else 1
            if rule.megatron == OUTPUT_MODULE and config.tie_word_embeddings:
                copies = 0
            if experts and rule.is_routed:
                copies *= experts.top_k if active else experts.count
            if copies:
                total += copies * rule.width(config) * rule.depth(config)
        return total

    def split_limits(self, config: Any) -> SplitLimits:
        pattern = self.layer_pattern(config)
        rules = [rule for rule in self.weights if rule.layer is None or rule.layer in pattern]
        experts = self.experts(config)
        return SplitLimits(
            layers=config.num_hidden_layers,
            attention_heads=config.num_attention_heads,
            tensor_dimensions={rule.split_unit: getattr(config, rule.split_unit) for rule in rules if rule.split_unit},
            key_value_heads=tuple({rule.heads(config).keys for rule in rules if rule.heads}) or (key_heads(config),),
            experts=experts.count if experts else 0,
            expert_width=experts.width if experts else 0,
        )


def in_megatron(pattern: str) -> str:
    """Replaces each variant in a layer pattern with the symbol of its kind in Megatron."""
    return "".join(_VARIANTS.get(symbol, symbol) for symbol in pattern)


def head_size(config: Any) -> int:
    """Where layers differ, it is that of the first."""
    config = _first_layer(config)
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def key_heads(config: Any) -> int:
    """Where layers differ, it is the number in the first."""
    return int(_first_layer(config).num_key_value_heads)


def _first_layer(config: Any) -> Any:
    return config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config
