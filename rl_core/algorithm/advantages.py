"""Turns rewards into advantages: first the estimator, then the penalties for malformed turns, then the clip."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rl_core.algorithm.rewards import group_rows, shaped_rewards
from rl_core.config.algorithm import Estimator, Grpo
from rl_core.config.recipe import Algorithm
from rl_core.errors import BadInput
from rl_core.samples.arrays import UNTRUNCATED_LOGPROBS
from rl_core.samples.sample import Flags, Floats, Ints, Sample, Turn

_WHOLE_REWARD = ""
"""For GDPO, a reward without parts is one part of this name."""
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Advantages:
    """A batch's advantages, with one value for each span of tokens.

    A span is a turn, or a single token in distillation and if the KL penalty is part of the reward.
    """

    values: Floats
    unclipped: Floats
    lengths: Ints
    """The number of tokens in each span."""
    offsets: Ints
    """Row i owns the spans `offsets[i]:offsets[i + 1]`."""

    def spans(self, row: int) -> slice:
        return slice(self.offsets[row], self.offsets[row + 1])

    def per_token(self, row: int) -> Floats:
        """Returns the advantage of each generated token of one row."""
        return np.repeat(self.values[self.spans(row)], self.lengths[self.spans(row)])

    def per_span[T: np.ndarray](self, per_row: T) -> T:
        """Repeats each row's value once for each of its spans."""
        return np.repeat(per_row, np.diff(self.offsets))  # type: ignore[return-value]

    @property
    def clipped(self) -> Flags:
        """For each row, whether the clip changed any of its advantages."""
        changed = np.concatenate([[0], np.cumsum(self.values != self.unclipped)])
        return np.diff(changed[self.offsets]) > 0


def by_turn(samples: Sequence[Sample], per_row: Floats) -> Advantages:
    """Gives each sample's value to all of its turns."""
    lengths, span_counts = _spans(samples, by_token=False)
    values = np.repeat(per_row, span_counts)
    return Advantages(values, values, lengths, np.concatenate([[0], np.cumsum(span_counts)]))


def estimate_advantages(
    samples: Sequence[Sample], rewards: Floats, in_baseline: Flags, trained: Flags, config: Algorithm
) -> Advantages:
    """Computes the advantages of a batch. `rewards`, `in_baseline` and `trained` have one entry a sample.

    A sample outside `in_baseline` changes no other sample's advantage. Its own is 0, whatever the penalties and the
    clip.
    """
    by_token = bool(config.loss_fn.kl_reward_coefficient)
    values = reward_advantages(samples, rewards, in_baseline, trained, config, by_token=by_token)
    return with_penalties_and_clip(samples, values, in_baseline, config.grpo, by_token=by_token)


def reward_advantages(
    samples: Sequence[Sample], rewards: Floats, in_baseline: Flags, trained: Flags, config: Algorithm, *, by_token: bool
) -> Floats:
    """Returns the estimator's advantage for each turn, or for each token."""
    estimator = config.grpo.adv_estimator
    lengths, span_counts = _spans(samples, by_token=by_token)
    if estimator.name == "gdpo":
        per_row = _gdpo(samples, in_baseline, config)
    else:
        per_row = _against_groups(samples, rewards, in_baseline, estimator)
    values: Floats = np.repeat(per_row, span_counts)
    if config.loss_fn.kl_reward_coefficient:
        kl = [_reward_kl(sample, config.loss_fn.reference_policy_kl_type) for sample in samples]
        values -= config.loss_fn.kl_reward_coefficient * np.concatenate(kl)
    if estimator.name == "reinforce_plus_plus":
        trained_tokens = np.where(np.repeat(trained, span_counts), lengths, 0)
        values = _whiten(values, trained_tokens)
    return values


def with_penalties_and_clip(
    samples: Sequence[Sample], values: Floats, in_baseline: Flags, grpo: Grpo, *, by_token: bool
) -> Advantages:
    """Replaces the values of malformed turns, and clips them all. `values` has one for each turn or each token."""
    lengths, span_counts = _spans(samples, by_token=by_token)
    turns = [turn for sample in samples for turn in sample.turns]
    penalties = np.array([_penalty(turn, grpo) for turn in turns], dtype=np.float64)
    if by_token:
        penalties = np.repeat(penalties, np.array([turn.end - turn.start for turn in turns], dtype=np.int64))
    span_in_baseline = np.repeat(in_baseline, span_counts)
    penalised = np.where(np.isnan(penalties), values, penalties)
    unclipped = np.where(span_in_baseline, penalised, 0)
    clipped = np.clip(unclipped, grpo.advantage_clip_low, grpo.advantage_clip_high)
    clipped = np.where(span_in_baseline, clipped, 0)
    offsets = np.concatenate([[0], np.cumsum(span_counts)])
    return Advantages(clipped, unclipped, lengths, offsets)


def _spans(samples: Sequence[Sample], *, by_token: bool) -> tuple[Ints, Ints]:
    """Returns the number of tokens in each span, and the number of spans in each sample."""
    if by_token:
        counts = np.array([sample.length for sample in samples], dtype=np.int64)
        return np.ones(counts.sum(), dtype=np.int64), counts
    lengths = np.array([turn.end - turn.start for sample in samples for turn in sample.turns], dtype=np.int64)
    return lengths, np.array([len(sample.turns) for sample in samples], dtype=np.int64)


def groups_with_advantage(samples: Sequence[Sample], config: Algorithm) -> list[bool]:
    """Tells for each group whether its rewards or its penalties give any of its samples an advantage."""
    grpo = config.grpo
    estimator = grpo.adv_estimator
    rewards = shaped_rewards(samples, grpo)
    verdicts = []
    for group in group_rows(samples):
        rows = [row for row in group if not np.isnan(rewards[row])]
        outcomes: set[object] = set(rewards[rows].tolist())
        if estimator.name == "gdpo":
            outcomes = {(rewards[row], *samples[row].reward_parts.values()) for row in rows}
        is_penalised = any(not np.isnan(_penalty(turn, grpo)) for row in rows for turn in samples[row].turns)
        has_no_baseline = estimator.name == "reinforce_plus_plus" and not estimator.minus_baseline
        verdicts.append(len(outcomes) > 1 or is_penalised or has_no_baseline)
    return verdicts


def _against_groups(samples: Sequence[Sample], rewards: Floats, in_baseline: Flags, estimator: Estimator) -> Floats:
    advantages = np.zeros(len(samples))
    for group in group_rows(samples):
        if rows := [row for row in group if in_baseline[row]]:
            advantages[rows] = _against_group(rewards[rows], estimator)
    return advantages


def _gdpo(samples: Sequence[Sample], in_baseline: Flags, config: Algorithm) -> Floats:
    """Compares each part of the reward within its group, sums the parts, and standardises the sums over the batch."""
    parts = [{} if sample.reward_error else sample.reward_parts or {_WHOLE_REWARD: sample.reward} for sample in samples]
    names = sorted({name for own in parts for name in own})
    total = np.zeros(len(samples))
    for name in names:
        values = np.array([own.get(name) for own in parts], dtype=np.float64)  # None becomes NaN.
        weights = _part_weights(name, samples, config)
        _penalise_errors(values, weights, samples)
        applies = in_baseline & ~np.isnan(values)
        advantages = _against_groups(samples, values, applies, config.grpo.adv_estimator)
        total += weights * advantages
    if in_baseline.sum() < 2:
        return total
    mean = total[in_baseline].mean()
    if abs(mean) > _ROUNDING:  # Groups of equal rewards must keep exactly 0, or each would need a backward pass.
        total -= mean
    spread = float(total[in_baseline].std(ddof=1))
    return total / spread if spread > _ROUNDING else np.zeros(len(samples))


def _penalise_errors(values: Floats, weights: Floats, samples: Sequence[Sample]) -> None:
    """Gives each sample with a reward error the worse of 0 and its group's worst value of one part."""
    for group in group_rows(samples):
        known = [values[row] for row in group if not np.isnan(values[row])]
        for row in group:
            if known and samples[row].reward_error:
                values[row] = min(0, *known) if weights[row] >= 0 else max(0, *known)


def _part_weights(part: str, samples: Sequence[Sample], config: Algorithm) -> Floats:
    """Returns a part's weight in each sample. Two environments may weigh parts of the same name differently."""
    listed = config.grpo.adv_estimator.reward_weights
    if listed is None or part == _WHOLE_REWARD:
        return np.array([config.env.weights(sample.environment).get(part, 1.0) for sample in samples])
    declared = {name for environment in config.environments for name in config.env.weights(environment)}
    names = sorted(declared.union(*(sample.reward_parts for sample in samples)))
    if len(names) != len(listed):
        raise BadInput(f"grpo.adv_estimator.reward_weights needs a weight for each of {', '.join(names)}.")
    return np.full(len(samples), listed[names.index(part)])


def _against_group(rewards: Floats, estimator: Estimator) -> Floats:
    """Returns the advantage of each reward in one group, relative to the group's baseline."""
    # Working on differences keeps the advantage exactly 0 among equal rewards, whatever their rounding.
    differences: Floats = rewards[:, None] - rewards  # [group size, group size]
    if estimator.name == "reinforce_plus_plus":
        return np.asarray(differences.mean(axis=1)) if estimator.minus_baseline else rewards
    size = len(rewards)
    if size == 1:
        return np.zeros(1)
    baselines = differences
    if estimator.use_leave_one_out_baseline:
        baselines = differences[~np.eye(size, dtype=bool)].reshape(size, size - 1)
    advantages: Floats = baselines.mean(axis=1)
    compared = baselines if estimator.std_of == "others" else differences
    if not estimator.normalize_rewards or compared.shape[1] < 2:
        return advantages
    has_spread = np.ptp(compared, axis=1) > 0
    normalised = advantages / (compared.std(axis=1, ddof=1) + 1e-6)
    return np.where(has_spread, normalised, advantages)


def _whiten(values: Floats, weights: Ints) -> Floats:
    """Shifts and scales `values` to a weighted mean of 0 and a weighted variance of 1."""
    if not weights.any():
        return np.zeros_like(values)
    used = weights > 0
    shifted = values - values[used][0]  # so that equal values give exactly 0
    centred: Floats = shifted - np.average(shifted[used], weights=weights[used])
    variance = float(np.average(centred[used] ** 2, weights=weights[used]))
    return centred / math.sqrt(max(variance, 1e-8))


def _reward_kl(sample: Sample, kind: str) -> Floats:
    """Estimates the KL divergence from the reference policy at each generated token."""
    if sample.reference_logprobs is None or sample.policy_logprobs is None:
        return np.zeros(sample.length)
    with np.errstate(invalid="ignore"):
        policy = sample.arrays.get(UNTRUNCATED_LOGPROBS, sample.policy_logprobs)
        gap = sample.reference_logprobs.astype(np.float64) - policy
    # A sample with a non-finite gap is masked, and must not spoil the metrics.
    gap = np.where(np.isfinite(gap), gap, 0).clip(-20, 20)
    kl: Floats = {"k1": -gap, "k2": gap**2 / 2, "k3": np.expm1(gap) - gap}[kind]
    return kl.clip(-10, 10)


def _penalty(turn: Turn, grpo: Grpo) -> float:
    """Returns the advantage that replaces a malformed turn's own, or NaN if the turn keeps its own."""
    if turn.invalid_tool_call and grpo.invalid_tool_call_advantage is not None:
        return grpo.invalid_tool_call_advantage
    if turn.malformed_thinking and grpo.malformed_thinking_advantage is not None:
        return grpo.malformed_thinking_advantage
    return np.nan
