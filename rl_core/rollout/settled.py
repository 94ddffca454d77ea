"""Remembers the prompts whose groups keep having no advantage, and so teach nothing."""

from collections.abc import Mapping, Sequence

import numpy as np

from rl_core.algorithm.advantages import groups_with_advantage
from rl_core.algorithm.rewards import group_rows
from rl_core.config.recipe import Algorithm
from rl_core.samples.sample import Sample

_MOST_HALVINGS = 3
"""A prompt is still drawn at one in 2 to this power of its turns, however long it has been settled."""
_SEED_LABEL = 2


class SettledPrompts:
    def __init__(self, seed: int, streaks: Mapping[str, int]) -> None:
        self.seed = seed
        self.streaks = dict(streaks)
        """For each settled prompt's id, the number of its latest groups in a row that had no advantage."""

    def skips(self, prompt_id: str, position: int) -> bool:
        """Each group in a streak halves the chance of a draw. The decision follows from the seed and the position."""
        halvings = min(self.streaks.get(prompt_id, 0), _MOST_HALVINGS)
        if not halvings:
            return False
        return bool(np.random.default_rng([self.seed, _SEED_LABEL, position]).random() >= 0.5**halvings)

    def record(self, samples: Sequence[Sample], config: Algorithm) -> None:
        """Takes a step's samples. A group with fewer than two real rewards says nothing about its prompt."""
        for rows, has_advantage in zip(group_rows(samples), groups_with_advantage(samples, config), strict=True):
            prompt_id = samples[rows[0]].prompt_id
            if has_advantage:
                self.streaks.pop(prompt_id, None)
            elif sum(samples[row].has_reward for row in rows) > 1:
                self.streaks[prompt_id] = self.streaks.get(prompt_id, 0) + 1
