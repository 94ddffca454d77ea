"""Computes the metrics that a step reports about its samples.

An error or a ratio that had no samples is left out. A count is always reported.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from rl_core.algorithm.masking import MaskedBatch, mask_batch
from rl_core.algorithm.objectives import objective_of
from rl_core.config.recipe import Algorithm
from rl_core.samples.gates import GATES
from rl_core.samples.sample import Flags, Floats, Sample

type Metrics = dict[str, float]

_LARGEST_NUMBER = 1e300
"""A mean leaves out what is not below this, which includes NaN and infinity."""


def batch_metrics(batch: MaskedBatch, config: Algorithm) -> Metrics:
    all_rows = np.ones(len(batch.samples), dtype=bool)
    metrics = _sample_metrics(batch, all_rows)
    metrics |= _gate_metrics(batch)
    metrics |= _advantage_range(batch)
    metrics |= objective_of(config).metrics(batch)
    if config.generates:
        metrics |= _rollout_metrics(batch, config)
    return metrics


def _rollout_metrics(batch: MaskedBatch, config: Algorithm) -> Metrics:
    metrics = _logprob_error_metrics(batch)
    metrics |= _clip_metrics(batch, config)
    metrics["num_mask_sample_filtered"] = int((batch.gates["env_flag"].masks & ~batch.dropped).sum())
    metrics["samples/with_rewritten_history"] = sum(len(sample.context_starts) > 1 for sample in batch.samples)
    metrics["samples/penalised_for_error"] = sum(bool(one.reward_error and not one.failure) for one in batch.samples)
    if config.grpo.use_dynamic_sampling:
        metrics |= _mean_metric("filtered_reward", batch.rewards[~batch.dropped])
    if config.grpo.changed("invalid_tool_call_advantage", "malformed_thinking_advantage"):
        metrics |= _turn_metrics([sample for sample in batch.samples if not sample.dropped])
    return metrics


def task_metrics(batch: MaskedBatch) -> Metrics:
    """Returns the reward, the lengths and the sample counts of each task and of each data source."""
    metrics: Metrics = {}
    for prefix, numbers in subsets(batch.samples).items():
        rows = np.zeros(len(batch.samples), dtype=bool)
        rows[numbers] = True
        metrics |= prefixed(prefix, _sample_metrics(batch, rows))
    return metrics


def subsets(samples: Sequence[Sample]) -> dict[str, list[int]]:
    """Returns the row numbers of each task and of each data source, under `tasks/NAME` and `data_source/NAME`."""
    rows = defaultdict(list)
    for number, sample in enumerate(samples):
        rows[f"tasks/{sample.task}"].append(number)
        if sample.data_source:
            rows[f"data_source/{sample.data_source}"].append(number)
    return rows


def age_metrics(batch: MaskedBatch, weight_version: int) -> Metrics:
    """Returns the mean age of the samples, and the mean logprob error at each age.

    A sample's age is how many steps behind `weight_version` its oldest turn was generated.
    """
    errors_by_age = defaultdict(list)
    for sample in batch.samples:
        if not sample.dropped and sample.weight_version is not None:
            age = weight_version - sample.weight_version
            errors_by_age[age].append(sample.disagreement.error)
    ages = []
    for age, errors in errors_by_age.items():
        ages += [age] * len(errors)
    metrics = _mean_metric("avg_trajectory_age", ages)
    for age, errors in sorted(errors_by_age.items()):
        metrics |= _mean_metric(f"seq_mult_prob_error_by_age/{age}", errors)
    return metrics


def validation_metrics(samples: Sequence[Sample], generations: int) -> Metrics:
    """Returns the validation metrics: over all samples, for each task and for each data source.

    Accuracy is the share of correct samples, so a failed rollout counts as wrong. If an outage left a sample unscored,
    accuracy and reward are left out, so that nothing is ranked or judged by them.
    """
    metrics = _validation_summary(samples, generations)
    for prefix, rows in subsets(samples).items():
        metrics |= prefixed(prefix, _validation_summary([samples[row] for row in rows], generations))
    return metrics


def _validation_summary(samples: Sequence[Sample], generations: int) -> Metrics:
    solved: dict[str, bool] = defaultdict(bool)
    for sample in samples:
        solved[sample.group_id] |= sample.correct
    scores = {
        "accuracy": fmean(sample.correct for sample in samples),
        f"pass_at_{generations}": fmean(solved.values()),
        **_mean_metric("reward", [sample.reward for sample in samples if sample.has_reward]),
        **_reward_details(samples),
    }
    unscored = sum(sample.had_outage for sample in samples)
    return {
        **({} if unscored else scores),
        "num_unscored": unscored,
        "num_reward_errors": sum(bool(sample.reward_error) for sample in samples),
        "truncation_rate": fmean(sample.truncated for sample in samples),
        "mean_gen_tokens_per_sample": fmean(sample.length for sample in samples),
        "num_samples": len(samples),
        "num_failed": sum(not sample.has_reward for sample in samples),
    }


def stored_validation_metrics(samples: Sequence[Sample], config: Algorithm) -> Metrics:
    """Returns the objective's metrics of scored samples: over all of them, for each task and for each data source.

    If a logprob is not finite, the scores are left out, so that nothing is ranked or judged by them.
    """
    metrics = _stored_summary(samples, config)
    for prefix, rows in subsets(samples).items():
        metrics |= prefixed(prefix, _stored_summary([samples[row] for row in rows], config))
    return metrics


def _stored_summary(samples: Sequence[Sample], config: Algorithm) -> Metrics:
    batch = mask_batch(samples, config)
    failed = int(batch.masked.sum())
    scores = {} if failed else objective_of(config).metrics(batch)
    return scores | {"num_samples": len(samples), "num_failed": failed}


def combine_updates(updates: Sequence[Metrics]) -> Metrics:
    """Combines the metrics of a step's updates into one set.

    Most are averaged. A minimum or a maximum is taken over all updates, and counts of skipped updates are summed.
    """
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


def _sample_metrics(batch: MaskedBatch, rows: Flags) -> Metrics:
    """Returns the reward, the lengths and the sample counts of the chosen rows."""
    samples = [sample for sample, chosen in zip(batch.samples, rows, strict=True) if chosen]
    fates = {"generated": rows, "trained": batch.trained, "masked": batch.masked, "dropped": batch.dropped}
    rollouts = [sample for sample in samples if not sample.is_stored]
    return {
        **_mean_metric("reward", batch.rewards[rows]),
        **_mean_metric("accuracy", [sample.correct for sample in rollouts]),
        **_reward_details(samples),
        **_mean_metric("truncation_rate", [sample.truncated for sample in rollouts]),
        **_mean_metric("mean_gen_tokens_per_sample", [sample.length for sample in samples]),
        **_mean_metric("masked_fraction", batch.masked[rows & ~batch.dropped]),
        **{f"samples/{fate}": int((flags & rows).sum()) for fate, flags in fates.items()},
        **{f"gates/{name}/masked": int((batch.masked_first_by(name) & rows).sum()) for name in _gates(batch)},
    }


def _gates(batch: MaskedBatch) -> list[str]:
    """Names the gates that apply to the batch's samples."""
    is_stored = any(sample.is_stored for sample in batch.samples)
    idle = [gate.name for gate in GATES if gate.needs_rollouts and is_stored]
    return [name for name in batch.gates if name not in idle]


def _reward_details(samples: Sequence[Sample]) -> Metrics:
    """Returns the mean of each part of the reward, and of each other number that the reward code returned."""
    numbers = defaultdict(list)
    for sample in samples:
        if not sample.has_reward:
            continue
        for prefix, values in (("reward", sample.reward_parts), ("reward_info", sample.reward_info)):
            for name, value in values.items():
                if isinstance(value, int | float) and abs(value) < _LARGEST_NUMBER:
                    numbers[f"{prefix}/{name}"].append(value)
    return {name: fmean(values) for name, values in numbers.items()}


def _gate_metrics(batch: MaskedBatch) -> Metrics:
    correct = np.array([sample.correct for sample in batch.samples], dtype=bool)
    metrics: Metrics = {}
    for name in _gates(batch):
        reading = batch.gates[name]
        fired = reading.fired & ~batch.dropped
        metrics |= {
            f"gates/{name}/enabled": int(reading.enabled),
            f"gates/{name}/threshold": reading.threshold,
            f"gates/{name}/fired": int(fired.sum()),
            f"gates/{name}/fired_correct": int((fired & correct).sum()),
            f"gates/{name}/masked_correct": int((batch.masked_first_by(name) & correct).sum()),
        }
    return metrics


def _logprob_error_metrics(batch: MaskedBatch) -> Metrics:
    errors = batch.gates["seq_logprob_error"].values
    masked = batch.masked_first_by("seq_logprob_error")
    metrics: Metrics = {"num_masked_seqs_by_logprob_error": int(masked.sum())}
    metrics |= _mean_metric("masked_correct_pct", [batch.samples[row].correct for row in np.flatnonzero(masked)])
    for suffix, rows in (("", batch.trained | masked), ("_after_mask", batch.trained)):
        values = errors[rows & ~np.isnan(errors)]
        if len(values):
            metrics[f"max_seq_mult_prob_error{suffix}"] = float(values.max())
            metrics[f"mean_seq_mult_prob_error{suffix}"] = float(values.mean())
            metrics[f"min_seq_mult_prob_error{suffix}"] = float(values.min())
    return metrics


def _clip_metrics(batch: MaskedBatch, config: Algorithm) -> Metrics:
    advantages = batch.advantages
    bounds = {"low": config.grpo.advantage_clip_low, "high": config.grpo.advantage_clip_high}
    metrics: Metrics = {f"advantage_clip/{name}": bound for name, bound in bounds.items() if bound is not None}
    metrics["advantage_clip/enabled"] = int(any(bound is not None for bound in bounds.values()))
    clipped_rows = np.flatnonzero(advantages.clipped)
    metrics["advantage_clip/fired"] = len(clipped_rows)
    metrics["advantage_clip/fired_correct"] = sum(batch.samples[row].correct for row in clipped_rows)
    return metrics


def _advantage_range(batch: MaskedBatch) -> Metrics:
    advantages = batch.advantages
    metrics: Metrics = {}
    spans = advantages.per_span(~batch.dropped) & (advantages.lengths > 0)
    if spans.any():
        values = advantages.values[spans]
        metrics["advantages/mean"] = float(np.average(values, weights=advantages.lengths[spans]))
        metrics["advantages/max"] = float(values.max())
        metrics["advantages/min"] = float(values.min())
    return metrics


def _turn_metrics(samples: Sequence[Sample]) -> Metrics:
    invalid = [turn.invalid_tool_call for sample in samples for turn in sample.turns]
    malformed = [turn.malformed_thinking for sample in samples for turn in sample.turns]
    return {
        "num_assistant_messages": len(invalid),
        "num_invalid_tool_calls": sum(invalid),
        "num_malformed_thinking": sum(malformed),
        **_mean_metric("invalid_tool_call_rate", invalid),
        **_mean_metric("malformed_thinking_rate", malformed),
    }


def _mean_metric(name: str, values: Sequence[float] | Floats | Flags) -> Metrics:
    """Returns `{name: mean}`, or nothing if no value was measured. A NaN means "not measured", and is skipped."""
    array = np.asarray(values, dtype=np.float64)
    measured = array[~np.isnan(array)]
    return {name: float(measured.mean())} if len(measured) else {}
