"""The tests by which a finding must stand out from a run's own noise.

The samples of a group are alike, so no test counts them as independent. Each gives the chance that noise alone would
show as much in the stated direction, and `adjusted` allows for how many things were looked for.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtr, rel_entr

from rl_core.samples.sample import Flags, Floats, Ints

LEVEL = 0.05
"""The most that the chance may be of any finding but `wasted`, in a run without the faults."""
_TESTED_KINDS = 5
_FEWEST_PROMPTS = 30
_ROUNDING = 1e-12


def adjusted(chance: float, tests: float) -> float:
    """Applies Bonferroni's correction to the best of `tests` tests for one kind. The kinds share `LEVEL` evenly."""
    return min(1.0, float(chance) * tests * _TESTED_KINDS)


def numbered(*keys: Ints | Flags) -> Ints:
    """Numbers the distinct combinations of some keys from 0, in their order."""
    combined = np.zeros(len(keys[0]), dtype=np.int64)
    for key in keys:
        combined = combined * (int(key.max(initial=0)) + 1) + key
    return np.unique(combined, return_inverse=True)[1]


def means_by(values: Floats | Flags | Ints, sets: Ints) -> Floats:
    """Returns the mean of each set. Sets are numbered from 0, and none is empty."""
    return np.bincount(sets, values) / np.bincount(sets)


def centred(values: Floats | Flags | Ints, sets: Ints) -> Floats:
    """Returns how far each value is above the mean of its set."""
    differences = values - means_by(values, sets)[sets]
    return np.where(np.abs(differences) > _ROUNDING * np.abs(values), differences, 0)


def independent_sets(prompts: Ints, groups: Ints) -> Ints:
    """Numbers the samples by prompt. Too few prompts cannot show their own noise, and then the group is the unit."""
    by_prompt = numbered(prompts)
    return by_prompt if by_prompt.max(initial=0) + 1 >= _FEWEST_PROMPTS else numbered(groups)


@dataclass(frozen=True)
class Tally:
    """The sums over some groups of a value from 0 to 1. The fields may be arrays, for many tallies at once."""

    count: Any
    total: Any
    squares: Any

    @classmethod
    def of(cls, values: Floats) -> "Tally":
        return cls(len(values), values.sum(), np.square(values).sum())

    @property
    def mean(self) -> Any:
        return self.total / self.count


def chance_of_gap(lower: Tally, higher: Tally, least_dispersion: float = 0.0) -> Any:
    """Tests whether the groups of one stretch of a run have a higher mean than those of another.

    Prompts come in random order, so groups are exchangeable between stretches even when prompts repeat. The test is
    the quasi-binomial likelihood ratio, whose tail holds for rare outcomes and small stretches, unlike Student's.
    """
    count = lower.count + higher.count
    mean = np.clip((lower.total + higher.total) / count, _ROUNDING, 1 - _ROUNDING)
    variance = ((lower.squares + higher.squares) / count - mean**2) * count / (count - 1)
    dispersion = np.maximum(variance / (mean * (1 - mean)), max(least_dispersion, math.sqrt(_ROUNDING)))
    deviance = 2 * sum(side.count * _divergence(side.mean.clip(0, 1), mean) for side in (lower, higher))
    return ndtr(np.sign(lower.mean - higher.mean) * np.sqrt(np.maximum(deviance, 0) / dispersion))


def _divergence(share: Any, expected: Any) -> Any:
    return rel_entr(share, expected) + rel_entr(1 - share, 1 - expected)


@dataclass(frozen=True)
class Link:
    """How one quantity goes with another."""

    slope: float
    """How much the second rises when the first rises by 1."""
    correlation: float
    chance: float
    """That noise alone would give so high a slope."""


def link_between(first: Floats, second: Floats, groups: Ints, independent: Ints) -> Link:
    """Tests whether two centred quantities rise together. `independent` numbers the sets that are independent.

    The noise is the larger of two estimates. The spread of the sets' own sums allows for any likeness within a set,
    but misses outcomes too rare to have occurred. What shuffling between and within `groups` would give includes those.
    """
    products = first * second
    total = float(products.sum())
    if not total:
        return Link(0.0, 0.0, 1.0)
    by_sets = np.square(np.bincount(independent, products)).sum()
    between = np.square(means_by(first, groups)[groups]).mean() * np.square(np.bincount(groups, second)).sum()
    spreads = [np.bincount(groups, np.square(centred(values, groups))) for values in (first, second)]
    within = (spreads[0] * spreads[1] / np.maximum(np.bincount(groups) - 1, 1)).sum()
    chance = float(ndtr(-total / math.sqrt(max(by_sets, between + within))))
    squares = float(first @ first)
    return Link(total / squares, total / math.sqrt(squares * float(second @ second)), chance)


def chance_of_share(flags: Flags, independent: Ints, expected: float) -> float:
    """Tests whether more than the expected share of flags is set, even if all flags of an independent set are alike."""
    variance = np.square(np.bincount(independent)).sum() * expected * (1 - expected)
    return float(ndtr(-(flags - expected).sum() / math.sqrt(variance))) if variance else 1.0


def scaled(values: Floats) -> tuple[Floats, float, float]:
    """Maps values to the interval from 0 to 1, and also returns those of its ends. Rare outliers are clipped."""
    low, high = np.quantile(values, [0.005, 0.995])
    return ((values - low) / (high - low or 1)).clip(0, 1), float(low), float(high)
