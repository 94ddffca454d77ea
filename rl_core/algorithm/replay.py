"""Implements `rl_core.replay_samples`: it runs the training functions on samples given as lists and dicts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rl_core.algorithm.loss import PolicyLoss, update_metrics
from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.metrics import batch_metrics
from rl_core.algorithm.plain import PlainSample
from rl_core.algorithm.updates import Update, plan_updates
from rl_core.config.base import validate
from rl_core.config.objectives.sections import OBJECTIVE_SECTIONS
from rl_core.config.recipe import Algorithm
from rl_core.errors import BadInput
from rl_core.samples.sample import Floats, Sample

# NeMo-RL reports these values for an empty set of samples. A run's own metrics leave the names out instead.
_WHEN_EMPTY = {
    "max_seq_mult_prob_error": 0.0,
    "max_seq_mult_prob_error_after_mask": 0.0,
    "mean_seq_mult_prob_error": 0.0,
    "mean_seq_mult_prob_error_after_mask": 0.0,
    "min_seq_mult_prob_error": 0.0,
    "min_seq_mult_prob_error_after_mask": 0.0,
    "probs_ratio_min": -1.0,
    "probs_ratio_max": -1.0,
    "probs_ratio_clamped_min": -1.0,
    "probs_ratio_clamped_max": -1.0,
    **dict.fromkeys(["probs_ratio", "probs_ratio_clamped", "sampling_importance_ratio", "is_oob_ratio"], 0.0),
    **dict.fromkeys(["token_mult_prob_error", "gen_kl_error", "policy_kl_error", "js_divergence_error"], 0.0),
    **dict.fromkeys(["advantages/mean", "advantages/max", "advantages/min"], 0.0),
    **dict.fromkeys(["reward", "masked_correct_pct", "kl_penalty", "approx_entropy"], 0.0),
}


@dataclass(frozen=True)
class Replay:
    """What training would do with the samples. `advantages` and `grad` have the shape [samples][tokens]."""

    sample_mask: list[float]
    reasons: list[list[str]]
    advantages: list[list[float]]
    loss: float
    grad: list[list[float]]
    """The loss's gradient with respect to `current_logprobs`."""
    metrics: dict[str, float]


def replay(given: Sequence[Mapping[str, Any]], settings: Mapping[str, Any]) -> Replay:
    """Masks the samples and computes their advantages, loss and gradient, as a single update."""
    config = validate(Algorithm, dict(settings))
    if objectives := config.changed(*OBJECTIVE_SECTIONS):
        raise BadInput(f"replay_samples computes advantages from rewards, so it takes no `{objectives[0]}` section.")
    if config.grpo.gates:
        raise BadInput("replay_samples has no text for grpo.gates to read. Give their verdict as mask_sample.")
    if not given:
        raise BadInput("replay_samples needs at least one sample.")
    plain = [_parse(number, sample, config) for number, sample in enumerate(given)]
    batch = mask_batch([sample.to_sample(str(number)) for number, sample in enumerate(plain)], config)
    (update,) = plan_updates(batch, len(plain))
    current = [plain[number].current() for number in update.rows]
    gradients = _loss_gradients(update, current, config)
    metrics = _WHEN_EMPTY | batch_metrics(batch, config) | update_metrics(update, current, config.loss_fn)
    return Replay(
        sample_mask=batch.trained.astype(float).tolist(),
        reasons=batch.reasons,
        advantages=[_per_position(sample, batch.advantages.per_token(row)) for row, sample in enumerate(batch.samples)],
        loss=metrics["loss"],
        grad=[_per_position(sample, gradients.get(row, 0.0)) for row, sample in enumerate(batch.samples)],
        metrics=metrics,
    )


def _loss_gradients(update: Update, current: Sequence[Floats], config: Algorithm) -> dict[int, Floats]:
    """Returns the gradient of the loss with respect to each trained row's current logprobs, by row number."""
    if not update.rows:
        return {}
    with torch.enable_grad():
        inputs = [torch.tensor(logprobs, requires_grad=True) for logprobs in current]
        loss = PolicyLoss(torch.cat(inputs), list(update.rows.values()), update.denominators, config.loss_fn)
        gradients = torch.autograd.grad(loss.value, inputs)
    return {row: gradient.numpy() for row, gradient in zip(update.rows, gradients, strict=True)}


def _parse(number: int, sample: Mapping[str, Any], config: Algorithm) -> PlainSample:
    plain = validate(PlainSample, sample, f"sample {number}")
    if config.loss_fn.reference_policy_kl_penalty and plain.reference_logprobs is None and any(plain.token_mask):
        raise BadInput(f"sample {number}: give reference_logprobs, or set loss_fn.reference_policy_kl_penalty to 0.")
    return plain


def _per_position(sample: Sample, values: Floats | float) -> list[float]:
    """Expands the generated tokens' values to the whole sequence, with 0 at every other position."""
    full = np.zeros(len(sample.token_ids))
    full[sample.positions] = values
    return list(full.tolist())
