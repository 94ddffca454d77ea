"""The statistics of an experiment whose two arms are paired by seed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np
from scipy.special import stdtrit

CONFIDENCE, POWER = 0.95, 0.8
SMOOTHING_STEPS = 5
_MOST_SEEDS = 1000


@dataclass(frozen=True)
class Difference:
    """B less A. The interval is Student's, and needs two pairs."""

    pairs: int
    mean: float
    low: float | None = None
    high: float | None = None
    seeds_needed: int | None = None
    """To find a true difference of this size four times in five. Null if there is no telling, or over 1000."""

    @property
    def sign(self) -> int:
        """1 or -1 if the interval excludes zero."""
        return 0 if self.low is None or self.high is None else (self.low > 0) - (self.high < 0)


def paired_difference(differences: Sequence[float]) -> Difference:
    count, mean = len(differences), fmean(differences)
    if count < 2 or (count == 2 and math.isclose(*differences)):  # two equal values say nothing of the spread
        return Difference(count, mean)
    spread, level = stdev(differences), (1 + CONFIDENCE) / 2
    margin = float(stdtrit(count - 1, level)) * spread / math.sqrt(count)
    sizes = np.arange(count + 1, _MOST_SEEDS + 1)
    enough = sizes[(stdtrit(sizes - 1, level) + stdtrit(sizes - 1, POWER)) * spread < abs(mean) * np.sqrt(sizes)]
    return Difference(count, mean, mean - margin, mean + margin, int(enough[0]) if len(enough) else None)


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
