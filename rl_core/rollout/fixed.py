"""Gives each step its own groups. Asynchronous training submits later steps while the current one trains."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from rl_core.cluster.event_loop import EventLoop
from rl_core.data.prepare import Datasets
from rl_core.rollout.arrivals import Arrival, Arrivals, samples_in
from rl_core.rollout.collector import Collector
from rl_core.rollout.queue import RolloutQueue
from rl_core.rollout.source import Draw, OnGroups


@dataclass(frozen=True)
class _SubmittedStep:
    draw: Future[Draw]
    arrivals: Arrivals


class FixedQueue(RolloutQueue):
    """A group belongs to a step before it starts, and the step waits for all of its groups."""

    def __init__(self, collector: Collector, datasets: Datasets, loop: EventLoop, check: Callable[[], None]) -> None:
        super().__init__(collector, datasets, loop, check)
        self._submitted: dict[int, _SubmittedStep] = {}

    def _collect(self, step: int, on_groups: OnGroups | None) -> tuple[Draw, Sequence[Arrival]]:
        self._submit_from(step)
        submitted = self._submitted.pop(step)
        arrived: list[Arrival] = []
        while on_groups and not submitted.draw.done():
            if finished := self._wait_for_groups(submitted.arrivals):
                arrived += finished
                on_groups(samples_in(finished))
        draw = self._loop.wait(submitted.draw, self._check)
        return draw, arrived + submitted.arrivals.take(wait=False)

    def _submit_from(self, step: int) -> None:
        """Submits this step, and those that may run ahead of it."""
        furthest = step + self._grpo.steps_ahead
        if self._grpo.max_num_steps:
            furthest = min(furthest, self._grpo.max_num_steps)
        for due in range(step, furthest + 1):
            if due not in self._submitted:
                arrivals = Arrivals()
                draw = self._submit(partial(self._collector.collect, due, arrivals.put))
                draw.add_done_callback(arrivals.wake)
                self._submitted[due] = _SubmittedStep(draw, arrivals)
