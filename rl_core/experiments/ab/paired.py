"""The statistics of an experiment whose two arms are paired by seed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np
from scipy.special import stdtrit

CONFIDENCE = 0.95
_LEVEL, _POWER = (1 + CONFIDENCE) / 2, 0.8
SMOOTHING_STEPS = 5
_MOST_SEEDS = 1000


@dataclass(frozen=True)
class Difference:
    """B less A, over pairs of runs."""

    pairs: int
    mean: float
    spread: float | None

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's."""
        if self.spread is None:
            return None
        margin = float(stdtrit(self.pairs - 1, _LEVEL)) * self.spread / math.sqrt(self.pairs)
        return self.mean - margin, self.mean + margin

    @property
    def sign(self) -> int:
        """1 or -1 if the interval excludes zero."""
        low, high = self.interval or (0, 0)
        return (low > 0) - (high < 0)

    @property
    def seeds_needed(self) -> int | None:
        """To find a true difference of this size four times in five. Null if there is no telling, or over 1000."""
        if self.spread is None:
            return None
        sizes = np.arange(self.pairs + 1, _MOST_SEEDS + 1)
        detectable = (stdtrit(sizes - 1, _LEVEL) + stdtrit(sizes - 1, _POWER)) * self.spread / np.sqrt(sizes)
        return next(map(int, sizes[detectable < abs(self.mean)]), None)


def paired_difference(differences: Sequence[float]) -> Difference:
    count = len(differences)
    unknown = count < 2 or (count == 2 and math.isclose(*differences))  # two equal values say nothing of the spread
    return Difference(count, fmean(differences), None if unknown else stdev(differences))


def final_value(values: Mapping[int, float]) -> float:
    """The mean of the last fifth of a metric's values: with fewer than ten, simply the last."""
    ordered = [values[step] for step in sorted(values)]
    return fmean(ordered[-max(1, len(ordered) // 5) :])


def largest_fall(values: Mapping[int, float]) -> float:
    """How far the metric's moving mean ever was below its own best so far."""
    ordered = [values[step] for step in sorted(values)]
    if len(ordered) <= SMOOTHING_STEPS:
        return 0.0
    smooth = np.convolve(ordered, np.full(SMOOTHING_STEPS, 1 / SMOOTHING_STEPS), "valid")
    return float((np.maximum.accumulate(smooth) - smooth).max())
