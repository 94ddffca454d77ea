"""Counts the floating-point operations that one training step needs: those of matrix products and of attention."""

from benchmarks.gpu_bundle.workloads import Workload


def step_operations(workload: Workload, *, shares_prompts: bool) -> int:
    """Counts no padding and no recomputation, and a shared prompt only once."""
    config = workload.config
    tokens = 0
    pairs = 0
    for group in workload.groups:
        lengths = [group.prompt + reply - 1 for reply in group.replies]  # The model does not read the last token.
        spared_prompts = len(lengths) - 1 if shares_prompts else 0
        tokens += sum(lengths) - spared_prompts * group.prompt
        pairs += sum(map(_causal_pairs, lengths)) - spared_prompts * _causal_pairs(group.prompt)
    query_width = config.num_attention_heads * config.head_dim
    key_width = config.num_key_value_heads * config.head_dim
    layer_weights = config.hidden_size * (2 * query_width + 2 * key_width + 3 * config.intermediate_size)
    layers = config.num_hidden_layers * (tokens * layer_weights + 2 * pairs * query_width)
    output_layer = workload.update.denominators.tokens * config.hidden_size * config.vocab_size
    return 6 * int(layers + output_layer)  # A multiplication and an addition, once forward and twice backward.


def _causal_pairs(length: int) -> int:
    return length * (length + 1) // 2
