"""Runs rollouts concurrently, and collects the samples of a step."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rl_core.algorithm.rewards import select_groups
from rl_core.algorithm.truncation import Truncation
from rl_core.config.recipe import Recipe
from rl_core.config.secrets import scrub
from rl_core.data.prompts import Prompt
from rl_core.data.sampler import PromptSampler
from rl_core.envs.conversation import Conversation, Outcome, SamplingContext, derive_seed
from rl_core.envs.protocol import Environment, RolloutFailed
from rl_core.errors import BadInput
from rl_core.samples.sample import Sample, Samples

# These go into each sample's seed, so that training and validation never share one.
_TRAINING = 0
_VALIDATION = 1
_LONGEST_FAILURE = 2000


@dataclass(frozen=True)
class Rollouts:
    """All that was generated for one step."""

    samples: Samples
    position: int
    """How many prompts the run has drawn, this step's included."""
    last: bool
    """The run has no step after this one."""
    dynamic_sampling_error: str | None = None
    """Says that dynamic sampling could not fill the step. The run fails once these samples are in the ledger."""


@dataclass(frozen=True)
class _Group:
    """A prompt, and what identifies the samples that are generated from it."""

    id: str
    prompt: Prompt
    split: int
    number: int
    """The prompt's place in the order of its split."""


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
        """`step` and `position` say where the run stands. Both are 0 unless it is resumed."""
        self.grpo = recipe.grpo
        self.sampler = sampler
        self.environments = environments
        self.prompts = prompts
        generation = recipe.policy.generation
        self.validation_sampler = replace(
            sampler,
            temperature=sampler.temperature if generation.val_temperature is None else generation.val_temperature,
            truncation=Truncation.for_validation(generation),
            is_for_training=False,
        )
        self._slots = asyncio.Semaphore(self.grpo.max_concurrent_rollouts)
        # Several steps may be collected at once, but each takes its prompts from where the step before it ends.
        self._end_positions: dict[int, asyncio.Future[int]] = defaultdict(asyncio.Future)
        self._end_positions[step].set_result(position)

    async def collect(self, step: int) -> Rollouts:
        """Generates a step's samples. With dynamic sampling, it draws prompts until the step is full."""
        grpo = self.grpo
        position = await self._end_positions[step - 1]
        del self._end_positions[step - 1]
        samples: list[Sample] = []
        try:
            for _ in range(grpo.dynamic_sampling_max_gen_batches + 1):
                if not self.prompts.can_draw(position):
                    break
                groups = self._draw(step, position, earlier_groups=len(samples) // grpo.num_generations_per_prompt)
                position += grpo.prompts_per_draw
                if not grpo.use_dynamic_sampling:  # There will be no other draw, so the next step can begin.
                    self._end_positions[step].set_result(position)
                samples += await self._roll_out(groups, grpo.num_generations_per_prompt, self.sampler)
                selected = select_groups(samples, grpo)
                if sum(not sample.dropped for sample in selected) == grpo.samples_per_step:
                    last = step == grpo.max_num_steps or not self.prompts.can_draw(position)
                    return Rollouts(Samples(selected), position, last)
            return self._incomplete_step(samples, position)
        finally:
            if grpo.use_dynamic_sampling:
                self._end_positions[step].set_result(position)

    async def validate(self, prompts: Sequence[Prompt]) -> list[Sample]:
        """Generates validation samples. The seeds are always the same, so a change comes from the weights."""
        groups = [_Group(f"validation-{number}", prompt, _VALIDATION, number) for number, prompt in enumerate(prompts)]
        return await self._roll_out(groups, self.grpo.val_num_generations_per_prompt, self.validation_sampler)

    def _draw(self, step: int, position: int, earlier_groups: int) -> list[_Group]:
        return [
            _Group(f"{step}-{earlier_groups + offset}", prompt, _TRAINING, position + offset)
            for offset, prompt in enumerate(self.prompts.draw(position))
        ]

    def _incomplete_step(self, samples: Sequence[Sample], position: int) -> Rollouts:
        """Drops every sample of a step that could not be filled. That is a failure unless the data has run out."""
        selected = select_groups(samples, self.grpo)
        found = sum(not sample.dropped for sample in selected) // self.grpo.num_generations_per_prompt
        dynamic_sampling_error = (
            f"Dynamic sampling found only {found} of {self.grpo.num_prompts_per_step} groups whose rewards differ, in "
            f"{len(samples)} samples. Raise grpo.batch_multiplier or grpo.dynamic_sampling_max_gen_batches, or use "
            "prompts that are neither all solved nor all missed."
        )
        dropped = Samples(replace(sample, dropped=sample.dropped or "incomplete_step") for sample in selected)
        return Rollouts(
            dropped,
            position,
            last=True,
            dynamic_sampling_error=dynamic_sampling_error if self.prompts.can_draw(position) else None,
        )

    async def _roll_out(self, groups: Sequence[_Group], group_size: int, sampler: SamplingContext) -> list[Sample]:
        tasks = [
            asyncio.create_task(self._roll_out_one(group, member, sampler))
            for group in groups
            for member in range(group_size)
        ]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _roll_out_one(self, group: _Group, member: int, sampler: SamplingContext) -> Sample:
        async with self._slots:
            seed = derive_seed(self.grpo.seed, group.split, group.number, member)
            conversation = Conversation(sampler, group.prompt, seed, affinity=group.number)
            try:
                outcome = await self.environments[group.prompt.environment].roll_out(conversation)
            except (RolloutFailed, BadInput) as error:  # The chat template may refuse what a tool returned.
                cause = scrub(str(error))[:_LONGEST_FAILURE]
                outcome = Outcome(failure=cause.encode(errors="replace").decode())
            return conversation.to_sample(f"{group.id}-{member}", group.id, outcome)
