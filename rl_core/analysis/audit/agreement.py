"""Says how often a policy agrees on a wrong answer by itself, as judged by the run's own prompts.

The model has two stages. A prompt has its own chance of a wrong reply, from a beta distribution. Its wrong replies then
fall on some number of answers, with shares from a symmetric Dirichlet distribution. So a run whose policy is often sure
and wrong expects agreement. The parameters are averaged over a grid, so that a few prompts give no sure answer.
"""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
from scipy.special import betaln, gammaln, softmax

_RIGHT, _WRONG = (axis.ravel() for axis in np.meshgrid(*2 * [np.geomspace(0.02, 50, 30)]))
_OPTIONS, _EVENNESS = (
    axis.ravel() for axis in np.meshgrid([1, 2, 3, 4, 6, 9, 14, 25, 50, 200, 10_000], np.geomspace(0.02, 2000, 30))
)
_SHARE = _EVENNESS / _OPTIONS


class Agreement:
    def __init__(self, outcomes: Iterable[tuple[int, int]], splits: Iterable[tuple[int, ...]]) -> None:
        """Takes each prompt's numbers of replies and of wrong ones, and for some how often each wrong answer came."""
        by_outcome = [count * _log_chance(*outcome, _WRONG, _RIGHT) for outcome, count in Counter(outcomes).items()]
        by_split = [count * _log_chance_of_split(split) for split, count in Counter(splits).items()]
        self._difficulty = softmax(sum(by_outcome, np.zeros(len(_WRONG))))
        self._scatter = softmax(sum(by_split, np.zeros(len(_SHARE))))
        self.chance = cache(self._chance)

    def _chance(self, replies: int, agreeing: int) -> float:
        """Returns the chance that `agreeing` or more of a prompt's replies, over half, give one wrong answer."""
        total = 0.0
        for wrong in range(agreeing, replies + 1):
            others = np.maximum(_EVENNESS - _SHARE, 1e-9)
            one_answer = sum(np.exp(_log_chance(wrong, same, _SHARE, others)) for same in range(agreeing, wrong + 1))
            so_many_wrong = np.exp(_log_chance(replies, wrong, _WRONG, _RIGHT))
            total += (self._difficulty @ so_many_wrong) * (self._scatter @ (_OPTIONS * one_answer))
        return float(total)


def _log_chance(trials: int, hits: int, first: Any, second: Any) -> Any:
    """The beta-binomial distribution."""
    ways = gammaln(trials + 1) - gammaln(hits + 1) - gammaln(trials - hits + 1)
    return ways + betaln(hits + first, trials - hits + second) - betaln(first, second)


def _log_chance_of_split(split: tuple[int, ...]) -> Any:
    """The Dirichlet-multinomial distribution of unnamed answers, without the terms that no parameter changes."""
    ways = gammaln(_OPTIONS + 1) - gammaln(np.maximum(_OPTIONS - len(split) + 1, 0))  # -inf with too few options
    each = sum(gammaln(_SHARE + count) - gammaln(_SHARE) for count in split)
    return ways + each + gammaln(_EVENNESS) - gammaln(_EVENNESS + sum(split))
