"""What a step asks of the trainer. It runs only the passes that can change the result.

A row gets a backward pass only if it has a gradient. Unless a gate (a rule that masks samples) reads logprobs, the
backward pass runs before scoring, and its forward pass supplies the logprobs. The trainer keeps that gradient, and
the update uses it if the final masks are the same.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from rl_core.algorithm.loss import has_gradient, update_metrics
from rl_core.algorithm.masking import MaskedBatch, mask_batch
from rl_core.algorithm.metrics import Metrics, combine_updates
from rl_core.algorithm.updates import Denominators, Tokens, Update, plan_updates, split_logprobs
from rl_core.config.recipe import Recipe
from rl_core.samples.arrays import UNTRUNCATED_LOGPROBS
from rl_core.samples.sample import Floats, Sample, Samples
from rl_core.trainer.protocol import Logprobs, Trainer


class HeldGradient:
    """Describes a gradient that the trainer holds. It is a plain class, so that Prefect does not walk through it."""

    def __init__(self, advantages: Mapping[int, Floats], denominators: Denominators, logprobs: Logprobs) -> None:
        self.advantages = advantages
        """The advantages of the rows that were unmasked when the gradient was computed, by row number."""
        self.denominators = denominators
        self.logprobs = logprobs
        """The logprobs that its forward pass computed."""

    def is_of(self, update: Update) -> bool:
        """Tells whether this is the update's gradient. Scoring can mask a row, and so change its peers' advantages."""
        if self.denominators != update.denominators or self.advantages.keys() != update.rows.keys():
            return False
        return all(np.array_equal(self.advantages[number], row.advantages) for number, row in update.rows.items())


def score_reference(trainer: Trainer, samples: Sequence[Sample], recipe: Recipe) -> Samples:
    """Gives the samples the reference policy's logprobs, if the recipe has a KL penalty."""
    if not recipe.loss_fn.reference_policy_kl_penalty:
        return Samples(samples)
    logprobs = trainer.score(_sequences(samples), reference=True)
    return Samples(replace(sample, reference_logprobs=logprobs.get(number)) for number, sample in enumerate(samples))


def precompute_gradient(trainer: Trainer, samples: Sequence[Sample], recipe: Recipe) -> HeldGradient | None:
    """Runs the training pass before the samples are scored, so that it can stand in for scoring.

    Returns None if logprobs could change the update, or if the step has several updates.
    """
    if not (can_train_before_scoring(recipe) and any(map(_needs_logprobs, samples))):
        return None
    (update,) = plan_updates(mask_batch(samples, recipe), recipe.samples_per_update)
    logprobs = trainer.forward_backward(_rows_with_gradient(update, recipe))
    return HeldGradient({number: row.advantages for number, row in update.rows.items()}, update.denominators, logprobs)


def score_logprobs(trainer: Trainer, samples: Sequence[Sample], gradient: HeldGradient | None) -> Samples:
    """Gives the samples the policy's logprobs. Masked samples get them too, but dropped and empty ones do not."""
    known = gradient.logprobs if gradient else {}
    logprobs = _score_remaining(trainer, _sequences(samples), known)
    return Samples(_scored(sample, logprobs.get(number)) for number, sample in enumerate(samples))


def train_batch(trainer: Trainer, batch: MaskedBatch, gradient: HeldGradient | None, recipe: Recipe) -> Metrics:
    """Takes an optimizer step for each update. An update that has no tokens is skipped."""
    all_metrics = []
    weights_changed = False
    for update in plan_updates(batch, recipe.samples_per_update):
        metrics = compute_gradient(trainer, update, recipe, held=gradient, weights_changed=weights_changed)
        if update.rows:
            step = trainer.step()
            weights_changed = True
            metrics |= {"lr": step.lr, "grad_norm": step.grad_norm, **step.metrics}
        metrics["skipped_empty_updates"] = int(not update.rows)
        metrics["skipped_non_finite_updates"] = int(not math.isfinite(metrics.get("grad_norm", 0)))
        all_metrics.append(metrics)
    return combine_updates(all_metrics)


def compute_gradient(
    trainer: Trainer, update: Update, recipe: Recipe, *, held: HeldGradient | None, weights_changed: bool = False
) -> Metrics:
    """Leaves the update's gradient in the trainer, and returns the loss's metrics over all of its rows."""
    backward = _rows_with_gradient(update, recipe)
    is_held = held is not None and held.is_of(update)
    current = {} if is_held else trainer.forward_backward(backward)
    if weights_changed:
        current = _score_remaining(trainer, {number: row.tokens for number, row in update.rows.items()}, current)
    else:  # The logprobs from scoring are still current, and serve for the rows that had no pass here.
        previous = {number: row.scored for number, row in update.rows.items() if row.scored is not None}
        current = previous | current
    metrics = update_metrics(update, [current[number] for number in update.rows], recipe.loss_fn)
    return metrics | {"backward_samples": len(backward.rows)}


def _scored(sample: Sample, logprobs: Floats | None) -> Sample:
    arrays = {array: values for array, values in sample.arrays.items() if array is not UNTRUNCATED_LOGPROBS}
    if logprobs is None:
        return replace(sample, policy_logprobs=None, arrays=arrays)
    logprobs, untruncated = split_logprobs(logprobs)
    if untruncated is not None:
        arrays[UNTRUNCATED_LOGPROBS] = untruncated
    return replace(sample, policy_logprobs=logprobs, arrays=arrays)


def can_train_before_scoring(recipe: Recipe) -> bool:
    logprobs_matter = recipe.grpo.seq_logprob_error_threshold is not None or recipe.loss_fn.kl_reward_coefficient
    return recipe.updates_per_step == 1 and not (logprobs_matter or recipe.grpo.masks_by_own_gates)


def _needs_logprobs(sample: Sample) -> bool:
    return sample.length > 0 and not sample.dropped


def _sequences(samples: Sequence[Sample]) -> dict[int, Tokens]:
    return {number: Tokens.of(sample) for number, sample in enumerate(samples) if _needs_logprobs(sample)}


def _rows_with_gradient(update: Update, recipe: Recipe) -> Update:
    """Takes the rows without a gradient out of the update. They stay in its denominators."""
    rows = {number: row for number, row in update.rows.items() if has_gradient(row, recipe.loss_fn)}
    return replace(update, rows=rows)


def _score_remaining(trainer: Trainer, sequences: Mapping[int, Tokens], known: Logprobs) -> Logprobs:
    """Returns the logprobs of all sequences, and scores only those that are not known yet."""
    remaining = {number: tokens for number, tokens in sequences.items() if number not in known}
    if not remaining:
        return known
    return known | trainer.score(remaining)
