"""Rollouts by step: submitted now, waited for later. That gap is all there is to asynchronous training."""

from collections.abc import Iterable
from concurrent.futures import Future
from functools import partial

from rl_core.envs.conversation import SamplingContext
from rl_core.rollout.collector import Collector, Rollouts
from rl_core.run.engines import Engines
from rl_core.run.preflight import Preflight
from rl_core.samples.sample import Sample
from rl_core.store.checkpoints import Progress


class RolloutQueue:
    def __init__(self, engines: Engines, checked: Preflight, start: Progress) -> None:
        recipe, model, generation = engines.recipe, engines.plan.model, engines.recipe.policy.generation
        limit = generation.max_new_tokens or model.context
        sampler = SamplingContext(engines.generator, engines.plan.chat, model.context, limit, generation.temperature)

        async def collector() -> Collector:
            return Collector(
                recipe, sampler, checked.environments.by_name, checked.prompts, step=start.step, position=start.position
            )

        self.engines, self.loop, self.checked = engines, engines.loop, checked
        self._collector = self.loop.run(collector)
        self._submitted: dict[int, Future[Rollouts]] = {}
        self._last_step = recipe.grpo.max_num_steps

    def submit(self, steps: Iterable[int]) -> None:
        for step in steps:
            if step not in self._submitted and step <= (self._last_step or step):
                self._submitted[step] = self.loop.submit(partial(self._collector.collect, step))

    def take(self, step: int) -> Rollouts:
        return self.loop.wait(self._submitted.pop(step))

    def validate(self) -> list[Sample]:
        prompts = self.checked.datasets.validation_prompts(self.engines.recipe.grpo.max_val_samples)
        return self.loop.run(partial(self._collector.validate, prompts))
