"""Decides whether a run's training reward has collapsed, or has only moved as much as its noise explains."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import stdtrit

SMOOTHING_STEPS = 5
_WINDOWS = [SMOOTHING_STEPS * 2**doublings for doublings in range(6)]
"""A short window finds a deep fall soon, and a long one finds a shallow fall in a noisy run."""


def largest_fall(rewards: Sequence[float]) -> float:
    """Returns the furthest that the reward's moving mean fell below its own best so far."""
    if len(rewards) <= SMOOTHING_STEPS:
        return 0.0
    means = sliding_window_view(rewards, SMOOTHING_STEPS).mean(axis=1)
    return float((np.maximum.accumulate(means) - means).max())


def has_collapsed(rewards: Sequence[float], least_fall: float) -> bool:
    """Returns whether the mean of some stretch of steps is below an earlier one's by `least_fall`, and beyond noise."""
    return any(_falls(rewards, width, least_fall) for width in _WINDOWS if width < len(rewards))


def _falls(rewards: Sequence[float], width: int, least_fall: float) -> bool:
    """Puts an interval around each window's mean, and returns whether one lies wholly below an earlier one."""
    # Differences between neighbouring steps measure the noise whatever the trend.
    variances = np.diff(rewards) ** 2 / 2
    # Noise depends on the reward's level, so a window may be noisier than the run as a whole.
    variance = np.maximum(sliding_window_view(variances, width - 1).mean(axis=1), variances.mean())
    degrees_of_freedom = len(variances) * 2 / 3  # Neighbouring differences share a step.
    # A longer run has more pairs of windows that may differ by chance. The factor is set by simulation.
    tail = 0.5 * width / len(rewards) ** 2
    quantile = stdtrit(degrees_of_freedom, 1 - tail)
    margins = np.maximum(quantile * np.sqrt(variance / width), least_fall / 2)
    means = sliding_window_view(rewards, width).mean(axis=1)
    return bool((np.maximum.accumulate(means - margins) > means + margins).any())
