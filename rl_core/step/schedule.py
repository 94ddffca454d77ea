"""Chooses the order of a step's passes. Every schedule gives the same gradient, and they differ only in speed."""

from dataclasses import dataclass
from enum import Enum, auto

from rl_core.algorithm.objectives import objective_of
from rl_core.config.recipe import Recipe


class Backward(Enum):
    """When the backward pass runs."""

    BEFORE_SCORING = auto()
    """Its forward pass supplies the logprobs, which saves a scoring pass."""
    AFTER_SCORING = auto()
    """It runs as soon as the gates that read logprobs have seen the samples."""
    IN_UPDATE = auto()
    """It waits for the whole step's masks and advantages."""


@dataclass(frozen=True)
class Schedule:
    backward: Backward
    """For a step whose samples arrive together."""
    streamed_backward: Backward | None = None
    """For groups that finish while others still generate. With None, they wait for the rest of their step."""
    streamed_tokens: int = 0
    """The tokens that give each of the trainer's replicas a full pack. With 0, no group waits for others."""


PLAIN = Schedule(Backward.IN_UPDATE)
"""It scores all samples, and then trains. It suits every recipe, and the tests compare the others with it."""


def choose_schedule(recipe: Recipe, *, side_by_side: bool, pack_tokens: int = 0, ranks: int = 1) -> Schedule:
    """`side_by_side` says that the trainer has processors of its own, which are idle while it waits for samples.

    Streamed groups then wait until they fill packs of `pack_tokens` on a trainer with this many `ranks`.
    """
    backward = Backward.BEFORE_SCORING if _can_train_before_scoring(recipe) else Backward.IN_UPDATE
    # Dynamic sampling decides only at the end which groups belong to the step.
    streams = side_by_side and recipe.grpo.stream_groups and not recipe.grpo.use_dynamic_sampling
    if not streams:
        return Schedule(backward)
    replicas = recipe.policy.megatron_cfg.parallelism.replicas(ranks)
    tokens = pack_tokens * replicas if recipe.policy.sequence_packing.enabled else 0
    if not _groups_train_alone(recipe):
        return Schedule(backward, Backward.IN_UPDATE, tokens)
    if backward is Backward.BEFORE_SCORING:
        return Schedule(backward, Backward.BEFORE_SCORING, tokens)
    return Schedule(backward, Backward.AFTER_SCORING, tokens)


def _can_train_before_scoring(recipe: Recipe) -> bool:
    """Tells whether the update is known without the policy's logprobs, as long as those are finite.

    Pairs need them only within their pack, which holds both replies if it shares prompts.
    """
    packing = recipe.policy.sequence_packing
    settles_in_packs = recipe.dpo is not None and packing.enabled and packing.share_prompts
    return (
        recipe.updates_per_step == 1
        and recipe.grpo.seq_logprob_error_threshold is None
        and ("policy" not in objective_of(recipe).reads or settles_in_packs)
        and not recipe.course.masks_by_own_gates
    )


def _groups_train_alone(recipe: Recipe) -> bool:
    """Tells whether a group's part of the gradient is known, up to a factor, before the rest of its step is."""
    return (
        recipe.updates_per_step == 1
        and objective_of(recipe).is_groupwise
        and not recipe.course.masks_by_own_gates  # They measure the step's samples once all are scored.
        and not recipe.policy.megatron_cfg.aux_loss_coefficient  # That loss has a denominator of its own.
    )
