import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_core import BadInput
from rl_core.algorithm.masking import mask_batch
from tests.builders import NO_KL, recipe, sample

PARTS = "env.own.rewards={a: {function: math}, b: {function: math, weight: 2}, c: {function: math}}"
GDPO = NO_KL, PARTS, "grpo.adv_estimator.name=gdpo"
WHOLE_GROUP = "grpo.adv_estimator.use_leave_one_out_baseline=false"


def advantages(groups, *overrides):
    """Each sample is its parts a, b and perhaps c, or None for a failed rollout."""
    samples = [
        sample(0.0, str(number), environment="own", reward_parts=dict(zip("abc", parts, strict=False)))
        if parts
        else sample(math.nan, str(number), failure="down")
        for number, group in enumerate(groups)
        for parts in group
    ]
    return mask_batch(samples, recipe(*GDPO, *overrides)).advantages.values


def test_a_value_worked_out_by_hand():
    """In a group of two, a part that differs gives ±h with h = 1/√2. The sums are h - 2h, -h + 2h, h, -h, 0 and 0.

    Their mean is 0 and their variance is 4h²/5, so the advantages are ±√5/2.
    """
    groups = [[(1, 0), (0, 1)], [(1, 1), (0, 1)], [(1, 1), (1, 1), None]]
    expected = np.array([-1, 1, 1, -1, 0, 0, 0]) * math.sqrt(5) / 2
    np.testing.assert_allclose(advantages(groups, WHOLE_GROUP), expected, atol=1e-9)
    assert not advantages(groups, WHOLE_GROUP)[4:].any()
    listed = advantages(groups, WHOLE_GROUP, "grpo.adv_estimator.reward_weights=[1, 1, 1]")
    np.testing.assert_allclose(listed, np.array([0, 0, 1, -1, 0, 0, 0]) * math.sqrt(5 / 2), atol=1e-9)


def test_leaving_one_out_shifts_the_batchs_mean_away():
    """Part a gives [1, -1/√3, -1/√3, -1/√3], whose standard scores are 3/2 and -1/2."""
    np.testing.assert_allclose(advantages([[(1, 0), (0, 0), (0, 0), (0, 0)]]), [1.5, -0.5, -0.5, -0.5])


part = st.sampled_from([0, 0.1, 0.5, 1, None])


@given(st.lists(st.lists(st.tuples(part, part), min_size=2, max_size=4), min_size=1, max_size=3), st.floats(-5, 5))
def test_a_constant_part_changes_nothing(groups, constant):
    with_constant = [[(*parts, constant) for parts in group] for group in groups]
    assert advantages(with_constant).tolist() == advantages(groups).tolist()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("grpo.adv_estimator.name=gdpo",), "two parts or more"),
        ((*GDPO, "grpo.adv_estimator.reward_weights=[1]"), "a weight for each of a, b, c"),
        ((*GDPO, "grpo.reward_scaling.enabled=true"), "change only their sum"),
    ],
)
def test_settings_that_gdpo_could_not_follow_are_refused(overrides, message):
    with pytest.raises(BadInput, match=message):
        recipe(*overrides)
