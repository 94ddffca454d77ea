"""The source of samples that the generator makes. A subclass decides which groups belong to which step."""

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

from rl_core.algorithm.metrics import prefixed
from rl_core.cluster.event_loop import EventLoop
from rl_core.data.prepare import Datasets
from rl_core.rollout.arrivals import Arrival, Arrivals, wait_metrics
from rl_core.rollout.collector import SKIPPED, Collector
from rl_core.rollout.source import Draw, OnGroups
from rl_core.samples.sample import Samples
from rl_core.store.checkpoints import Progress


class RolloutQueue(ABC):
    """A `SampleSource`. Its methods run on the flow's thread, and its rollouts on the event loop."""

    def __init__(self, collector: Collector, datasets: Datasets, loop: EventLoop, check: Callable[[], None]) -> None:
        """`check` is called while a method waits for rollouts, and may raise to end the wait."""
        self._collector = collector
        self._grpo = collector.grpo
        self._datasets = datasets
        self._loop = loop
        self._check = check
        self._under_way: set[Future[Any]] = set()

    def has_step_after(self, progress: Progress) -> bool:
        return self._collector.prompts.has_step_after(progress.step, progress.used)

    def draw(self, step: int, on_groups: OnGroups | None) -> Draw:
        began = time.perf_counter()
        draw, arrivals = self._collect(step, on_groups)
        metrics = draw.metrics | wait_metrics(arrivals, began, self._grpo.prompts_per_draw, streamed=bool(on_groups))
        metrics |= prefixed("train/generator", self._collector.sampler.generator.take_metrics())

        settled = self._collector.settled
        if self._grpo.skip_settled_prompts:
            settled.record(draw.samples, self._collector.recipe)
            metrics["train/prompts/settled"] = len(settled.streaks)
        else:
            del metrics[SKIPPED]
        state = MappingProxyType(dict(settled.streaks))  # Prefect would walk through a dict, prompt by prompt.
        return replace(draw, metrics=metrics, state=state)

    def validate(self) -> Samples:
        prompts = self._datasets.validation_prompts(self._grpo.max_val_samples)
        return Samples(self._loop.wait(self._submit(partial(self._collector.validate, prompts)), self._check))

    def abandon(self) -> None:
        for future in list(self._under_way):
            future.cancel()

    @abstractmethod
    def _collect(self, step: int, on_groups: OnGroups | None) -> tuple[Draw, Sequence[Arrival]]:
        """Waits for a step. Returns it, and the arrivals of the groups that filled it."""

    def _submit[T](self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        future = self._loop.submit(work)
        self._under_way.add(future)
        future.add_done_callback(self._under_way.discard)
        return future

    def _wait_for_groups(self, arrivals: Arrivals) -> list[Arrival]:
        """Returns the groups that have finished. After a moment it returns even if there are none."""
        self._check()
        self._loop.monitor.check()
        return arrivals.take(wait=True)
