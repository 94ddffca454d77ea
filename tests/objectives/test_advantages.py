"""Properties of the objectives' advantages, without a model."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_core.algorithm.masking import mask_batch
from rl_core.algorithm.metrics import batch_metrics, stored_validation_metrics
from rl_core.config.recipe import Algorithm
from rl_core.samples.arrays import TEACHER_LOGPROBS
from tests.builders import sample
from tests.objectives.stored import pairs

DPO = Algorithm.model_validate({"dpo": {"sft_loss_weight": 0.1}})


def scored_pairs(seed):
    random = np.random.default_rng(seed)

    def logprobs(one):
        return -random.exponential(3, one.length).astype(np.float32)

    return [replace(one, policy_logprobs=logprobs(one), reference_logprobs=logprobs(one)) for one in pairs(seed=seed)]


@given(st.integers(0, 1000), st.permutations(range(8)), st.integers(0, 7), st.sampled_from([np.nan, -np.inf]))
def test_a_broken_reply_masks_its_pair_and_changes_no_other_in_any_order(seed, order, broken, value):
    samples = scored_pairs(seed)
    healthy = mask_batch(samples, DPO)
    samples[broken] = replace(samples[broken], reference_logprobs=samples[broken].reference_logprobs + value)
    batch = mask_batch([samples[row] for row in order], DPO)
    for place, row in enumerate(order):
        is_masked = row // 2 == broken // 2
        assert batch.masked[place] == is_masked
        assert batch.advantages.values[place] == (0 if is_masked else healthy.advantages.values[row])
    metrics = batch_metrics(batch, DPO)
    assert metrics["gates/non_finite/masked"] == metrics["gates/other_reply/masked"] == 1
    assert metrics["num_valid_samples"] == 3 and np.isfinite(metrics["loss"])
    assert "loss" not in stored_validation_metrics(samples, DPO)


def test_stored_samples_report_nothing_of_rewards_or_of_a_generator():
    config = Algorithm.model_validate({"sft": {}})
    metrics = batch_metrics(mask_batch(scored_pairs(0), config), config)
    assert metrics["samples/trained"] == 8
    assert not [name for name in metrics if any(word in name for word in ("reward", "accuracy", "error", "overlong"))]


def test_a_group_that_is_no_pair_is_an_error():
    with pytest.raises(ValueError, match="not a chosen and a rejected reply"):
        mask_batch([replace(one, preferred=True) for one in scored_pairs(0)], DPO)


def taught(reward, teacher):
    return sample(reward, arrays={TEACHER_LOGPROBS: np.array(teacher, dtype=np.float32)})


def distilling(reward_weight=0.0, **grpo):
    return Algorithm.model_validate({"distillation": {"teacher": "any", "reward_weight": reward_weight}, "grpo": grpo})


def test_the_reward_adds_its_weighted_advantage_to_each_gap_before_the_clip():
    samples = [taught(1.0, [-0.5, -4.0]), taught(0.0, [-1.0, -2.0])]
    plain = {"adv_estimator": {"normalize_rewards": False}}
    assert mask_batch(samples, distilling()).advantages.values.tolist() == [0.5, -3, 0, -1]
    assert mask_batch(samples, distilling(0.5, **plain)).advantages.values.tolist() == [1, -2.5, -0.5, -1.5]
    clipped = mask_batch(samples, distilling(0.5, advantage_clip_low=-2.0, **plain)).advantages
    assert (clipped.values.tolist(), clipped.clipped.tolist()) == ([1, -2, -0.5, -1.5], [True, False])


def test_a_teachers_logprob_that_is_not_finite_masks_its_sample():
    batch = mask_batch([taught(1.0, [-np.inf, -1.0]), taught(0.0, [-2.0, -2.0])], distilling())
    assert batch.reasons == [["non_finite"], []] and np.isfinite(batch.advantages.values).all()
