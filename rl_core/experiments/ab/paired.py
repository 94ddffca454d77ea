"""The statistics of an experiment whose two arms are paired by seed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np
from scipy.special import stdtrit

CONFIDENCE = 0.95
_UPPER_QUANTILE = (1 + CONFIDENCE) / 2
_POWER = 0.8
_MAX_SEEDS = 1000


@dataclass(frozen=True)
class Difference:
    """The score of arm B minus that of arm A, over pairs of runs."""

    pairs: int
    mean: float
    spread: float | None
    """The standard deviation of the pairs' differences, or None if the pairs cannot estimate it."""

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's t confidence interval for the mean."""
        if self.spread is None:
            return None
        margin = float(stdtrit(self.pairs - 1, _UPPER_QUANTILE)) * self.spread / math.sqrt(self.pairs)
        return self.mean - margin, self.mean + margin

    @property
    def sign(self) -> int:
        """The sign of the difference if the interval excludes zero, and 0 otherwise."""
        low, high = self.interval or (0, 0)
        if low > 0:
            return 1
        if high < 0:
            return -1
        return 0

    @property
    def seeds_needed(self) -> int | None:
        """The number of seeds that would detect a true difference of this size four times in five.

        It is None if the spread is unknown, or if more than 1000 seeds are needed.
        """
        if self.spread is None:
            return None
        sizes = np.arange(self.pairs + 1, _MAX_SEEDS + 1)
        quantiles = stdtrit(sizes - 1, _UPPER_QUANTILE) + stdtrit(sizes - 1, _POWER)
        detectable = quantiles * self.spread / np.sqrt(sizes)
        enough = sizes[detectable < abs(self.mean)]
        return int(enough[0]) if len(enough) else None


def paired_difference(differences: Sequence[float]) -> Difference:
    count = len(differences)
    # One value, or two equal ones, say nothing about the spread.
    unknown = count < 2 or (count == 2 and math.isclose(*differences))
    spread = None if unknown else stdev(differences)
    return Difference(count, fmean(differences), spread)


def final_value(values: Mapping[int, float]) -> float:
    """Returns the mean of the last fifth of a metric's values. With fewer than ten values, that is the last one."""
    ordered = [values[step] for step in sorted(values)]
    count = max(1, len(ordered) // 5)
    return fmean(ordered[-count:])
