"""Queues rollouts by step. Asynchronous training submits later steps while the current one trains."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from queue import Empty, SimpleQueue
from types import MappingProxyType
from typing import Any

from rl_core.algorithm.metrics import prefixed
from rl_core.cluster.event_loop import EventLoop
from rl_core.data.prepare import Datasets
from rl_core.rollout.collector import Collector
from rl_core.rollout.source import Draw, OnGroups
from rl_core.samples.sample import Sample, Samples
from rl_core.store.checkpoints import Progress


@dataclass(frozen=True)
class _SubmittedStep:
    draw: Future[Draw]
    finished_groups: SimpleQueue[Samples]


class RolloutQueue:
    """The `SampleSource` whose samples the generator makes."""

    def __init__(self, collector: Collector, datasets: Datasets, loop: EventLoop, check: Callable[[], None]) -> None:
        """The collector runs on `loop`. `check` may raise to end any wait."""
        self._collector = collector
        self._grpo = collector.grpo
        self._datasets = datasets
        self._loop = loop
        self._check = check
        self._awaited: Future[Any] | None = None
        self._submitted: dict[int, _SubmittedStep] = {}

    def has_step_after(self, progress: Progress) -> bool:
        return self._collector.prompts.has_step_after(progress.step, progress.position)

    def draw(self, step: int, on_groups: OnGroups | None) -> Draw:
        """Submits this step and those that may run ahead of it, and waits for this step's rollouts."""
        self._submit_from(step)
        submitted = self._submitted.pop(step)
        self._awaited = submitted.draw
        if on_groups:
            self._stream(submitted, on_groups)
        draw = self._wait(submitted.draw)

        metrics = prefixed("train/generator", self._collector.sampler.generator.take_metrics())
        settled = self._collector.settled
        if self._grpo.skip_settled_prompts:
            settled.record(draw.samples, self._collector.recipe)
            metrics |= draw.metrics | {"train/prompts/settled": len(settled.streaks)}
        state = MappingProxyType(dict(settled.streaks))  # Prefect would walk through a dict, prompt by prompt.
        return replace(draw, metrics=metrics, state=state)

    def validate(self) -> Samples:
        prompts = self._datasets.validation_prompts(self._grpo.max_val_samples)
        return Samples(self._wait(self._loop.submit(partial(self._collector.validate, prompts))))

    def abandon(self) -> None:
        if self._awaited:
            self._awaited.cancel()
        for submitted in self._submitted.values():
            submitted.draw.cancel()

    def _submit_from(self, step: int) -> None:
        furthest = step + self._grpo.steps_ahead
        if self._grpo.max_num_steps:
            furthest = min(furthest, self._grpo.max_num_steps)
        for due in range(step, furthest + 1):
            if due not in self._submitted:
                self._submitted[due] = self._submit(due)

    def _submit(self, step: int) -> _SubmittedStep:
        finished_groups: SimpleQueue[Samples] = SimpleQueue()
        draw = self._loop.submit(partial(self._collector.collect, step, finished_groups.put))
        draw.add_done_callback(lambda _: finished_groups.put(Samples([])))  # This wakes `_stream`.
        return _SubmittedStep(draw, finished_groups)

    def _stream(self, submitted: _SubmittedStep, on_groups: OnGroups) -> None:
        """Hands on the groups that have finished since the last call, for as long as others still generate."""
        while not submitted.draw.done():
            self._check()
            self._loop.monitor.check()
            samples: list[Sample] = []
            with suppress(Empty):
                samples += submitted.finished_groups.get(timeout=0.5)
                while True:
                    samples += submitted.finished_groups.get_nowait()
            if samples:
                on_groups(Samples(samples))

    def _wait[T](self, future: Future[T]) -> T:
        self._awaited = future
        result = self._loop.wait(future, self._check)
        self._awaited = None
        return result
