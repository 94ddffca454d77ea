"""Stops a run that keeps spending compute and cannot be learning."""

import math
from collections import Counter
from collections.abc import Mapping
from statistics import median

from rl_core.algorithm.masking import MaskedBatch
from rl_core.config.operation.guards import Guards


def find_faults(
    batch: MaskedBatch, metrics: Mapping[str, float], weight_version: int, guards: Guards
) -> dict[str, str]:
    """Checks one step, and returns a description of each fault under the name of the guard that found it."""
    faults = {}
    masked = int(batch.masked.sum())
    size = int((~batch.dropped).sum())
    if guards.max_masked_fraction is not None and masked > guards.max_masked_fraction * size:
        faults["max_masked_fraction"] = f"{masked} of {size} samples were masked, {_describe_commonest_reason(batch)}"
    errors = _age_adjusted_errors(batch, weight_version)
    if guards.max_logprob_error is not None and errors and median(errors) > guards.max_logprob_error:
        faults["max_logprob_error"] = f"generator and trainer disagreed, with a median error of {median(errors):.3g}"
    if metrics.get("train/skipped_non_finite_updates"):
        faults["non_finite_gradient"] = "the gradient was not finite"
    return faults


def extend_streaks(streaks: Mapping[str, int], faults: Mapping[str, str]) -> dict[str, int]:
    """Returns, for each guard that found a fault in this step, how many steps in a row it has found one."""
    return {name: streaks.get(name, 0) + 1 for name in faults}


def stop_cause(streaks: Mapping[str, int], faults: Mapping[str, str], guards: Guards) -> str | None:
    """Returns the message that stops the run, or None if no guard has reached `patience` bad steps in a row."""
    for name, fault in faults.items():
        if streaks[name] >= guards.patience:
            return f"The guard {name} stopped the run after {streaks[name]} bad steps in a row. In the last, {fault}."
    return None


def _describe_commonest_reason(batch: MaskedBatch) -> str:
    first_reasons = Counter(reasons[0] for reasons in batch.reasons if reasons)
    gate, count = first_reasons.most_common(1)[0]
    description = f"{count} of them by {gate}"
    failures = [sample.failure for sample in batch.samples if sample.failure]
    if gate == "rollout_failed" and failures:
        description += f" ({failures[0]})"
    return description


def _age_adjusted_errors(batch: MaskedBatch, weight_version: int) -> list[float]:
    """Returns each measured logprob error as it would be at age 0, since older samples are expected to differ more."""
    errors = []
    for sample in batch.samples:
        if sample.weight_version is None or math.isnan(sample.disagreement.error):
            continue
        age = max(0, weight_version - sample.weight_version)
        errors.append(sample.disagreement.error ** (1 / (1 + age)))
    return errors
