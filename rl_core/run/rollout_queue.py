"""Queues rollouts by step. Asynchronous training submits later steps while the current one trains."""

from concurrent.futures import Future
from functools import partial

from rl_core.algorithm.truncation import Truncation
from rl_core.config.recipe import Recipe
from rl_core.envs.conversation import SamplingContext
from rl_core.generator.protocol import Generator
from rl_core.rollout.collector import Collector, Rollouts
from rl_core.run.preflight import PreparedData
from rl_core.samples.sample import Sample
from rl_core.store.checkpoints import Progress


class RolloutQueue:
    def __init__(self, recipe: Recipe, data: PreparedData, generator: Generator, progress: Progress) -> None:
        """The first step that it can give is the one after `progress`."""
        generation = recipe.policy.generation
        context = data.plan.model.context
        max_new_tokens = generation.max_new_tokens or context
        truncation = Truncation.for_training(generation)
        sampler = SamplingContext(
            generator, data.plan.chat, context, max_new_tokens, generation.temperature, truncation
        )

        async def make_collector() -> Collector:  # It holds futures, so it must be made on the event loop.
            environments = data.environments.by_name
            return Collector(
                recipe, sampler, environments, data.prompts, step=progress.step, position=progress.position
            )

        self.total_steps = data.prompts.total_steps
        self._grpo = recipe.grpo
        self._data = data
        self._collector = data.loop.run(make_collector)
        self._submitted: dict[int, Future[Rollouts]] = {}

    def take(self, step: int) -> Rollouts:
        """Submits this step and those that may run ahead of it, and waits for this step's rollouts."""
        furthest = step + self._grpo.steps_ahead
        if self._grpo.max_num_steps:
            furthest = min(furthest, self._grpo.max_num_steps)
        for due in range(step, furthest + 1):
            if due not in self._submitted:
                self._submitted[due] = self._data.loop.submit(partial(self._collector.collect, due))
        return self._data.loop.wait(self._submitted.pop(step))

    def validate(self) -> list[Sample]:
        """Generates the validation samples, and waits for them."""
        prompts = self._data.datasets.validation_prompts(self._grpo.max_val_samples)
        return self._data.loop.run(partial(self._collector.validate, prompts))
