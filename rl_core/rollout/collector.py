"""Runs rollouts concurrently, and gathers a step's worth."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rl_core.algorithm.rewards import select_groups
from rl_core.config.recipe import Recipe
from rl_core.config.secrets import scrub
from rl_core.data.prompts import Prompt
from rl_core.data.sampler import PromptSampler
from rl_core.envs.conversation import Conversation, Outcome, SamplingContext, derive_seed
from rl_core.envs.protocol import Environment, RolloutFailed
from rl_core.errors import BadInput
from rl_core.samples.sample import Sample

_TRAINING, _VALIDATION = 0, 1


@dataclass(frozen=True)
class Rollouts:
    samples: Sequence[Sample]
    position: int
    """How many prompts the run has drawn, this step's included."""
    last: bool
    shortfall: str | None = None
    """Why the run must fail, once these samples are in the ledger."""


class Collector:
    def __init__(
        self,
        recipe: Recipe,
        sampler: SamplingContext,
        environments: Mapping[str, Environment],
        prompts: PromptSampler,
        *,
        step: int,
        position: int,
    ) -> None:
        """`step` and `position` are where the run stands: 0 and 0, unless it is resumed."""
        self.grpo, self.sampler, self.environments, self.prompts = recipe.grpo, sampler, environments, prompts
        temperature = recipe.policy.generation.val_temperature
        self.validation_sampler = sampler if temperature is None else replace(sampler, temperature=temperature)
        self._slots = asyncio.Semaphore(self.grpo.max_concurrent_rollouts)
        # Steps may be collected at the same time, but each takes its prompts from where the one before ends.
        self._ends: dict[int, asyncio.Future[int]] = defaultdict(asyncio.Future)
        self._ends[step].set_result(position)

    async def collect(self, step: int) -> Rollouts:
        grpo, position = self.grpo, await self._ends[step - 1]
        del self._ends[step - 1]
        samples: list[Sample] = []
        try:
            for _ in range(grpo.dynamic_sampling_max_gen_batches + 1):
                if not self.prompts.can_draw(position):
                    break
                start, position = position, position + grpo.prompts_per_draw
                if not grpo.use_dynamic_sampling:
                    self._ends[step].set_result(position)
                groups = {
                    f"{step}-{len(samples) // grpo.num_generations_per_prompt + offset}": (start + offset, prompt)
                    for offset, prompt in enumerate(self.prompts.draw(start))
                }
                samples += await self._roll_out(groups, grpo.num_generations_per_prompt, self.sampler, _TRAINING)
                selected = select_groups(samples, grpo)
                if sum(not sample.dropped for sample in selected) == grpo.samples_per_step:
                    return Rollouts(
                        selected, position, step == grpo.max_num_steps or not self.prompts.can_draw(position)
                    )
            return self._short_step(samples, position)
        finally:
            if grpo.use_dynamic_sampling:
                self._ends[step].set_result(position)

    async def validate(self, prompts: Sequence[Prompt]) -> list[Sample]:
        """Every validation uses the same seeds, so that a change in accuracy comes from the weights."""
        groups = {f"validation-{number}": (number, prompt) for number, prompt in enumerate(prompts)}
        return await self._roll_out(
            groups, self.grpo.val_num_generations_per_prompt, self.validation_sampler, _VALIDATION
        )

    def _short_step(self, samples: Sequence[Sample], position: int) -> Rollouts:
        selected = select_groups(samples, self.grpo)
        found = sum(not sample.dropped for sample in selected) // self.grpo.num_generations_per_prompt
        shortfall = (
            f"Dynamic sampling found only {found} of {self.grpo.num_prompts_per_step} groups whose rewards differ, in "
            f"{len(samples)} samples. Raise grpo.batch_multiplier or grpo.dynamic_sampling_max_gen_batches, or use "
            "prompts that are neither all solved nor all missed."
        )
        dropped = [replace(sample, dropped=sample.dropped or "incomplete_step") for sample in selected]
        return Rollouts(dropped, position, last=True, shortfall=shortfall if self.prompts.can_draw(position) else None)

    async def _roll_out(
        self, groups: Mapping[str, tuple[int, Prompt]], size: int, sampler: SamplingContext, split: int
    ) -> list[Sample]:
        async def one(group: str, number: int, prompt: Prompt, member: int) -> Sample:
            async with self._slots:
                conversation = Conversation(sampler, prompt, derive_seed(self.grpo.seed, split, number, member), number)
                try:
                    outcome = await self.environments[prompt.environment].roll_out(conversation)
                except (RolloutFailed, BadInput) as error:  # the template may refuse what a tool returned
                    outcome = Outcome(failure=scrub(str(error))[:2000].encode(errors="replace").decode())
                return conversation.to_sample(f"{group}-{member}", group, outcome)

        tasks = [
            asyncio.create_task(one(name, *group, member)) for name, group in groups.items() for member in range(size)
        ]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
