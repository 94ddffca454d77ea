"""Counts the bytes of one trainer rank's tensors on a GPU, from the family's declaration and the recipe."""

from dataclasses import dataclass, replace
from itertools import accumulate

from rl_core.cluster.layout import Shares
from rl_core.config.recipe import Recipe
from rl_core.model.adapters import adapter_entries
from rl_core.model.families.family import OUTPUT_MODULE, WeightRule
from rl_core.model.frozen.spec import FrozenSpec
from rl_core.model.source import ModelSpec
from rl_core.run.memory.layers import FLOAT32, LayerBytes, LayerMemory
from rl_core.run.memory.tower import TowerSize, tower_size

# These repeat the trainer's own limits, because importing them would load Triton and Megatron.
FUSED_SLICE = 16384
PLAIN_CHUNK_LOGITS = 2**27


@dataclass(frozen=True)
class TrainerMemory:
    """One rank's bytes while its largest pack goes through the backward pass."""

    weights: float
    reference: float
    teacher: float
    gradient: float
    optimizer: float
    activations: float
    logits: float
    optimizer_on_host: float
    """With `optimizer_cpu_offload`, these bytes are in host memory: Adam's state, and a copy of the gradient."""

    @property
    def on_gpu(self) -> dict[str, float]:
        return {name: size for name, size in vars(self).items() if name != "optimizer_on_host"}

    @property
    def total(self) -> float:
        return sum(self.on_gpu.values())

    @property
    def state(self) -> float:
        """The bytes that must outlive a step. The gradient need not."""
        return self.weights + self.reference + self.teacher + self.optimizer

    def staying(self, shares: Shares) -> float:
        """Returns the bytes that stay on the GPU in vLLM's turn."""
        return {"nothing": 0, "weights": self.weights, "state": self.state}[shares.stays]


def adam_bytes(model: ModelSpec) -> int:
    """Adam keeps two float32 moments for each parameter, and a master copy unless the weights are float32."""
    return 8 if model.precision == "float32" else 12


def largest_rank(recipe: Recipe, model: ModelSpec, ranks: int) -> TrainerMemory:
    return max(memory_by_stage(recipe, model, ranks), key=lambda memory: memory.total)


def memory_by_stage(recipe: Recipe, model: ModelSpec, ranks: int) -> list[TrainerMemory]:
    """Returns the memory of a rank in each pipeline stage, in a trainer with this many ranks."""
    remaining = model.family.layers(model.config)
    stages = []
    for number, count in enumerate(recipe.policy.megatron_cfg.parallelism.layers_per_stage(len(remaining))):
        stages.append(_Stage(recipe, model, number, remaining[:count]).memory(ranks))
        remaining = remaining[count:]
    return stages


class _Stage:
    """One rank's share of one pipeline stage."""

    def __init__(self, recipe: Recipe, model: ModelSpec, number: int, layers: list[str]) -> None:
        """`layers` has Megatron's symbols for each of the stage's layers."""
        self.recipe = recipe
        self.model = model
        self.parallelism = recipe.policy.megatron_cfg.parallelism
        self.number = number
        self.layers = layers
        self.is_last = number == self.parallelism.pipeline - 1
        self.pack = LayerMemory(recipe, model)
        self.tower = tower_size(recipe.policy, model) if number == 0 else TowerSize()

    def memory(self, ranks: int) -> TrainerMemory:
        dense = self._parameters(routed=False)
        routed = self._parameters(routed=True)
        megatron = self.recipe.policy.megatron_cfg
        frozen = 0.0
        if megatron.peft.enabled:
            frozen = dense + routed
            dense = self._adapter_parameters(routed=False)
            routed = self._adapter_parameters(routed=True)
        elif megatron.freeze_vision_tower:
            frozen = self.tower.parameters
            dense -= frozen
        optimized = dense + routed
        is_on_host = megatron.optimizer.optimizer_cpu_offload
        if megatron.optimizer.use_distributed_optimizer or is_on_host:
            dense_replicas = self.parallelism.replicas(ranks) * self.parallelism.context
            optimized = dense / dense_replicas + routed / self.parallelism.expert_replicas(ranks)
        weights = (frozen + dense + routed) * self.pack.value_bytes
        has_copy = self.recipe.has_reference and not megatron.peft.enabled
        logits = self._logits() if self.is_last else 0
        beside = {frozen.role: self._of_frozen(frozen) for frozen in self.model.frozen}
        frozen_weights = {role: stage._weights() for role, stage in beside.items()}
        scoring = max((stage._scoring() for stage in beside.values()), default=0)
        return TrainerMemory(
            weights=weights,
            reference=frozen_weights.get("reference", weights if has_copy else 0),
            teacher=frozen_weights.get("teacher", 0),
            gradient=(dense + routed) * FLOAT32,
            optimizer=0 if is_on_host else optimized * adam_bytes(self.model),
            activations=max(self._activations(logits), scoring - logits),
            logits=logits,
            optimizer_on_host=optimized * 4 * FLOAT32 if is_on_host else 0,
        )

    def _of_frozen(self, frozen: FrozenSpec) -> "_Stage":
        """Returns this rank's share of a model that only scores."""
        model = replace(frozen.model, precision=self.model.precision, context=self.model.context)
        policy = frozen.policy.model_copy(update={"sequence_packing": self.recipe.policy.sequence_packing})
        layers = model.family.layers(model.config)
        counts = policy.megatron_cfg.parallelism.layers_per_stage(len(layers))
        own = layers[sum(counts[: self.number]) :][: counts[self.number]]
        return _Stage(self.recipe.model_copy(update={"policy": policy}), model, self.number, own)

    def _weights(self) -> float:
        return (self._parameters(routed=False) + self._parameters(routed=True)) * self.pack.value_bytes

    def _scoring(self) -> float:
        """Counts the most that a pass without a gradient needs, which is one layer's tensors or the logits."""
        layers = [self.pack.of(symbol) for symbol in set("".join(self.layers))]
        return max([self._logits() if self.is_last else 0, *(layer.kept + layer.working for layer in layers)])

    def _parameters(self, *, routed: bool) -> float:
        """Counts this rank's entries of the routed experts' matrices, or of all other matrices."""
        rules = [rule for rule in self.model.family.weights if rule.is_routed == routed]
        tower = 0 if routed else self.tower.parameters
        return tower + sum(self._copies(rule) * self._share(rule) for rule in rules if self._copies(rule))

    def _adapter_parameters(self, *, routed: bool) -> float:
        """Counts the entries of this rank's adapters, as if tensor parallelism divided none of them."""
        entries = adapter_entries(self.model.family, self.model.config, self.recipe.policy.megatron_cfg.peft)
        total = sum(self._copies(rule) * count for rule, count in entries.items() if rule.is_routed == routed)
        return total / self.parallelism.expert if routed else total

    def _copies(self, rule: WeightRule) -> int:
        if rule.layer:
            return "".join(self.layers).count(rule.layer)
        if rule.megatron.startswith("embedding."):
            return self.number == 0
        shares_embedding = self.number == 0 and self.model.config.tie_word_embeddings
        return self.is_last and not (rule.megatron == OUTPUT_MODULE and shares_embedding)

    def _share(self, rule: WeightRule) -> float:
        entries = rule.width(self.model.config) * rule.depth(self.model.config)
        if rule.is_routed and self.model.experts:
            return entries * self.model.experts.count / self.parallelism.expert
        return entries if rule.split_dim is None else entries / self.parallelism.tensor

    def _activations(self, logits: float) -> float:
        """Counts what the layers keep for the backward pass, and what the layer that it has reached needs.

        The logits are gone by then, so that layer counts only as far as it needs more than they did.
        """
        pack = self.pack
        by_symbol = {symbol: pack.of(symbol) for symbol in set("".join(self.layers))}
        kept = sum(by_symbol[symbol].kept for symbol in "".join(self.layers))
        working = max(layer.working for layer in by_symbol.values())
        if self.recipe.policy.megatron_cfg.activation_checkpointing:
            kept = len(self.layers) * pack.residual
            working = max(_recomputed([by_symbol[symbol] for symbol in layer]) for layer in set(self.layers))
            kept += pack.handed_on
        if (
            not pack.has_flash or pack.has_variants
        ):  # The layers share the attention mask, which is that of the whole pack.
            kept += self.model.context * pack.column * self.parallelism.context
        packs_in_flight = self.parallelism.pipeline - self.number
        images = self._images()
        # The tower runs before the layers of its pack, and its backward pass after theirs.
        beyond_kept = max(0, working - logits, images.working - kept - logits)
        return packs_in_flight * (kept + images.kept) + beyond_kept

    def _images(self) -> LayerBytes:
        """Counts the tower's activations for a pack that is all placeholders."""
        megatron = self.recipe.policy.megatron_cfg
        tower = self.tower
        kept = self.pack.tokens * tower.feature_entries
        working = tower.encoding
        if not megatron.freeze_vision_tower:
            working += 2 * tower.parameters  # Its gradients arrive together, and are then scaled.
            if megatron.activation_checkpointing:
                working += tower.layers * tower.encoding
            else:
                kept += self.pack.tokens * tower.layers * tower.layer_entries
        return LayerBytes(kept * self.pack.value_bytes, working * self.pack.value_bytes)

    def _logits(self) -> float:
        """Counts the logits that exist at one time, and the output layer's inputs and gradients."""
        pack = self.pack
        vocabulary = self.model.family.rule_for(OUTPUT_MODULE).width(self.model.config) / self.parallelism.tensor
        hidden_states = pack.tokens * pack.hidden_size * (3 * pack.value_bytes + FLOAT32)
        matrix = vocabulary * pack.hidden_size
        if pack.is_fused:
            logit_bytes = pack.value_bytes + (FLOAT32 if self.model.float32_logits else 0)
            return hidden_states + pack.tokens * min(vocabulary, FUSED_SLICE) * logit_bytes + matrix * pack.value_bytes
        chunk = min(pack.tokens * vocabulary, PLAIN_CHUNK_LOGITS)
        return hidden_states + chunk * (2 * pack.value_bytes + FLOAT32) + matrix * (pack.value_bytes + FLOAT32)


def _recomputed(parts: list[LayerBytes]) -> float:
    """Returns the peak of a layer that is computed again. While one part runs, the parts after it hold nothing."""
    kept = accumulate(part.kept for part in parts)
    return max(so_far + part.working for so_far, part in zip(kept, parts, strict=True))
