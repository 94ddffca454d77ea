"""Counts the bytes of one trainer rank's tensors on a GPU, from the family's declaration and the recipe."""

from dataclasses import astuple, dataclass

from rl_core.config.recipe import Recipe
from rl_core.model.families.family import ATTENTION, EMBEDDING_MODULE, OUTPUT_MODULE
from rl_core.model.source import ModelSpec

_FLOAT32 = 4
# These repeat the trainer's own limits, because importing them would load Triton and Megatron.
FUSED_SLICE = 16384
PLAIN_CHUNK_LOGITS = 2**27


@dataclass(frozen=True)
class TrainerMemory:
    """One rank's bytes while its largest pack goes through the backward pass."""

    weights: float
    reference: float
    gradient: float
    optimizer: float
    activations: float
    logits: float

    @property
    def total(self) -> float:
        return float(sum(astuple(self)))

    @property
    def offloaded(self) -> float:
        """The bytes that an offload copies to the host. It discards the gradient."""
        return self.weights + self.reference + self.optimizer


def adam_bytes(model: ModelSpec) -> int:
    """Adam keeps two float32 moments for each parameter, and a master copy unless the weights are float32."""
    return 8 if model.precision == "float32" else 12


def largest_rank(recipe: Recipe, model: ModelSpec, ranks: int) -> TrainerMemory:
    return max(memory_by_stage(recipe, model, ranks), key=lambda memory: memory.total)


def memory_by_stage(recipe: Recipe, model: ModelSpec, ranks: int) -> list[TrainerMemory]:
    """Returns the memory of a rank in each pipeline stage, in a trainer with this many ranks."""
    stages = recipe.policy.megatron_cfg.parallelism.pipeline
    return [_Stage(recipe, model, number).memory(ranks) for number in range(stages)]


class _Stage:
    """One rank's share of one pipeline stage."""

    def __init__(self, recipe: Recipe, model: ModelSpec, number: int) -> None:
        self.recipe = recipe
        self.model = model
        self.parallelism = recipe.policy.megatron_cfg.parallelism
        self.number = number
        self.is_last = number == self.parallelism.pipeline - 1
        self.is_fused = recipe.policy.kernels != "plain"
        self.has_flash = self.is_fused and model.precision == "bfloat16"
        self.hidden_size = int(model.config.hidden_size)
        self.value_bytes = model.dtype.itemsize
        packing = recipe.policy.sequence_packing
        self.tokens = max(packing.train_mb_tokens if packing.enabled else 0, model.context)

        layer_counts = self.parallelism.layers_per_stage(model.config.num_hidden_layers)
        length = model.family.megatron_layers_per_layer(model.config)
        pattern = model.family.layer_pattern(model.config)
        first = sum(layer_counts[:number])
        starts = range(first * length, (first + layer_counts[number]) * length, length)
        self.layers = [pattern[start : start + length] for start in starts]
        """Megatron's symbols for each of this stage's layers."""

    def memory(self, ranks: int) -> TrainerMemory:
        parameters = self._parameters()
        is_sharded = self.recipe.policy.megatron_cfg.optimizer.use_distributed_optimizer
        has_reference = bool(self.recipe.loss_fn.reference_policy_kl_penalty)
        logits = self._logits() if self.is_last else 0
        return TrainerMemory(
            weights=parameters * self.value_bytes,
            reference=parameters * self.value_bytes if has_reference else 0,
            gradient=parameters * _FLOAT32,
            optimizer=parameters * adam_bytes(self.model) / (self.parallelism.replicas(ranks) if is_sharded else 1),
            activations=self._activations(logits),
            logits=logits,
        )

    def _parameters(self) -> float:
        width = sum(self._width(symbol, 0) + self._width(symbol, 1) for symbol in "".join(self.layers))
        if self.number == 0:
            width += self._vocabulary(EMBEDDING_MODULE)
        shares_embedding = self.number == 0 and self.model.config.tie_word_embeddings
        if self.is_last and not shares_embedding:
            width += self._vocabulary(OUTPUT_MODULE)
        return width * self.hidden_size

    def _activations(self, logits: float) -> float:
        """Counts what the layers keep for the backward pass, and what the layer that it has reached needs.

        The logits are gone by then, so that layer counts only as far as it needs more than they did.
        """
        by_symbol = {symbol: self._kept_values(symbol) for symbol in set("".join(self.layers))}
        by_layer = [sum(by_symbol[symbol] for symbol in layer) for layer in self.layers]
        working = max(self._width(symbol, 0) for symbol in by_symbol) + self.hidden_size
        kept = sum(by_layer)
        if self.recipe.policy.megatron_cfg.activation_checkpointing:
            kept = len(self.layers) * self.hidden_size
            working += max(by_layer)
        if not self.has_flash:
            kept += self.model.context  # The layers share the attention mask.
        packs_in_flight = self.parallelism.pipeline - self.number
        bytes_per_value = self.tokens * self.value_bytes
        return packs_in_flight * kept * bytes_per_value + max(0, working * bytes_per_value - logits)

    def _kept_values(self, symbol: str) -> float:
        """Counts the values that one of Megatron's layers keeps for each token."""
        first_output = self._width(symbol, 0)
        second_input = self._width(symbol, 1)
        kept = 2 * self.hidden_size + second_input  # These are the inputs of the norm and of the two matrices.
        if symbol != ATTENTION:
            silu_output = 0 if self.is_fused else second_input
            return kept + first_output + silu_output
        if self.model.family.megatron_options(self.model.config).get("qk_layernorm"):
            kept += first_output  # These are the heads before their norms.
        if self.has_flash:
            return kept + first_output
        # The plain attention keeps padded queries, keys, values and outputs, each with as many heads as the queries.
        return kept + 4 * second_input

    def _logits(self) -> float:
        """Counts the logits that exist at one time, and the output layer's inputs and gradients."""
        vocabulary = self._vocabulary(OUTPUT_MODULE)
        hidden_states = self.tokens * self.hidden_size * (3 * self.value_bytes + _FLOAT32)
        matrix = vocabulary * self.hidden_size
        if self.is_fused:
            return hidden_states + (self.tokens * min(vocabulary, FUSED_SLICE) + matrix) * self.value_bytes
        chunk = min(self.tokens * vocabulary, PLAIN_CHUNK_LOGITS)
        return hidden_states + chunk * (2 * self.value_bytes + _FLOAT32) + matrix * (self.value_bytes + _FLOAT32)

    def _width(self, symbol: str, split_dim: int) -> float:
        """Returns this rank's share of the widths of a layer's matrices that are split along this dimension."""
        rules = [rule for rule in self.model.family.weights if rule.layer == symbol and rule.split_dim == split_dim]
        return sum(rule.width(self.model.config) for rule in rules) / self.parallelism.tensor

    def _vocabulary(self, module: str) -> float:
        return self.model.family.rule_for(module).width(self.model.config) / self.parallelism.tensor
