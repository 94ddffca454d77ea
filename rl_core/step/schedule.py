"""Chooses the order of a step's passes. Every schedule gives the same gradient, and they differ only in speed."""

from dataclasses import dataclass
from enum import Enum, auto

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


PLAIN = Schedule(Backward.IN_UPDATE)
"""It scores all samples, and then trains. It suits every recipe, and the tests compare the others with it."""


def choose_schedule(recipe: Recipe, *, side_by_side: bool) -> Schedule:
    """`side_by_side` says that the trainer has processors of its own, which are idle while it waits for samples."""
    backward = Backward.BEFORE_SCORING if _can_train_before_scoring(recipe) else Backward.IN_UPDATE
    # Dynamic sampling decides only at the end which groups belong to the step.
    streams = side_by_side and recipe.grpo.stream_groups and not recipe.grpo.use_dynamic_sampling
    if not streams:
        return Schedule(backward)
    if not _groups_train_alone(recipe):
        return Schedule(backward, streamed_backward=Backward.IN_UPDATE)
    if backward is Backward.BEFORE_SCORING:
        return Schedule(backward, streamed_backward=Backward.BEFORE_SCORING)
    return Schedule(backward, streamed_backward=Backward.AFTER_SCORING)


def _can_train_before_scoring(recipe: Recipe) -> bool:
    """Tells whether the update is known without the policy's logprobs, as long as those are finite."""
    return (
        recipe.updates_per_step == 1
        and recipe.grpo.seq_logprob_error_threshold is None
        and not recipe.loss_fn.kl_reward_coefficient
        and not recipe.grpo.masks_by_own_gates
    )


def _groups_train_alone(recipe: Recipe) -> bool:
    """Tells whether a group's part of the gradient is known, up to a factor, before the rest of its step is."""
    return (
        recipe.updates_per_step == 1
        and recipe.grpo.adv_estimator.name == "grpo"  # The other estimators standardise over the step.
        and not recipe.grpo.masks_by_own_gates  # They measure the step's samples once all are scored.
        and not recipe.policy.megatron_cfg.aux_loss_coefficient  # That loss has a denominator of its own.
    )
