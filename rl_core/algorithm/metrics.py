"""What a step reports about its samples. An error or a ratio that had no samples is left out; a count stays."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from rl_core.algorithm.masking import MaskedBatch
from rl_core.config.recipe import Algorithm
from rl_core.samples.sample import Flags, Floats, Sample

type Metrics = dict[str, float]


def batch_metrics(batch: MaskedBatch, config: Algorithm) -> Metrics:
    everything = np.ones(len(batch.samples), dtype=bool)
    metrics = _books(batch, everything) | _gates(batch) | _logprob_errors(batch) | _advantages(batch, config)
    metrics["num_mask_sample_filtered"] = int((batch.gates["env_flag"].masks & ~batch.dropped).sum())
    if config.grpo.use_dynamic_sampling:
        metrics |= _mean("filtered_reward", batch.rewards[~batch.dropped])
    if config.grpo.changed("invalid_tool_call_advantage", "malformed_thinking_advantage"):
        metrics |= _turns([sample for sample in batch.samples if not sample.dropped])
    return metrics


def task_metrics(batch: MaskedBatch) -> Metrics:
    tasks = np.array([sample.task for sample in batch.samples])
    metrics: Metrics = {}
    for task in dict.fromkeys(tasks.tolist()):
        metrics |= prefixed(f"tasks/{task}", _books(batch, tasks == task))
    return metrics


def age_metrics(batch: MaskedBatch, weight_version: int) -> Metrics:
    """A sample's age is how many steps behind `weight_version` its oldest turn was generated."""
    errors = defaultdict(list)
    for sample in batch.samples:
        if not sample.dropped and sample.weight_version is not None:
            errors[weight_version - sample.weight_version].append(sample.disagreement.error)
    metrics = _mean("avg_trajectory_age", [age for age, values in errors.items() for _ in values])
    for age, values in sorted(errors.items()):
        metrics |= _mean(f"seq_mult_prob_error_by_age/{age}", values)
    return metrics


def validation_metrics(samples: Sequence[Sample], generations: int) -> Metrics:
    """Accuracy is the share of samples with reward 1, so a failed rollout counts as wrong."""

    def summarise(part: Sequence[Sample]) -> Metrics:
        solved: dict[str, bool] = defaultdict(bool)
        for sample in part:
            solved[sample.group_id] |= sample.correct
        return {
            "accuracy": fmean(sample.correct for sample in part),
            f"pass_at_{generations}": fmean(solved.values()),
            **_mean("reward", [sample.reward for sample in part if sample.has_reward]),
            "truncation_rate": fmean(sample.truncated for sample in part),
            "mean_gen_tokens_per_sample": fmean(sample.length for sample in part),
            "num_samples": len(part),
            "num_failed": sum(not sample.has_reward for sample in part),
        }

    metrics = summarise(samples)
    for task in dict.fromkeys(sample.task for sample in samples):
        metrics |= prefixed(f"tasks/{task}", summarise([sample for sample in samples if sample.task == task]))
    return metrics


def combine_updates(updates: Sequence[Metrics]) -> Metrics:
    """The mean over a step's updates; an extreme stays an extreme, and skipped updates add up."""
    combined = {}
    for name in dict.fromkeys(name for update in updates for name in update):
        values = [update[name] for update in updates if name in update]
        if name.startswith("skipped_"):
            combined[name] = sum(values)
        elif name.endswith("_min"):
            combined[name] = min(values)
        elif name.endswith("_max"):
            combined[name] = max(values)
        else:
            combined[name] = sum(values) / len(values)
    return combined


def prefixed(prefix: str, metrics: Mapping[str, float]) -> Metrics:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def _books(batch: MaskedBatch, rows: Flags) -> Metrics:
    samples = [sample for sample, chosen in zip(batch.samples, rows, strict=True) if chosen]
    fates = {"generated": rows, "trained": batch.trained, "masked": batch.masked, "dropped": batch.dropped}
    return {
        **_mean("reward", batch.rewards[rows]),
        **_mean("truncation_rate", [sample.truncated for sample in samples]),
        **_mean("mean_gen_tokens_per_sample", [sample.length for sample in samples]),
        **_mean("masked_fraction", batch.masked[rows & ~batch.dropped]),
        **{f"samples/{fate}": int((flags & rows).sum()) for fate, flags in fates.items()},
        **{f"gates/{name}/masked": int((batch.masked_first_by(name) & rows).sum()) for name in batch.gates},
    }


def _gates(batch: MaskedBatch) -> Metrics:
    correct = np.array([sample.correct for sample in batch.samples], dtype=bool)
    metrics: Metrics = {}
    for name, reading in batch.gates.items():
        fired = reading.fired & ~batch.dropped
        metrics |= {
            f"gates/{name}/enabled": int(reading.enabled),
            f"gates/{name}/threshold": reading.threshold,
            f"gates/{name}/fired": int(fired.sum()),
            f"gates/{name}/fired_correct": int((fired & correct).sum()),
            f"gates/{name}/masked_correct": int((batch.masked_first_by(name) & correct).sum()),
        }
    return metrics


def _logprob_errors(batch: MaskedBatch) -> Metrics:
    errors, caught = batch.gates["seq_logprob_error"].values, batch.masked_first_by("seq_logprob_error")
    metrics: Metrics = {"num_masked_seqs_by_logprob_error": int(caught.sum())}
    metrics |= _mean("masked_correct_pct", [batch.samples[row].correct for row in np.flatnonzero(caught)])
    for suffix, rows in (("", batch.trained | caught), ("_after_mask", batch.trained)):
        if len(values := errors[rows & ~np.isnan(errors)]):
            statistics = {"max": values.max(), "mean": values.mean(), "min": values.min()}
            metrics |= {f"{name}_seq_mult_prob_error{suffix}": float(value) for name, value in statistics.items()}
    return metrics


def _advantages(batch: MaskedBatch, config: Algorithm) -> Metrics:
    advantages = batch.advantages
    bounds = {"low": config.grpo.advantage_clip_low, "high": config.grpo.advantage_clip_high}
    metrics: Metrics = {f"advantage_clip/{name}": bound for name, bound in bounds.items() if bound is not None}
    metrics["advantage_clip/enabled"] = int(bool(metrics))
    metrics["advantage_clip/fired"] = int(advantages.clipped.sum())
    metrics["advantage_clip/fired_correct"] = sum(batch.samples[r].correct for r in np.flatnonzero(advantages.clipped))
    spans = advantages.per_span(~batch.dropped) & (advantages.lengths > 0)
    if spans.any():
        values = advantages.values[spans]
        metrics["advantages/mean"] = float(np.average(values, weights=advantages.lengths[spans]))
        metrics |= {"advantages/max": float(values.max()), "advantages/min": float(values.min())}
    return metrics


def _turns(samples: Sequence[Sample]) -> Metrics:
    invalid = [turn.invalid_tool_call for sample in samples for turn in sample.turns]
    malformed = [turn.malformed_thinking for sample in samples for turn in sample.turns]
    return {
        "num_assistant_messages": len(invalid),
        "num_invalid_tool_calls": sum(invalid),
        "num_malformed_thinking": sum(malformed),
        **_mean("invalid_tool_call_rate", invalid),
        **_mean("malformed_thinking_rate", malformed),
    }


def _mean(name: str, values: Sequence[float] | Floats | Flags) -> Metrics:
    """NaN means "not measured" here, and is passed over."""
    array = np.asarray(values, dtype=np.float64)
    measured = array[~np.isnan(array)]
    return {name: float(measured.mean())} if len(measured) else {}
