"""Checks that a frozen model suits the policy beside which it scores."""

from rl_core.errors import BadInput
from rl_core.model.source import ModelSpec


def check_frozen(model: ModelSpec, ranks: int) -> None:
    """Refuses a frozen model that cannot read the policy's samples, or that the trainer's ranks cannot divide."""
    for frozen in model.frozen:
        own = frozen.model
        positions = own.config.max_position_embeddings
        if positions < model.context:
            raise BadInput(
                f"{frozen.key}: {own.name} has {positions} positions, and a sample may have {model.context} tokens. "
                "Lower policy.max_total_sequence_length."
            )
        if own.config.vocab_size < model.config.vocab_size:
            raise BadInput(
                f"{frozen.key}: {own.name} has another vocabulary. It has {own.config.vocab_size} tokens, and the "
                f"policy can write {model.config.vocab_size}."
            )
        if problem := next(frozen.policy.megatron_cfg.parallelism.errors(ranks, own.split_limits), None):
            raise BadInput(f"{frozen.key}: {own.name} is divided among the ranks as the policy is, so {problem}")


def check_frozen_see_images(model: ModelSpec) -> None:
    for frozen in model.frozen:
        if not frozen.model.sees_images:
            raise BadInput(f"{frozen.key}: the data has images, and {frozen.model.name} has no vision tower for them.")
