"""Decides the order of a run's prompts.

The order is a function of the position alone, which is the number of prompts drawn so far. So a resumed run needs
only that number.
"""

from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from math import ceil, inf

import numpy as np

from rl_core.config.recipe import Recipe
from rl_core.data.prompts import Prompt, PromptSet
from rl_core.errors import BadInput
from rl_core.samples.sample import Ints

_HALF = Fraction(1, 2)


class PromptSampler:
    """Draws each step's prompts. Sets with weights are mixed in those shares, and sets without are read as one."""

    def __init__(self, sets: Sequence[PromptSet], recipe: Recipe) -> None:
        course = recipe.course
        self.course = course
        self.per_draw = recipe.prompts_per_draw
        sets_by_stream = [[prompt_set] for prompt_set in sets] if sets[0].weight else [list(sets)]
        self._streams: list[_PromptStream] = []
        self._weights: list[Fraction] = []
        for index, stream_sets in enumerate(sets_by_stream):
            seed = (course.seed, index) if recipe.data.shuffle else None
            self._streams.append(_PromptStream(stream_sets, seed))
            self._weights.append(Fraction(str(stream_sets[0].weight or 1)))

        self.epoch = sum(map(len, sets))
        """The number of prompts in an epoch."""
        self._end: int | None
        """The position at which the data runs out, or None if only the number of steps is limited."""
        if course.max_num_epochs:
            self._end = course.max_num_epochs * self.epoch
        elif course.max_num_steps:
            self._end = None
        else:
            self._end = self.epoch
        if not self.can_draw(0):
            size_key = "grpo.num_prompts_per_step" if recipe.generates else "policy.train_global_batch_size"
            raise BadInput(
                f"A step takes {self.per_draw} prompts, and the run has only {self._end}. Lower {size_key}, or set "
                f"{course.key}.max_num_steps alone to go through the data again."
            )

        step_limits = []
        if course.max_num_steps:
            step_limits.append(course.max_num_steps)
        if self._end:
            step_limits.append(self._end // self.per_draw)
        self.total_steps = min(step_limits)
        """The number of steps in the run. With dynamic sampling or skipped prompts, the data may run out sooner."""

    def begin_after(self, step: int) -> None:
        """Counts the steps that a branch's parent trained on other data."""
        self.total_steps = min(self.total_steps + step, self.course.max_num_steps or self.total_steps + step)

    def remaining(self, used: int) -> float:
        """Returns how many prompts the data has left once steps have taken `used` of them. It may be infinite."""
        return inf if self._end is None else self._end - used

    def can_draw(self, used: int) -> bool:
        return self.remaining(used) >= self.per_draw

    def has_step_after(self, step: int, used: int) -> bool:
        limit = self.course.max_num_steps
        return (limit is None or step < limit) and self.can_draw(used)

    def at(self, position: int) -> Prompt:
        stream, stream_position = next(self._interleave(position))
        return self._streams[stream][stream_position]

    def draw(
        self,
        position: int,
        skips: Callable[[str, int], bool] = lambda *_: False,
        *,
        count: int | None = None,
        reserve: int = 0,
    ) -> dict[int, Prompt]:
        """Returns `count` prompts from `position` on, by their positions. With None, it returns a step's draw.

        `skips` takes a prompt's id and position. It is not asked once the data has only enough left to fill the draw
        and to give `reserve` more prompts afterwards.
        """
        count = self.per_draw if count is None else count
        drawn: dict[int, Prompt] = {}
        for at, (stream, stream_position) in enumerate(self._interleave(position), position):
            if len(drawn) == count:
                break
            prompt = self._streams[stream][stream_position]
            has_spare = self.remaining(at) > count - len(drawn) + reserve
            if not (has_spare and skips(prompt.id, at)):
                drawn[at] = prompt
        return drawn

    def _interleave(self, position: int) -> Iterator[tuple[int, int]]:
        """Yields, for each prompt from `position` on, the index of its stream and its position in that stream.

        Prompt k of a stream is due at the time (k + ½) / weight, and the prompt that is due first comes next. That
        keeps the streams in the right shares over any range of positions.
        """
        weights = self._weights
        # Start at a time shortly before `position`, so that the run need not be replayed from its beginning.
        start_time = max(0, position - len(weights)) / sum(weights, Fraction())
        taken = [ceil(start_time * weight - _HALF) for weight in weights]
        while True:
            due_times = [(count + _HALF) / weight for count, weight in zip(taken, weights, strict=True)]
            stream = due_times.index(min(due_times))
            if sum(taken) >= position:
                yield stream, taken[stream]
            taken[stream] += 1


class _PromptStream:
    """Repeats the prompts of some sets without end. With a seed, it shuffles them anew for each epoch."""

    def __init__(self, sets: Sequence[PromptSet], seed: tuple[int, int] | None) -> None:
        self.sets = sets
        self.seed = seed
        self.set_starts = np.cumsum([0, *map(len, sets)])
        self.size = int(self.set_starts[-1])
        self._shuffled_epoch: int | None = None
        self._permutation: Ints = np.arange(0)

    def __getitem__(self, position: int) -> Prompt:
        epoch, index = divmod(position, self.size)
        if self.seed:
            if epoch != self._shuffled_epoch:
                self._permutation = np.random.default_rng([*self.seed, epoch]).permutation(self.size)
                self._shuffled_epoch = epoch
            index = int(self._permutation[index])
        set_index = int(np.searchsorted(self.set_starts, index, side="right")) - 1
        index_in_set = index - int(self.set_starts[set_index])
        return self.sets[set_index][index_in_set]
