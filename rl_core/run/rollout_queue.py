"""Queues rollouts by step. Asynchronous training submits later steps while the current one trains."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from rl_core.algorithm.truncation import Truncation
from rl_core.config.recipe import Recipe
from rl_core.envs.conversation import SamplingContext
from rl_core.generator.protocol import Generator
from rl_core.rollout.collector import Collector, OnGroup, Rollouts
from rl_core.rollout.settled import SettledPrompts
from rl_core.run.preflight import PreparedData
from rl_core.samples.sample import Sample
from rl_core.store.checkpoints import Checkpoint, Progress


class RolloutQueue:
    def __init__(
        self,
        recipe: Recipe,
        data: PreparedData,
        generator: Generator,
        checkpoint: Checkpoint | None,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """The first step that it can give is the one after the checkpoint's. `check` may raise to end any wait."""
        progress = checkpoint.progress if checkpoint else Progress()
        streaks = checkpoint.settled_prompts() if checkpoint and recipe.grpo.skip_settled_prompts else {}
        self.settled = SettledPrompts(recipe.grpo.seed, streaks)
        generation = recipe.policy.generation
        context = data.plan.model.context
        max_new_tokens = generation.max_new_tokens or context
        truncation = Truncation.for_training(generation)
        sampler = SamplingContext(
            generator,
            data.plan.chat,
            context,
            max_new_tokens,
            generation.temperature,
            truncation,
            total_steps=data.prompts.total_steps,
        )

        async def make_collector() -> Collector:  # It holds futures, so it must be made on the event loop.
            environments = data.environments.by_name
            return Collector(
                recipe,
                sampler,
                environments,
                data.prompts,
                step=progress.step,
                position=progress.position,
                settled=self.settled,
            )

        self.total_steps = data.prompts.total_steps
        self._grpo = recipe.grpo
        self._data = data
        self._check = check
        self._awaited: Future[Any] | None = None
        self._collector = data.loop.run(make_collector)
        self._submitted: dict[int, tuple[Future[Rollouts], SimpleQueue[dict[int, Sample]]]] = {}

    def take(self, step: int, meanwhile: OnGroup | None = None) -> Rollouts:
        """Submits this step and those that may run ahead of it, and waits for this step's rollouts.

        While it waits, it gives `meanwhile` the groups that have finished since its last call, and in the end the
        rest. If all groups are there before the first call, there is none.
        """
        furthest = step + self._grpo.steps_ahead
        if self._grpo.max_num_steps:
            furthest = min(furthest, self._grpo.max_num_steps)
        for due in range(step, furthest + 1):
            if due not in self._submitted:
                finished: SimpleQueue[dict[int, Sample]] = SimpleQueue()
                collecting = self._data.loop.submit(partial(self._collector.collect, due, finished.put))
                collecting.add_done_callback(partial(_wake, finished))
                self._submitted[due] = collecting, finished
        collecting, finished = self._submitted.pop(step)
        self._awaited = collecting
        if meanwhile:
            self._stream(collecting, finished, meanwhile)
        rollouts = self._wait(collecting)
        if self._grpo.skip_settled_prompts:
            self.settled.record(rollouts.samples)
        return rollouts

    def _stream(self, collecting: Future[Rollouts], finished: SimpleQueue[dict[int, Sample]], work: OnGroup) -> None:
        remaining = self._grpo.samples_per_step
        while remaining and not (collecting.done() and collecting.exception()):
            self._check()
            self._data.loop.monitor.check()
            samples: dict[int, Sample] = {}
            with suppress(Empty):
                samples |= finished.get(timeout=0.5)
                while True:
                    samples |= finished.get_nowait()
            if len(samples) == self._grpo.samples_per_step:
                return
            if samples:
                work(samples)
                remaining -= len(samples)

    def measure_own_gates(self, samples: Sequence[Sample]) -> list[Sample]:
        gates = self._data.environments.gates
        return self._data.loop.run(partial(gates.measure, samples, self._data.plan.chat.replies))

    def validate(self) -> list[Sample]:
        """Generates the validation samples, and waits for them."""
        prompts = self._data.datasets.validation_prompts(self._grpo.max_val_samples)
        return self._wait(self._data.loop.submit(partial(self._collector.validate, prompts)))

    def abandon(self) -> None:
        """Cancels the rollouts that are under way, so that the generator can give its GPUs to the trainer."""
        if self._awaited:
            self._awaited.cancel()
        for collecting, _ in self._submitted.values():
            collecting.cancel()

    def _wait[T](self, future: Future[T]) -> T:
        self._awaited = future
        result = self._data.loop.wait(future, self._check)
        self._awaited = None
        return result


def _wake(finished: SimpleQueue[dict[int, Sample]], _: object) -> None:
    finished.put({})
