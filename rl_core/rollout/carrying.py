"""Runs more groups than a step needs. The step takes the first that finish, and the others go on."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial

from rl_core.algorithm.rewards import select_groups
from rl_core.cluster.event_loop import EventLoop
from rl_core.data.prepare import Datasets
from rl_core.rollout.arrivals import Arrival, Arrivals, samples_in
from rl_core.rollout.collector import SKIPPED, Collector, Place
from rl_core.rollout.queue import RolloutQueue
from rl_core.rollout.source import Draw, OnGroups
from rl_core.samples.sample import Sample


@dataclass(frozen=True)
class _OpenGroup:
    """A group that has started, and that no step has taken."""

    position: int
    deadline: int
    """The last step that may take it."""


@dataclass
class _Step:
    """A step while it fills."""

    number: int
    taken: list[Arrival] = field(default_factory=list)
    dropped: list[Arrival] = field(default_factory=list)
    positions: dict[str, int] = field(default_factory=dict)
    """The position of the prompt of each group that was taken or dropped, by the group's id."""
    started: int = 0
    skipped: int = 0
    overdue: int = 0
    """The number of groups that it took before others that had finished sooner."""


class CarryingQueue(RolloutQueue):
    """Each group that starts goes into exactly one step, and is at most `carry_over_max_age` steps old by then."""

    def __init__(self, collector: Collector, datasets: Datasets, loop: EventLoop, check: Callable[[], None]) -> None:
        super().__init__(collector, datasets, loop, check)
        self._size = self._grpo.num_prompts_per_step
        self._place = collector.start
        self._open: dict[str, _OpenGroup] = {}
        self._deadlines = Counter[int]()
        """The number of open groups with each deadline, from the earliest to the latest."""
        self._finished: list[Arrival] = []
        """The open groups that have finished, in that order."""
        self._arrivals = Arrivals()
        self._rollouts: list[Future[list[Sample]]] = []

    def _collect(self, step: int, on_groups: OnGroups | None) -> tuple[Draw, Sequence[Arrival]]:
        filling = _Step(step)
        self._fill(filling, on_groups)
        in_order = sorted([*filling.taken, *filling.dropped], key=lambda group: filling.positions[group.group_id])
        if not self._collector.prompts.has_step_after(step, self._end.used):
            in_order += self._take_the_rest()
        metrics: dict[str, float] = {
            SKIPPED: filling.skipped,
            "train/prompts/carried": len(self._open),
            "train/prompts/overdue": filling.overdue,
        }
        return self._collector.finish_step(step, samples_in(in_order), self._end, metrics), filling.taken

    @property
    def _end(self) -> Place:
        """The place from which a resume would go on."""
        unfinished = [group.position for group in self._open.values()]
        return replace(self._place, waiting=(*unfinished, *self._place.waiting))

    def _fill(self, step: _Step, on_groups: OnGroups | None) -> None:
        """Takes groups until the step is full, or until dynamic sampling may start no more and none is left."""
        self._raise_errors()
        self._start_groups(step)
        self._finished += self._arrivals.take(wait=False)
        while True:
            taken = self._take_finished(step)
            if len(step.taken) == self._size:
                return
            self._start_groups(step)
            if not self._open:
                return
            if taken and on_groups:
                on_groups(samples_in(taken))
            self._wait()

    def _start_groups(self, step: _Step) -> None:
        """Starts the groups that are missing, but none that the run's steps or its data would leave over."""
        grpo = self._grpo
        held = len(step.taken) + len(self._open)
        wanted = self._size + grpo.carry_over_groups
        if grpo.max_num_steps:
            wanted = min(wanted, (grpo.max_num_steps - step.number + 1) * self._size)
        available = held + self._collector.prompts.remaining(self._place.used)
        if available < wanted + self._size:
            wanted = min(wanted, int(available) // self._size * self._size)
        most_starts = grpo.carry_over_groups + self._size * (1 + grpo.dynamic_sampling_max_gen_batches)
        count = min(wanted - held, most_starts - step.started)
        if count <= 0:
            return

        to_whole_steps = -(held + count) % self._size
        drawn = self._collector.draw(
            step.number, self._place, count, earlier_groups=step.started, reserve=to_whole_steps
        )
        self._place = drawn.end
        step.started += count
        step.skipped += drawn.skipped
        deadline = step.number + grpo.carry_over_max_age
        self._open |= {group.id: _OpenGroup(group.number, deadline) for group in drawn.groups}
        self._deadlines[deadline] += count
        rollouts = self._submit(partial(self._collector.roll_out, drawn.groups, self._arrivals.put))
        rollouts.add_done_callback(self._arrivals.wake)
        self._rollouts.append(rollouts)

    def _take_finished(self, step: _Step) -> list[Arrival]:
        """Moves finished groups into the step, as far as it has room. Returns those that it will train on."""
        if self._grpo.use_dynamic_sampling:
            self._drop_groups_without_variance(step)
        earlier = len(step.taken)
        passed_over: list[Arrival] = []
        for group in self._finished:
            if self._has_room_for(group, step):
                step.taken.append(group)
                step.overdue += bool(passed_over)
                self._close(group, step)
            else:
                passed_over.append(group)
        self._finished = passed_over
        return step.taken[earlier:]

    def _drop_groups_without_variance(self, step: _Step) -> None:
        varied = []
        for group in self._finished:
            if select_groups(group.samples, self._grpo)[0].dropped:
                step.dropped.append(group)
                self._close(group, step)
            else:
                varied.append(group)
        self._finished = varied

    def _has_room_for(self, group: Arrival, step: _Step) -> bool:
        """Tells whether the step can take this group, and still leave room for every other before its deadline."""
        room = self._size - len(step.taken) - 1
        own_deadline = self._open[group.group_id].deadline
        due = 0
        for deadline, count in self._deadlines.items():
            due += count - (deadline == own_deadline)
            if due > room + (deadline - step.number) * self._size:
                return False
        return room >= 0

    def _close(self, group: Arrival, step: _Step) -> None:
        closed = self._open.pop(group.group_id)
        step.positions[group.group_id] = closed.position
        self._deadlines -= Counter([closed.deadline])

    def _take_the_rest(self) -> list[Arrival]:
        """Waits for the groups that no step will take. There are some only if dynamic sampling has used up the data."""
        while len(self._finished) < len(self._open):
            self._wait()
        rest = self._finished
        self._finished = []
        self._open.clear()
        self._deadlines.clear()
        return rest

    def _wait(self) -> None:
        """Waits a moment for more groups to finish."""
        self._raise_errors()
        self._finished += self._wait_for_groups(self._arrivals)

    def _raise_errors(self) -> None:
        """Forgets the rollouts that have ended, and raises the error of any that failed."""
        for rollouts in [rollouts for rollouts in self._rollouts if rollouts.done()]:
            self._rollouts.remove(rollouts)
            rollouts.result()
