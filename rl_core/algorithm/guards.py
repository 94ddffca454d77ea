"""Stops a run that keeps spending compute and cannot be learning."""

import math
from collections import Counter
from collections.abc import Mapping
from statistics import median

from rl_core.algorithm.masking import MaskedBatch
from rl_core.config.recipe import Guards


def find_faults(
    batch: MaskedBatch, metrics: Mapping[str, float], weight_version: int, guards: Guards
) -> dict[str, str]:
    """What is wrong with one step, by the name of the guard that says so."""
    faults = {}
    masked, size = int(batch.masked.sum()), int((~batch.dropped).sum())
    if guards.max_masked_fraction is not None and masked > guards.max_masked_fraction * size:
        gate, count = Counter(reasons[0] for reasons in batch.reasons if reasons).most_common(1)[0]
        cause = next((f" ({s.failure})" for s in batch.samples if s.failure and gate == "rollout_failed"), "")
        faults["max_masked_fraction"] = f"{masked} of {size} samples were masked, {count} of them by {gate}{cause}"
    # Older samples disagree more for good reason, so each error is brought back to what it would be at age 0.
    errors = [
        sample.disagreement.error ** (1 / (1 + max(0, weight_version - sample.weight_version)))
        for sample in batch.samples
        if sample.weight_version is not None and not math.isnan(sample.disagreement.error)
    ]
    if guards.max_logprob_error is not None and errors and median(errors) > guards.max_logprob_error:
        faults["max_logprob_error"] = f"generator and trainer disagreed, with a median error of {median(errors):.3g}"
    if metrics.get("train/skipped_non_finite_updates"):
        faults["non_finite_gradient"] = "the gradient was not finite"
    return faults


def extend_streaks(streaks: Mapping[str, int], faults: Mapping[str, str]) -> dict[str, int]:
    """For how many steps in a row each guard has now found its fault."""
    return {name: streaks.get(name, 0) + 1 for name in faults}


def stop_cause(streaks: Mapping[str, int], faults: Mapping[str, str], guards: Guards) -> str | None:
    for name, fault in faults.items():
        if streaks[name] >= guards.patience:
            return f"The guard {name} stopped the run after {streaks[name]} bad steps in a row. In the last, {fault}."
    return None
