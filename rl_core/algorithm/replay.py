"""`rl_core.replay_samples`: the training functions, for samples given as plain lists and dicts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rl_core.algorithm.loss import PolicyLoss, update_metrics
from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.metrics import batch_metrics
from rl_core.algorithm.plain import PlainSample
from rl_core.algorithm.updates import plan_updates
from rl_core.config.base import validate
from rl_core.config.recipe import Algorithm
from rl_core.errors import BadInput
from rl_core.samples.sample import Floats, Sample

# What NeMo-RL reports for an empty set, where a run's own metrics leave the name out.
_WHEN_EMPTY = {
    **{f"{kind}_seq_mult_prob_error{end}": 0.0 for kind in ("max", "mean", "min") for end in ("", "_after_mask")},
    **{f"probs_ratio{kind}_{end}": -1.0 for kind in ("", "_clamped") for end in ("min", "max")},
    **dict.fromkeys(["probs_ratio", "probs_ratio_clamped", "sampling_importance_ratio", "is_oob_ratio"], 0.0),
    **dict.fromkeys(["token_mult_prob_error", "gen_kl_error", "policy_kl_error", "js_divergence_error"], 0.0),
    **dict.fromkeys(["advantages/mean", "advantages/max", "advantages/min"], 0.0),
    **dict.fromkeys(["reward", "masked_correct_pct", "kl_penalty", "approx_entropy"], 0.0),
}


@dataclass(frozen=True)
class Replay:
    sample_mask: list[float]
    reasons: list[list[str]]
    advantages: list[list[float]]
    loss: float
    grad: list[list[float]]
    """The loss's gradient with respect to `current_logprobs`."""
    metrics: dict[str, float]


def replay(given: Sequence[Mapping[str, Any]], settings: Mapping[str, Any]) -> Replay:
    config = validate(Algorithm, dict(settings))
    if not given:
        raise BadInput("replay_samples needs at least one sample.")
    plain = [_parse(number, sample, config) for number, sample in enumerate(given)]
    batch = mask_batch([sample.to_sample(str(number)) for number, sample in enumerate(plain)], config)
    (update,) = plan_updates(batch, len(plain))
    current = [plain[number].current() for number in update.rows]
    gradients = {}
    if update.rows:
        with torch.enable_grad():
            leaves = [torch.tensor(logprobs, requires_grad=True) for logprobs in current]
            loss = PolicyLoss(torch.cat(leaves), list(update.rows.values()), update.denominators, config.loss_fn).value
            gradients = {
                n: grad.numpy() for n, grad in zip(update.rows, torch.autograd.grad(loss, leaves), strict=True)
            }
    metrics = _WHEN_EMPTY | batch_metrics(batch, config) | update_metrics(update, current, config.loss_fn)
    return Replay(
        sample_mask=batch.trained.astype(float).tolist(),
        reasons=batch.reasons,
        advantages=[_spread(sample, batch.advantages.per_token(n)) for n, sample in enumerate(batch.samples)],
        loss=metrics["loss"],
        grad=[_spread(sample, gradients.get(n, 0.0)) for n, sample in enumerate(batch.samples)],
        metrics=metrics,
    )


def _parse(number: int, sample: Mapping[str, Any], config: Algorithm) -> PlainSample:
    plain = validate(PlainSample, sample, f"sample {number}")
    if config.loss_fn.reference_policy_kl_penalty and plain.reference_logprobs is None and any(plain.token_mask):
        raise BadInput(f"sample {number}: give reference_logprobs, or set loss_fn.reference_policy_kl_penalty to 0.")
    return plain


def _spread(sample: Sample, values: Floats | float) -> list[float]:
    """A value for every token of the sequence: 0 for those that were not generated."""
    full = np.zeros(len(sample.token_ids))
    full[sample.positions] = values
    return list(full.tolist())
