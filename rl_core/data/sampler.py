"""The order of a run's prompts. It is a function of the position alone, so a resumed run needs only that number."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import islice
from math import ceil

import numpy as np

from rl_core.config.recipe import Recipe
from rl_core.data.prompts import Prompt, PromptSet
from rl_core.errors import BadInput
from rl_core.samples.sample import Ints

_HALF = Fraction(1, 2)


class PromptSampler:
    def __init__(self, sets: Sequence[PromptSet], recipe: Recipe) -> None:
        grpo = self.grpo = recipe.grpo
        pools = [[part] for part in sets] if sets[0].weight else [list(sets)]
        self._streams = [_Stream(pool, (grpo.seed, n) if recipe.data.shuffle else None) for n, pool in enumerate(pools)]
        self._weights = [Fraction(str(pool[0].weight or 1)) for pool in pools]
        self.epoch = sum(map(len, sets))
        epochs = grpo.max_num_epochs or (None if grpo.max_num_steps else 1)
        self._end = epochs and epochs * self.epoch
        if not self.can_draw(0):
            raise BadInput(
                f"A step takes {grpo.prompts_per_draw} prompts, and the run has only {self._end}. Lower "
                "grpo.num_prompts_per_step, or set grpo.max_num_steps alone to go through the data again."
            )
        by_data = self._end and self._end // grpo.prompts_per_draw
        self.total_steps = min(filter(None, [grpo.max_num_steps, by_data]))
        """With dynamic sampling, the data may run out sooner."""

    def can_draw(self, position: int) -> bool:
        return self._end is None or position + self.grpo.prompts_per_draw <= self._end

    def draw(self, position: int) -> list[Prompt]:
        places = islice(self._interleave(position), self.grpo.prompts_per_draw)
        return [self._streams[stream][number] for stream, number in places]

    def _interleave(self, position: int) -> Iterator[tuple[int, int]]:
        """Prompt k of a stream is due at the time (k + ½) / weight. That keeps every stretch in the right shares."""
        weights = self._weights
        time = max(0, position - len(weights)) / sum(weights, Fraction())
        taken = [ceil(time * weight - _HALF) for weight in weights]
        while True:
            stream = min(range(len(weights)), key=lambda n: (taken[n] + _HALF) / weights[n])
            if sum(taken) >= position:
                yield stream, taken[stream]
            taken[stream] += 1


class _Stream:
    """The rows of some sets without end, in a new order each time through."""

    def __init__(self, sets: Sequence[PromptSet], seed: tuple[int, int] | None) -> None:
        self.sets, self.seed = sets, seed
        self.starts = np.cumsum([0, *map(len, sets)])
        self._order: tuple[int, Ints] | None = None

    def __getitem__(self, position: int) -> Prompt:
        epoch, number = divmod(position, int(self.starts[-1]))
        if self.seed:
            if self._order is None or self._order[0] != epoch:
                self._order = epoch, np.random.default_rng([*self.seed, epoch]).permutation(int(self.starts[-1]))
            number = int(self._order[1][number])
        part = int(np.searchsorted(self.starts, number, side="right")) - 1
        return self.sets[part][number - int(self.starts[part])]
