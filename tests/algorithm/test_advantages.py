import math

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.reward_errors import settle_reward_errors
from rl_core.config.recipe import Algorithm
from tests.builders import recipe, sample

REWARDS = st.floats() | st.floats(-2, 2) | st.sampled_from([0, 1, 1e-4, 1 - 1e-9])


@settings(max_examples=300)
@given(st.lists(REWARDS, min_size=1, max_size=32))
@example([1, 0, 0, 0.0001])
@example([1 - 0.012, -0.010, -0.011, -0.012])
def test_by_default_no_advantage_exceeds_the_root_of_its_groups_size(rewards):
    advantages = mask_batch([sample(float(reward)) for reward in rewards], Algorithm()).advantages.values
    assert abs(advantages).max() <= math.sqrt(len(rewards)) * (1 + 1e-12)


@pytest.mark.parametrize(("std_of", "first"), [("group", 2), ("others", 17025)])
def test_nearly_equal_peers_give_a_huge_advantage_only_by_nemos_rule(std_of, first):
    samples = [sample(reward) for reward in (1, 0, 0, 0.0001)]
    batch = mask_batch(samples, recipe(f"grpo.adv_estimator.std_of={std_of}"))
    assert batch.advantages.values[0] == pytest.approx(first, rel=1e-3)


def test_under_gdpo_a_reply_that_breaks_the_reward_loses_in_every_part():
    parts = "env.own.rewards={gain: {function: 'a:b'}, cost: {function: 'a:b', weight: -1}}"
    config = recipe(parts, "grpo.adv_estimator.name=gdpo")
    scored = [sample(1.0 - cost, environment="own", reward_parts={"gain": 1.0, "cost": cost}) for cost in (0.2, 0.4)]
    broke = sample(math.nan, environment="own", failure="ValueError", reward_error="ValueError")
    best, worse, penalised = mask_batch(settle_reward_errors([*scored, broke], config.env), config).advantages.values
    assert best > worse > penalised
