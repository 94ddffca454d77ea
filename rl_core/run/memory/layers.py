"""Counts the bytes of the activations that each kind of layer holds on one trainer rank, for one full pack."""

import math
from dataclasses import dataclass

from rl_core.config.recipe import Recipe
from rl_core.model.families.family import DELTA, LATENT_ATTENTION, MAMBA, MIXTURE, MLP, in_megatron
from rl_core.model.source import ModelSpec

FLOAT32 = 4
SCAN_CHUNK_TOKENS = 64  # It repeats the trainer's own, because importing that would load Megatron.


@dataclass(frozen=True)
class LayerBytes:
    kept: float
    """What the layer keeps from its forward pass until its backward pass."""
    working: float
    """What it needs on top of that while it runs."""


@dataclass(frozen=True)
class Recurrence:
    """The sizes of a whole recurrent layer."""

    heads: int
    key_size: int
    value_size: int
    filtered_width: int
    filter_taps: int


def recurrence(model: ModelSpec, symbol: str) -> Recurrence:
    config = model.config
    if symbol == DELTA:
        heads = config.linear_num_value_heads
        key_width = config.linear_num_key_heads * config.linear_key_head_dim
        filtered = 2 * key_width + heads * config.linear_value_head_dim
        return Recurrence(
            heads, config.linear_key_head_dim, config.linear_value_head_dim, filtered, config.linear_conv_kernel_dim
        )
    heads = config.mamba_num_heads
    filtered = 2 * config.n_groups * config.ssm_state_size + heads * config.mamba_head_dim
    return Recurrence(heads, config.ssm_state_size, config.mamba_head_dim, filtered, config.conv_kernel)


class LayerMemory:
    """Context parallelism divides all of a layer's activations: by tokens, or where tokens meet, by heads."""

    def __init__(self, recipe: Recipe, model: ModelSpec) -> None:
        megatron = recipe.policy.megatron_cfg
        packing = recipe.policy.sequence_packing
        self.model = model
        self.parallelism = megatron.parallelism
        self.options = model.family.megatron_options(model.config)
        self.is_fused = recipe.policy.kernels != "plain"
        self.has_flash = self.is_fused and model.precision == "bfloat16"
        self.has_fused_activation = self.is_fused and self.options.get("activation_func", "silu") == "silu"
        pattern = model.family.layer_pattern(model.config)
        self.has_variants = pattern != in_megatron(pattern)
        self.value_bytes = model.dtype.itemsize
        self.hidden_size = int(model.config.hidden_size)
        self.tokens = max(packing.tokens if packing.enabled else 0, model.context) / self.parallelism.context
        self.sequence_ranks = self.parallelism.tensor if megatron.sequence_parallel or model.experts else 1
        self.column = self.tokens * self.value_bytes
        """The bytes of one value for each of this rank's tokens."""
        self.residual = self.column * self.hidden_size / self.sequence_ranks
        """The bytes of the hidden state between two layers."""

    @property
    def handed_on(self) -> float:
        """The bytes of all layers' own embeddings and of what made them, which recomputation does not free."""
        rules = [rule for rule in self.model.family.weights if rule.megatron == "embedding.layer_inputs.projection"]
        return 2 * sum(rule.width(self.model.config) for rule in rules) * self.column / self.sequence_ranks

    def of(self, symbol: str) -> LayerBytes:
        """Counts one of Megatron's layers, with its norm's input and output."""
        mixer = self._mixer(symbol)
        has_float32_norm = self.options.get("layernorm_zero_centered_gamma")
        norm_input = self.residual * (FLOAT32 / self.value_bytes if has_float32_norm else 1)
        whole_hidden_state = self.column * self.hidden_size
        kept = mixer.kept + norm_input + self.residual + self._kept_by_variants(symbol)
        return LayerBytes(kept, mixer.working + whole_hidden_state)

    def _kept_by_variants(self, symbol: str) -> float:
        """Counts the inputs of the further norms of Gemma 4's layers, and what their own embeddings add."""
        if not self.has_variants:
            return 0
        rules = {rule.megatron: rule for rule in self.model.family.weights if rule.layer == symbol}
        kept = self.residual * sum(name.endswith(("output_norm", "routed_input_norm", "scale")) for name in rules)
        gate = rules.get("own_input.per_layer_input_gate")
        if gate and (width := gate.width(self.model.config)):
            kept += 2 * self.residual + 6 * width * self.column / self.sequence_ranks
        return kept

    def _mixer(self, symbol: str) -> LayerBytes:
        if in_megatron(symbol) == MLP:
            return self._mlp(symbol, is_fused=self.has_fused_activation)
        if symbol == MIXTURE:
            return self._mixture()
        if symbol in (DELTA, MAMBA):
            return self._recurrent(symbol)
        if symbol == LATENT_ATTENTION:
            return self._latent_attention()
        return self._attention(symbol)

    def _mlp(self, symbol: str, *, is_fused: bool) -> LayerBytes:
        first_output = self._split_bytes(symbol, 0)
        second_input = self._split_bytes(symbol, 1)
        activated_gate = 0 if is_fused else first_output - second_input
        return LayerBytes(first_output + second_input + activated_gate, first_output)

    def _mixture(self) -> LayerBytes:
        """Assumes an even load, in which a rank's experts get as many rows as the rank sends."""
        experts = self.model.experts
        assert experts
        routed_tokens = self.tokens / self.sequence_ranks
        by_choice = routed_tokens * experts.top_k * self.value_bytes
        first_width = self.model.family.rule_for("mlp.experts.weight1", MIXTURE).width(self.model.config)
        is_fused = self.has_fused_activation
        activated_gate = 0 if is_fused else first_width - experts.width
        depth = experts.latent_width or self.hidden_size
        rows = by_choice * depth
        inner = by_choice * (first_width + activated_gate + (1 if is_fused else 2) * experts.width)
        scores = routed_tokens * experts.count * FLOAT32
        shared = self._mlp(MIXTURE, is_fused=False).kept + (self.residual if experts.shared_gate else 0)
        row_copies = 4 if self.parallelism.expert > 1 else 3
        matrix_gradient = experts.count / self.parallelism.expert * first_width * depth * self.value_bytes
        return LayerBytes(rows + inner + scores + shared, max(row_copies * rows, matrix_gradient + rows))

    def _attention(self, symbol: str) -> LayerBytes:
        heads = self.model.family.heads(self.model.config, symbol)
        tensor = self.parallelism.tensor
        joined = self._split_bytes(symbol, 0)
        queries = self._split_bytes(symbol, 1)
        key_heads = math.lcm(max(1, heads.keys // tensor), self.parallelism.context)
        keys = key_heads * heads.size * self.column
        if heads.keys < tensor and not self.has_variants:  # Megatron then gathers the projections of all ranks.
            joined *= tensor
        kept = self._attention_core(queries, keys, has_flash=self.has_flash and heads.size == self.model.head_size)
        if self.options.get("qk_layernorm"):  # These are the heads before their norms.
            has_float32_norm = self.options.get("layernorm_zero_centered_gamma")
            kept += (queries + keys) * FLOAT32 / self.value_bytes if has_float32_norm else joined
        if self.options.get("attention_output_gate"):
            kept += 2 * queries
        return LayerBytes(kept, joined)

    def _latent_attention(self) -> LayerBytes:
        config = self.model.config
        head_size = max(config.qk_head_dim, config.v_head_dim)
        heads = config.num_attention_heads / self.parallelism.tensor * head_size * self.column
        latents = ((config.q_lora_rank or 0) + config.kv_lora_rank) * self.column / self.sequence_ranks
        kept = (
            self._attention_core(heads, heads, has_flash=self.has_flash)
            + self._split_bytes(LATENT_ATTENTION, 1)
            + 2 * latents
        )
        return LayerBytes(kept, 4 * heads)

    def _attention_core(self, queries: float, keys: float, *, has_flash: bool) -> float:
        """Counts queries, keys, values and outputs. The plain path pads each to as many heads as the queries."""
        traded_output = queries if self.parallelism.context > 1 else 0
        return traded_output + (2 * queries + 2 * keys if has_flash else 5 * queries)

    def _recurrent(self, symbol: str) -> LayerBytes:
        """Counts the plain scan, which keeps far more than the kernels of flash-linear-attention do."""
        sizes = recurrence(self.model, symbol)
        key = sizes.key_size
        value = sizes.value_size
        state = key * value / SCAN_CHUNK_TOKENS
        if symbol == DELTA:
            floats = 6 * key + 5 * value + 5 * SCAN_CHUNK_TOKENS + state
        else:
            floats = 4 * key + value + 3 * SCAN_CHUNK_TOKENS + state
        per_float = sizes.heads / self.parallelism.tensor * self.tokens * FLOAT32
        scanned = floats * per_float
        in_backward = scanned / 4 + 2 * state * per_float  # It holds the states' gradients by round, and joined.
        filtered = 2 * sizes.filtered_width / self.parallelism.tensor * self.column
        gated = 5 * self._split_bytes(symbol, 1)
        return LayerBytes(self._split_bytes(symbol, 0) + filtered + scanned + gated, in_backward)

    def _split_bytes(self, symbol: str, split_dim: int) -> float:
        """Counts the outputs of a layer's matrices split by rows (0), or the inputs of those split by columns (1)."""
        rules = [rule for rule in self.model.family.weights if rule.layer == symbol and rule.split_dim == split_dim]
        return sum(rule.width(self.model.config) for rule in rules) / self.parallelism.tensor * self.column
