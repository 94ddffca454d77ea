"""Passes finished groups from the event loop to the flow's thread, and measures the wait for the last of them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched
from queue import Empty, SimpleQueue
from time import perf_counter

from rl_core.algorithm.metrics import Metrics
from rl_core.samples.sample import Samples

_TAIL_SHARE = 1 / 4
"""The tail of a step's generation is the wait for this share of its groups that finish last."""
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Arrival:
    """The samples of one group, and the moment at which it finished."""

    samples: Samples
    time: float

    @property
    def group_id(self) -> str:
        return self.samples[0].group_id


class Arrivals:
    def __init__(self) -> None:
        self._queue: SimpleQueue[Arrival | None] = SimpleQueue()

    def put(self, group: Samples) -> None:
        self._queue.put(Arrival(group, perf_counter()))

    def wake(self, *_: object) -> None:
        """Ends a wait in `take`. It can be a future's callback."""
        self._queue.put(None)

    def take(self, *, wait: bool) -> list[Arrival]:
        """Returns the groups that have finished since the last call. With `wait`, it waits a moment for the first."""
        taken = []
        with suppress(Empty):
            taken.append(self._queue.get(block=wait, timeout=_POLL_SECONDS))
            while True:
                taken.append(self._queue.get_nowait())
        return [arrival for arrival in taken if arrival]


def samples_in(arrivals: Sequence[Arrival]) -> Samples:
    return Samples(sample for arrival in arrivals for sample in arrival.samples)


def wait_metrics(arrivals: Sequence[Arrival], began: float, groups_per_draw: int, *, streamed: bool) -> Metrics:
    """Says how much of the wait that ends now was for the last groups, and how much for a streamed pass after them.

    Dynamic sampling may draw several times in a row, and each of its draws has a tail.
    """
    times = sorted(max(arrival.time, began) for arrival in arrivals)
    tail = 0.0
    for draw in batched(times, groups_per_draw):
        before_tail = max(1, int(len(draw) * (1 - _TAIL_SHARE)))
        tail += draw[-1] - draw[before_tail - 1]
    metrics = {"timing/train/generation_tail": tail}
    if streamed and times:
        metrics["timing/train/streaming_overrun"] = perf_counter() - times[-1]
    return metrics
