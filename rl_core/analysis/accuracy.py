"""Measures accuracy and pass@k with their intervals, and tests whether two models differ.

The prompt is the unit throughout, because the samples of one prompt are alike.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import NormalDist, fmean, variance

import numpy as np

from rl_core.algorithm.rewards import group_rows
from rl_core.samples.sample import Sample
from rl_core.store.evaluation import Accuracy, PairedTest

_SIGNIFICANCE = 0.05
_Z = NormalDist().inv_cdf(1 - _SIGNIFICANCE / 2)


def pass_at(k: int, samples: int, correct: int) -> float:
    """Returns the chance that k of a prompt's samples, drawn without replacement, include a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def measure_accuracy(samples: Sequence[Sample], group_size: int) -> Accuracy:
    """Gives pass@k for each power of two up to the group's size, and for that size."""
    counts = _correct_by_prompt(samples)
    sizes = sorted({*(2**power for power in range(group_size.bit_length())), group_size})
    means = {}
    intervals = {}
    for k in sizes:
        by_prompt = [fmean(pass_at(k, group_size, correct) for correct in groups) for groups in counts.values()]
        means[str(k)] = fmean(by_prompt)
        intervals[str(k)] = _interval(by_prompt, most_trials=len(samples) / k)
    rewards = [sample.reward for sample in samples if sample.has_reward]
    return Accuracy(
        prompts=len(counts),
        samples=len(samples),
        failed=len(samples) - len(rewards),
        truncated=sum(sample.truncated for sample in samples),
        reward=fmean(rewards) if rewards else None,
        accuracy=means["1"],
        interval=intervals["1"],
        pass_at=means,
        pass_at_intervals=intervals,
    )


def paired_test(first: Sequence[Sample], second: Sequence[Sample], group_size: int) -> PairedTest | None:
    """Compares two models on the prompts that both answered. It returns None if there are none."""
    counts_a = _correct_by_prompt(first)
    counts_b = _correct_by_prompt(second)
    common = [prompt for prompt in counts_a if len(counts_a[prompt]) == len(counts_b.get(prompt, []))]
    if not common:
        return None
    gains = [sum(counts_b[prompt]) - sum(counts_a[prompt]) for prompt in common]
    differences = [gain / (group_size * len(counts_a[prompt])) for gain, prompt in zip(gains, common, strict=True)]
    p_value = _sign_flip_p_value(gains)
    return PairedTest(
        prompts=len(common),
        difference=fmean(differences),
        better=sum(gain > 0 for gain in gains),
        worse=sum(gain < 0 for gain in gains),
        p_value=p_value,
        differ=p_value < _SIGNIFICANCE,
    )


def _correct_by_prompt(samples: Sequence[Sample]) -> dict[str, list[int]]:
    """Counts the correct samples in each group of each prompt. Rows that ask the same are one prompt."""
    counts = defaultdict(list)
    for rows in group_rows(samples):
        first = samples[rows[0]]
        prompt = first.prompt_id if first.prompt_key is None else str(first.prompt_key)
        counts[prompt].append(sum(samples[row].correct for row in rows))
    return counts


def _interval(values: Sequence[float], most_trials: float) -> tuple[float, float]:
    """Returns Wilson's interval for a mean of shares, with as many trials as their spread implies."""
    mean = fmean(values)
    trials: float = len(values)
    if spread := len(values) > 1 and variance(values):
        trials = min(max(trials, trials * mean * (1 - mean) / spread), most_trials)
    centre = (mean + _Z**2 / (2 * trials)) / (1 + _Z**2 / trials)
    margin = _Z * math.sqrt(mean * (1 - mean) / trials + _Z**2 / (4 * trials**2)) / (1 + _Z**2 / trials)
    return max(0.0, min(mean, centre - margin)), min(1.0, max(mean, centre + margin))


def _sign_flip_p_value(gains: Sequence[int]) -> float:
    """Returns the exact chance of a sum as far from 0 as this one, if each gain's sign were a coin's toss.

    With one sample for each prompt, this is McNemar's exact test.
    """
    from scipy.signal import fftconvolve
    from scipy.stats import binom

    chances = np.ones(1)  # by the sum of the gains that come out positive
    for size, count in Counter(abs(gain) for gain in gains if gain).items():
        own = np.zeros(size * count + 1)
        own[::size] = binom.pmf(np.arange(count + 1), count, 0.5)
        chances = fftconvolve(chances, own)
    sums = 2 * np.arange(len(chances)) - (len(chances) - 1)
    return float(np.clip(chances[np.abs(sums) >= abs(sum(gains))].sum(), 0, 1))
