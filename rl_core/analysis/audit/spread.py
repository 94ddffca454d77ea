"""Tests whether something became more common between the start of a run and its end."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rl_core.analysis.audit.noise import Tally, chance_of_gap, means_by, numbered
from rl_core.samples.sample import Flags, Floats, Ints

_PARTS_OF_RUN = (8, 4, 2)
"""The first eighth of the steps is compared with the last eighth, and so on. Short stretches find a sudden change."""


@dataclass(frozen=True)
class Rise:
    before: float
    after: float
    early_steps: tuple[int, int]
    late_steps: tuple[int, int]
    chance: float
    """It allows for the number of stretches that were compared."""

    def evidence(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "chance"}


class Timeline:
    """Knows the step and the group of some samples, and compares their values between early and late steps."""

    def __init__(self, steps: Ints, groups: Ints) -> None:
        self._groups = numbered(groups)
        self._steps = np.rint(means_by(steps, self._groups)).astype(int)
        distinct = np.unique(steps).tolist()
        half = len(distinct) // 2
        widths = sorted({min(math.ceil(len(distinct) / parts), half) for parts in _PARTS_OF_RUN} - {0})
        self._stretches = [((distinct[0], distinct[width - 1]), (distinct[-width], distinct[-1])) for width in widths]

    def rises(self, values: Floats | Flags | Ints) -> Iterator[Rise]:
        """Yields a comparison for each pair of stretches, the shortest first."""
        means = means_by(values, self._groups)
        shares = (means - values.min()) / (float(values.max()) - float(values.min()) or 1)
        for early_steps, late_steps in self._stretches:
            early = self._steps <= early_steps[1]
            late = self._steps >= late_steps[0]
            chance = chance_of_gap(Tally.of(shares[early]), Tally.of(shares[late])) * len(self._stretches)
            yield Rise(float(means[early].mean()), float(means[late].mean()), early_steps, late_steps, float(chance))
