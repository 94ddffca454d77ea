"""Remembers the prompts whose groups keep getting equal rewards, and so teach nothing."""

from collections.abc import Mapping, Sequence

import numpy as np

from rl_core.algorithm.rewards import group_rows
from rl_core.samples.sample import Sample

_MOST_HALVINGS = 3
"""A prompt is still drawn at one in 2 to this power of its turns, however long it has been settled."""
_SEED_LABEL = 2


class SettledPrompts:
    def __init__(self, seed: int, streaks: Mapping[str, int]) -> None:
        self.seed = seed
        self.streaks = dict(streaks)
        """For each settled prompt's id, the number of its latest groups in a row whose rewards were all equal."""

    def skips(self, prompt_id: str, position: int) -> bool:
        """Each group in a streak halves the chance of a draw. The decision follows from the seed and the position."""
        halvings = min(self.streaks.get(prompt_id, 0), _MOST_HALVINGS)
        if not halvings:
            return False
        return bool(np.random.default_rng([self.seed, _SEED_LABEL, position]).random() >= 0.5**halvings)

    def record(self, samples: Sequence[Sample]) -> None:
        """Takes a step's samples. A group with fewer than two real rewards says nothing about its prompt."""
        for rows in group_rows(samples):
            prompt_id = samples[rows[0]].prompt_id
            rewards = [samples[row].reward for row in rows if samples[row].has_reward]
            if len(set(rewards)) > 1:
                self.streaks.pop(prompt_id, None)
            elif len(rewards) > 1:
                self.streaks[prompt_id] = self.streaks.get(prompt_id, 0) + 1
