"""A step's two uses of the trainer, with no pass that cannot change the result.

Only rows that have a gradient get a backward pass. And where logprobs are not expected to change the masks, the
training pass is also the scoring pass: it runs first, and its gradient is held until the masks confirm it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rl_core.algorithm.loss import has_gradient, update_metrics
from rl_core.algorithm.masking import MaskedBatch, mask_batch
from rl_core.algorithm.metrics import Metrics, combine_updates
from rl_core.algorithm.updates import Tokens, Update, plan_updates
from rl_core.config.recipe import Recipe
from rl_core.samples.sample import Sample
from rl_core.trainer.protocol import Logprobs, Trainer


@dataclass(frozen=True)
class Scored:
    samples: Sequence[Sample]
    held: Update | None = None
    """The update whose gradient the trainer already holds."""


def score_samples(trainer: Trainer, samples: Sequence[Sample], recipe: Recipe) -> Scored:
    """Gives every sample in the batch, masked or not, the trainer's logprobs."""
    sequences = {row: Tokens.of(sample) for row, sample in enumerate(samples) if sample.length and not sample.dropped}
    if recipe.loss_fn.reference_policy_kl_penalty:
        reference = trainer.score(sequences, reference=True)
        samples = [replace(sample, reference_logprobs=reference.get(row)) for row, sample in enumerate(samples)]
    held, policy = None, {}
    if sequences and _scores_while_training(recipe):
        (held,) = plan_updates(mask_batch(samples, recipe), recipe.samples_per_update)
        policy = trainer.train(_with_gradient(held, recipe))
    policy |= _score(trainer, {row: tokens for row, tokens in sequences.items() if row not in policy})
    return Scored([replace(sample, policy_logprobs=policy.get(row)) for row, sample in enumerate(samples)], held)


def train_batch(trainer: Trainer, batch: MaskedBatch, held: Update | None, recipe: Recipe) -> Metrics:
    """An update without tokens changes neither weights nor optimizer nor schedule."""
    updates, changed = [], False
    for update in plan_updates(batch, recipe.samples_per_update):
        metrics = accumulate(trainer, update, recipe, held=held, weights_changed=changed)
        if update.rows:
            step, changed = trainer.step(), True
            metrics |= {"lr": step.lr, "grad_norm": step.grad_norm}
        metrics["skipped_empty_updates"] = int(not update.rows)
        metrics["skipped_non_finite_updates"] = int(not math.isfinite(metrics.get("grad_norm", 0)))
        updates.append(metrics)
    return combine_updates(updates)


def accumulate(
    trainer: Trainer, update: Update, recipe: Recipe, *, held: Update | None, weights_changed: bool = False
) -> Metrics:
    """Leaves the update's gradient in the trainer, and returns the loss's metrics over all of its rows."""
    wanted = _with_gradient(update, recipe)
    # Gates that read logprobs can only take rows away, so the same rows mean the same masks and advantages.
    current = {} if held is not None and held.rows.keys() == update.rows.keys() else trainer.train(wanted)
    if weights_changed:
        current |= _score(trainer, {number: row.tokens for number, row in update.rows.items() if number not in current})
    previous = {number: row.previous for number, row in update.rows.items() if row.previous is not None}
    logprobs = [(current if number in current else previous)[number] for number in update.rows]
    return update_metrics(update, logprobs, recipe.loss_fn) | {"backward_samples": len(wanted.rows)}


def _scores_while_training(recipe: Recipe) -> bool:
    unaffected = recipe.grpo.seq_logprob_error_threshold is None and not recipe.loss_fn.kl_in_reward
    return unaffected and recipe.updates_per_step == 1


def _with_gradient(update: Update, recipe: Recipe) -> Update:
    """Rows without a gradient leave the pass, and stay in the denominators."""
    return replace(
        update, rows={number: row for number, row in update.rows.items() if has_gradient(row, recipe.loss_fn)}
    )


def _score(trainer: Trainer, sequences: Mapping[int, Tokens]) -> Logprobs:
    return trainer.score(sequences) if sequences else {}
