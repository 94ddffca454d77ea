"""Decides what becomes of a reply on which the reward failed. If it were masked, it could never lose to its peers."""

import math
from collections.abc import Sequence
from dataclasses import replace

from rl_core.algorithm.rewards import group_rows
from rl_core.config.environments import Env
from rl_core.samples.sample import Sample


def settle_reward_errors(samples: Sequence[Sample], env: Env) -> list[Sample]:
    """Gives each sample with a `reward_error` the lesser of 0 and its group's lowest reward, or else fails it.

    It fails if its environment masks errors, or if no reply of its group was scored. A replay can call this again.
    """
    settled = list(samples)
    for rows in group_rows(samples):
        scored = [samples[row].reward for row in rows if samples[row].has_reward and not samples[row].reward_error]
        for row in rows:
            sample = samples[row]
            if not sample.reward_error:
                continue
            section = env.sections.get(sample.environment or "")
            if scored and section and section.penalises_errors:
                settled[row] = replace(sample, reward=min(0.0, *scored), failure=None, stated_correct=False)
            else:
                settled[row] = replace(sample, reward=math.nan, failure=sample.reward_error)
    return settled
