"""Simulated runs. At worst a prompt's samples all agree, so a step's reward is the share of its prompts solved."""

import numpy as np
import pytest

from rl_core.experiments.ab.collapse import has_collapsed, largest_fall

LEAST_FALL = 0.2


def alarm_rate(levels, prompts, runs):
    rewards = np.random.default_rng(0).binomial(prompts, levels, (runs, len(levels))) / prompts
    return np.mean([has_collapsed(run, LEAST_FALL) for run in rewards])


@pytest.mark.parametrize("prompts", [1, 8, 64])
@pytest.mark.parametrize("steps", [10, 20, 50, 200, 1000])
def test_a_steady_or_rising_reward_seldom_counts_as_collapsed(steps, prompts):
    assert alarm_rate(np.full(steps, 0.5), prompts, 200) <= 0.02  # A reward is noisiest at one half.
    assert alarm_rate(np.linspace(0.05, 0.95, steps).clip(0.1, 0.9), prompts, 50) <= 0.02


@pytest.mark.parametrize(
    ("prompts", "steps", "low", "low_steps"),
    [(8, 20, 0.1, 10), (8, 1000, 0.1, 10), (8, 100, 0.4, 50), (32, 20, 0.4, 10), (1, 200, 0.1, 100)],
)
def test_a_real_fall_is_found(prompts, steps, low, low_steps):
    assert alarm_rate([0.7] * (steps - low_steps) + [low] * low_steps, prompts, 100) >= 0.95


def test_a_fall_must_be_as_large_as_asked_and_counts_though_the_run_recovers():
    rewards = [0.8] * 20 + [0.5] * 20 + [0.8] * 20
    assert has_collapsed(rewards, 0.25) and not has_collapsed(rewards, 0.35)
    assert not has_collapsed([], 0.2) and not has_collapsed([0.5] * 20, 0)


def test_a_fall_is_from_the_runs_own_best_and_not_one_bad_step():
    assert largest_fall([0.2] * 5 + [0.9] * 5 + [0.3] * 5) == pytest.approx(0.6)
    assert largest_fall([0.8] * 7 + [0.3] + [0.8] * 7) == pytest.approx(0.1)
