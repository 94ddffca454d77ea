"""Turns a masked batch into optimizer steps. A row gets a backward pass only if it has a gradient."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

import numpy as np

from rl_core.algorithm.loss import has_gradient, update_metrics, zeroed_rows
from rl_core.algorithm.masking import MaskedBatch
from rl_core.algorithm.metrics import Metrics, combine_updates
from rl_core.algorithm.objectives import objective_of
from rl_core.algorithm.updates import Denominators, Update, plan_updates
from rl_core.algorithm.zeroed import Zeroed, zeroed_metrics
from rl_core.config.recipe import Recipe
from rl_core.samples.sample import Floats
from rl_core.step.scoring import score_remaining
from rl_core.trainer.protocol import Trainer


class HeldGradient:
    """Describes a gradient that the trainer holds. It is a plain class, so that Prefect does not walk through it."""

    def __init__(self, advantages: Mapping[int, Floats], denominators: Denominators) -> None:
        """`advantages` has the rows that were unmasked when the gradient was computed, by their numbers."""
        self._advantages = advantages
        self._denominators = denominators

    def is_of(self, update: Update) -> bool:
        """Tells whether this is the update's gradient. Scoring can mask a row, and so change its peers' advantages."""
        if self._denominators != update.denominators or self._advantages.keys() != update.rows.keys():
            return False
        return all(np.array_equal(self._advantages[number], row.advantages) for number, row in update.rows.items())


@dataclass(frozen=True)
class Trained:
    """What one update, or all of a step's, did."""

    metrics: Metrics
    zeroed: Mapping[int, Zeroed]
    """The rows in which some advantage did not reach the gradient."""


def train_batch(trainer: Trainer, batch: MaskedBatch, gradient: HeldGradient | None, recipe: Recipe) -> Trained:
    """Takes an optimizer step for each update. An update that has no tokens is skipped."""
    all_metrics = []
    zeroed: dict[int, Zeroed] = {}
    weights_changed = False
    for update in plan_updates(batch, recipe.samples_per_update):
        computed = compute_gradient(trainer, update, recipe, held=gradient, weights_changed=weights_changed)
        metrics = computed.metrics
        if update.rows:
            step = trainer.step()
            weights_changed = True
            metrics |= {"lr": step.lr, "grad_norm": step.grad_norm, **step.metrics}
        is_finite = math.isfinite(metrics.get("grad_norm", 0))
        zeroed |= computed.zeroed if is_finite else _all_zeroed(update)
        metrics["skipped_empty_updates"] = int(not update.rows)
        metrics["skipped_non_finite_updates"] = int(not is_finite)
        all_metrics.append(metrics)
    metrics = combine_updates(all_metrics) | objective_of(recipe).metrics(batch) | zeroed_metrics(zeroed.values())
    return Trained(metrics, MappingProxyType(zeroed))  # Prefect would walk through a dict, row by row.


def compute_gradient(
    trainer: Trainer, update: Update, recipe: Recipe, *, held: HeldGradient | None, weights_changed: bool = False
) -> Trained:
    """Leaves the update's gradient in the trainer, and returns the loss's metrics over all of its rows."""
    backward = rows_with_gradient(update, recipe)
    is_held = held is not None and held.is_of(update)
    current = {} if is_held else trainer.forward_backward(backward)
    if weights_changed:
        current = score_remaining(trainer, {number: row.tokens for number, row in update.rows.items()}, current)
    else:  # The logprobs from scoring are still current, and serve for the rows that had no pass here.
        previous = {number: row.scored for number, row in update.rows.items() if row.scored is not None}
        current = previous | current
    by_row = [current[number] for number in update.rows]
    metrics = update_metrics(update, by_row, recipe.loss) | {"backward_samples": len(backward.rows)}
    return Trained(metrics, zeroed_rows(update, by_row, recipe.loss))


def _all_zeroed(update: Update) -> dict[int, Zeroed]:
    """Describes the rows of an update that was skipped."""
    tokens = {number: int(np.count_nonzero(row.advantages)) for number, row in update.rows.items()}
    return {number: Zeroed({"non_finite_gradient": count}, is_whole=True) for number, count in tokens.items() if count}


def rows_with_gradient(update: Update, recipe: Recipe) -> Update:
    """Takes the rows without a gradient out of the update. They stay in its denominators."""
    rows = {number: row for number, row in update.rows.items() if has_gradient(row, recipe.loss)}
    return replace(update, rows=rows)
