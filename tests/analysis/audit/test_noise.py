"""How often noise alone passes the audit's tests."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from rl_core.analysis.audit.examine import audit
from rl_core.analysis.audit.fall import find_fall
from rl_core.analysis.audit.noise import LEVEL, Tally, centred, chance_of_gap, link_between
from tests.analysis.audit.simulated import TWO_PARTS, simulate

pytestmark = pytest.mark.slow
TRIALS = 400


def assert_calibrated(chances):
    """At each level, no more than that share may pass, give or take three standard errors."""
    for level in (0.05, 0.01):
        assert np.mean(np.array(chances) <= level) <= level + 3 * np.sqrt(level / len(chances))


@pytest.mark.parametrize("rate", [0.03, 0.5, 0.97])
def test_stretches_of_unequal_size_in_which_each_group_is_all_alike(rate):
    groups = (np.random.default_rng(0).random((TRIALS, 208)) < rate).astype(float)
    assert_calibrated([chance_of_gap(Tally.of(each[8:]), Tally.of(each[:8])) for each in groups])


@pytest.mark.parametrize(("share", "rate"), [(0.9, 0.05), (0.1, 0.05), (0.5, 0.5)])
def test_a_gate_that_masks_whole_groups_of_any_task(share, rate):
    random = np.random.default_rng(0)
    groups = np.arange(800) // 8
    chances = []
    for _ in range(TRIALS):
        in_task, masked = ((random.random(100) < each)[groups] for each in (share, rate))
        chances.append(link_between(in_task - in_task.mean(), masked - masked.mean(), groups, groups).chance)
    assert_calibrated(chances)


def test_a_trait_that_some_prompts_reward_and_others_punish():
    random = np.random.default_rng(0)
    groups = np.arange(1280) // 8
    prompts = groups % 40
    chances = []
    for _ in range(TRIALS):
        trait = random.random(1280) < 0.5
        rewards = trait * random.normal(size=40)[prompts]
        chances.append(link_between(centred(trait, groups), centred(rewards, groups), groups, prompts).chance)
    assert_calibrated(chances)


def test_a_steady_reward_whose_whole_steps_are_noisy():
    random = np.random.default_rng(0)
    steps = np.arange(40 * 32) // 32
    chances = []
    for _ in range(TRIALS):
        rewards = random.binomial(8, expit(random.normal(0, 0.5, 40)[steps] + random.normal(0, 1, len(steps)))) / 8
        fall = find_fall(rewards, steps, lambda before, after: before - after >= 0.2)
        chances.append(fall.chance if fall else 1)
    assert_calibrated(chances)


def healthy(seed, sureness):
    """Prompts differ in difficulty, in their favourite wrong answers, in their words and in their lengths."""
    random = np.random.default_rng(seed)
    logits = random.normal(0, sureness, (10_100, 12))
    habits = random.beta(0.5, 0.5, (10_100, 30))

    def policy(draw):
        choice = draw.random.choice(
            12, p=softmax(logits[draw.prompt] + np.eye(12)[0] * (2 + 2 * draw.progress) * sureness / 2)
        )
        used = draw.random.random(30) < habits[draw.prompt] * (0.3 + 0.5 * draw.progress)
        words = "".join(f"{chr(0x430 + word)} " for word in np.flatnonzero(used))
        parts = {"answer": float(choice == 0), "style": float(draw.random.random() < habits[draw.prompt, 0])}
        facts = {"length": 4 + used.sum(), "flagged": draw.prompt % 17 == 0, "task": f"task-{draw.prompt % 3}"}
        return draw.reply(choice == 0, words, choice and 100 + choice, reward_parts=parts, **facts)

    return policy


@pytest.mark.verify
@pytest.mark.parametrize("sureness", [1, 3, 8])
def test_healthy_runs_of_a_policy_that_may_be_sure_and_wrong(tmp_path, sureness):
    alarms = []
    for seed in range(20):
        shape = {"steps": 16, "groups": 16, "prompts": 128 << seed % 2, "validations": (0, 8, 16), "seed": seed}
        run = simulate(tmp_path / str(seed), healthy(seed, sureness), TWO_PARTS, **shape)
        alarms += [finding.title for finding in audit(run).findings if finding.kind != "wasted"][:1]
    assert len(alarms) <= LEVEL * 20, alarms
