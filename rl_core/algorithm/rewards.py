"""What happens to rewards before advantages: scaling, shaping, and the choice of groups by dynamic sampling."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rl_core.config.algorithm import Grpo, RewardScaling
from rl_core.samples.sample import Floats, Sample


def group_rows(samples: Sequence[Sample]) -> list[list[int]]:
    """The row numbers of each group, in order of first appearance."""
    groups = defaultdict(list)
    for row, sample in enumerate(samples):
        groups[sample.group_id].append(row)
    return list(groups.values())


def scaled_rewards(samples: Sequence[Sample], scaling: RewardScaling) -> Floats:
    """NaN stands for a sample that has no real reward."""
    rewards = np.array([sample.reward if sample.has_reward else np.nan for sample in samples], dtype=np.float64)
    if not scaling.enabled:
        return rewards
    return np.interp(rewards, [scaling.source_min, scaling.source_max], [scaling.target_min, scaling.target_max])


def shaped_rewards(samples: Sequence[Sample], grpo: Grpo) -> Floats:
    rewards, shaping = scaled_rewards(samples, grpo.reward_scaling), grpo.reward_shaping
    if not shaping.enabled:
        return rewards
    if shaping.stop_properly_penalty_coef is not None:
        penalised = np.minimum(rewards, rewards * shaping.stop_properly_penalty_coef)  # never raises a negative one
        return np.where([sample.truncated for sample in samples], penalised, rewards)
    limit, buffer, penalty = (
        shaping.max_response_length,
        shaping.overlong_buffer_length,
        shaping.overlong_buffer_penalty,
    )
    assert limit and buffer and penalty is not None
    first_turns = np.array([sample.turns[0].end - sample.turns[0].start if sample.turns else 0 for sample in samples])
    excess: Floats = np.maximum(0, first_turns - (limit - buffer)) / buffer
    return rewards - penalty * excess


def select_groups(samples: Sequence[Sample], grpo: Grpo) -> list[Sample]:
    """Dynamic sampling: keeps a step's worth of whole groups whose rewards differ, and marks the rest as dropped."""
    if not grpo.use_dynamic_sampling:
        return list(samples)
    rewards = scaled_rewards(samples, grpo.reward_scaling)
    room, selected = grpo.num_prompts_per_step, list(samples)
    for rows in group_rows(samples):
        varied = len({reward for reward in rewards[rows] if not np.isnan(reward)}) > 1
        if varied and room:
            room -= 1
            continue
        for row in rows:
            selected[row] = replace(samples[row], dropped="surplus" if varied else "zero_variance")
    return selected
