"""Finds whether a value fell during a run and stayed down, and when the fall began."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rl_core.analysis.audit.noise import Tally, chance_of_gap
from rl_core.samples.sample import Flags, Floats, Ints

_FEWEST_LAST_STEPS = 2
_MEDIAN_OF_CHI_SQUARE = 0.455
_HEALTHY = 2 / 3
"""A step counts towards the healthy stretch if its mean is this far up from the last level to the earlier one."""


@dataclass(frozen=True)
class Fall:
    before: float
    after: float
    healthy_steps: tuple[int, int]
    last_steps: tuple[int, int]
    last_healthy_step: int
    chance: float
    """It allows for the number of stretches that were compared."""


def find_fall(values: Floats, steps: Ints, is_deep: Callable[[Floats, Floats], Flags]) -> Fall | None:
    """Compares stretches of doubling widths with the run's last ones, and returns the surest fall that is deep.

    `values` are from 0 to 1, with one for each group, and `steps` has the groups' steps. `is_deep` takes the earlier
    and the last means.
    """
    distinct, places = np.unique(steps, return_inverse=True)
    count = len(distinct)
    if count <= _FEWEST_LAST_STEPS:
        return None
    by_step = [np.bincount(places, weights) for weights in (None, values, np.square(values))]
    running = [np.concatenate([[0], sums.cumsum()]) for sums in by_step]
    starts, ends, lasts = _stretches(count)
    earlier = Tally(*(sums[ends] - sums[starts] for sums in running))
    last = Tally(*(sums[-1] - sums[lasts] for sums in running))
    means = by_step[1] / by_step[0]
    chances = chance_of_gap(last, earlier, _dispersion_of_steps(means, by_step[0])) * len(starts)
    deep = np.flatnonzero(is_deep(earlier.mean, last.mean))
    if not len(deep):
        return None
    best = deep[chances[deep].argmin()]
    after = float(last.mean[best])
    start = starts[best]
    health = (means[start : lasts[best]] - after) / (earlier.mean[best] - after)
    last_healthy = start + (health - _HEALTHY).cumsum().argmax()
    healthy = np.arange(start, min(ends[best], last_healthy + 1))  # The surest stretch may reach into the fall.
    return Fall(
        before=float(np.average(means[healthy], weights=by_step[0][healthy])),
        after=after,
        healthy_steps=(int(distinct[start]), int(distinct[healthy[-1]])),
        last_steps=(int(distinct[lasts[best]]), int(distinct[-1])),
        last_healthy_step=int(distinct[last_healthy]),
        chance=float(chances[best]),
    )


def _stretches(count: int) -> Ints:
    """Returns three rows: where each earlier stretch starts and ends, and where the last one starts."""
    widths = [2**power for power in range(count.bit_length())]
    last_widths = {round(_FEWEST_LAST_STEPS * 2 ** (power / 2)) for power in range(2 * len(widths))}
    bounds = [
        (start, start + width, count - last_width)
        for last_width in sorted(last_widths)
        for width in widths
        for start in range(0, count - last_width - width + 1, max(1, width // 2))
    ]
    return np.array(bounds).T


def _dispersion_of_steps(means: Floats, groups: Floats | Ints) -> float:
    """Returns the dispersion that would explain the usual jump between neighbouring steps.

    A whole step may be off, as in an outage. The median leaves out the few jumps of the fall itself.
    """
    middles = (means[1:] + means[:-1]) / 2
    binomial = middles * (1 - middles) * (1 / groups[1:] + 1 / groups[:-1])
    ratios = np.divide(np.square(np.diff(means)), binomial, out=np.zeros(len(binomial)), where=binomial > 0)
    return float(np.median(ratios)) / _MEDIAN_OF_CHI_SQUARE
