"""Prepares rewards for the advantage estimator: scaling, shaping, and the choice of groups by dynamic sampling."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from rl_core.config.algorithm import Grpo, RewardScaling
from rl_core.samples.sample import Floats, Sample


def group_rows(samples: Sequence[Sample]) -> list[list[int]]:
    """Returns the row numbers of each group, with the groups in order of first appearance."""
    groups = defaultdict(list)
    for row, sample in enumerate(samples):
        groups[sample.group_id].append(row)
    return list(groups.values())


def weighted_sum(parts: Mapping[str, float | None], weights: Mapping[str, float]) -> float:
    """Sums the parts of a reward that apply. A part without a weight has the weight 1."""
    return float(sum(weights.get(name, 1.0) * value for name, value in parts.items() if value is not None))


def scaled_rewards(samples: Sequence[Sample], scaling: RewardScaling) -> Floats:
    """Returns each sample's reward after scaling, or NaN for a sample that has no real reward."""
    rewards = np.array([sample.reward if sample.has_reward else np.nan for sample in samples], dtype=np.float64)
    if not scaling.enabled:
        return rewards
    return np.interp(rewards, [scaling.source_min, scaling.source_max], [scaling.target_min, scaling.target_max])


def shaped_rewards(samples: Sequence[Sample], grpo: Grpo) -> Floats:
    """Returns the scaled rewards after the penalty for truncated or overlong responses."""
    rewards = scaled_rewards(samples, grpo.reward_scaling)
    shaping = grpo.reward_shaping
    if not shaping.enabled:
        return rewards
    if shaping.stop_properly_penalty_coef is not None:
        # The minimum keeps the penalty from raising a negative reward.
        penalised = np.minimum(rewards, rewards * shaping.stop_properly_penalty_coef)
        return np.where([sample.truncated for sample in samples], penalised, rewards)
    limit = shaping.max_response_length
    buffer = shaping.overlong_buffer_length
    penalty = shaping.overlong_buffer_penalty
    assert limit and buffer and penalty is not None
    lengths = np.array([_first_turn_length(sample) for sample in samples])
    excess: Floats = np.maximum(0, lengths - (limit - buffer)) / buffer
    return rewards - penalty * excess


def _first_turn_length(sample: Sample) -> int:
    if not sample.turns:
        return 0
    return sample.turns[0].end - sample.turns[0].start


def select_groups(samples: Sequence[Sample], grpo: Grpo) -> list[Sample]:
    """Applies dynamic sampling.

    It keeps a step's worth of whole groups whose rewards differ, and marks the rest as dropped.
    """
    if not grpo.use_dynamic_sampling:
        return list(samples)
    rewards = scaled_rewards(samples, grpo.reward_scaling)
    groups_needed = grpo.num_prompts_per_step
    selected = list(samples)
    for rows in group_rows(samples):
        rewarded = [row for row in rows if not np.isnan(rewards[row])]
        varied = len(set(rewards[rewarded])) > 1
        if grpo.adv_estimator.name == "gdpo":  # It learns from parts that differ, even if their sums are equal.
            varied |= len({tuple(samples[row].reward_parts.values()) for row in rewarded}) > 1
        if varied and groups_needed:
            groups_needed -= 1
            continue
        for row in rows:
            selected[row] = replace(samples[row], dropped="surplus" if varied else "zero_variance")
    return selected
