"""Runs rollouts concurrently, and collects the samples of a step."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from random import Random

from rl_core.algorithm.reward_errors import settle_reward_errors
from rl_core.algorithm.rewards import select_groups
from rl_core.algorithm.truncation import Truncation
from rl_core.config.recipe import Recipe
from rl_core.data.prompts import Prompt
from rl_core.data.sampler import PromptSampler
from rl_core.envs.conversation import Conversation, Outcome, SamplingContext, derive_seed
from rl_core.envs.protocol import Environment, GroupEnvironment, RolloutFailed, SingleEnvironment, clean_outcomes
from rl_core.errors import BadInput
from rl_core.rollout.settled import SettledPrompts
from rl_core.rollout.source import Draw, OnGroups
from rl_core.samples.sample import MAX_REWARD, Sample, Samples
from rl_core.system.concurrency import gather

# These go into each sample's seed, so that training and validation never share one.
_TRAINING = 0
_VALIDATION = 1
RETRY_PAUSES_SECONDS = (1, 5)
_SKIPPED = "train/prompts/skipped"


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
        settled: SettledPrompts | None = None,
    ) -> None:
        """`step` and `position` say where the run stands. Both are 0 unless it is resumed."""
        self.recipe = recipe
        self.grpo = recipe.grpo
        self.sampler = sampler
        self.environments = environments
        self.prompts = prompts
        self.settled = settled or SettledPrompts(self.grpo.seed, {})
        generation = recipe.policy.generation
        self.validation_sampler = replace(
            sampler,
            temperature=sampler.temperature if generation.val_temperature is None else generation.val_temperature,
            truncation=Truncation.for_validation(generation),
            is_for_training=False,
        )
        self._slots = asyncio.Semaphore(self.grpo.max_concurrent_rollouts)
        self._admission = asyncio.Lock()
        # Several steps may be collected at once, but each takes its prompts from where the step before it ends.
        self._end_positions: dict[int, asyncio.Future[int]] = defaultdict(asyncio.Future)
        self._start = step, position

    async def collect(self, step: int, on_groups: OnGroups | None = None) -> Draw:
        """Generates a step's samples. With dynamic sampling, it draws prompts until the step is full."""
        grpo = self.grpo
        position = await self._start_of(step)
        samples: list[Sample] = []
        skipped = 0
        try:
            for _ in range(grpo.dynamic_sampling_max_gen_batches + 1):
                if not self.prompts.can_draw(position):
                    break
                groups = self._draw(step, position, earlier_groups=len(samples) // grpo.num_generations_per_prompt)
                skipped += groups[-1].number + 1 - position - len(groups)
                position = groups[-1].number + 1
                if not grpo.use_dynamic_sampling:  # There will be no other draw, so the next step can begin.
                    self._end_positions[step].set_result(position)
                samples += await self._roll_out(groups, grpo.num_generations_per_prompt, self.sampler, on_groups)
                selected = select_groups(samples, grpo)
                if sum(not sample.dropped for sample in selected) == grpo.samples_per_step:
                    last = not self.prompts.has_step_after(step, position)
                    return Draw(Samples(selected), position, last, {_SKIPPED: skipped})
            return replace(self._incomplete_step(samples, position), metrics={_SKIPPED: skipped})
        finally:
            if grpo.use_dynamic_sampling:
                self._end_positions[step].set_result(position)

    async def validate(self, prompts: Sequence[Prompt]) -> list[Sample]:
        """Generates validation samples. The seeds are always the same, so a change comes from the weights.

        The groups that an outage has left unscored are tried again.
        """
        groups = [_Group(f"validation-{number}", prompt, _VALIDATION, number) for number, prompt in enumerate(prompts)]
        size = self.grpo.val_num_generations_per_prompt
        samples = {sample.id: sample for sample in await self._roll_out(groups, size, self.validation_sampler)}
        for pause in RETRY_PAUSES_SECONDS:
            unscored = {sample.group_id for sample in samples.values() if sample.had_outage}
            if not unscored:
                break
            await asyncio.sleep(pause)
            repeated = [group for group in groups if group.id in unscored]
            again = await self._roll_out(repeated, size, self.validation_sampler)
            samples |= {sample.id: sample for sample in again if samples[sample.id].had_outage}
        return list(samples.values())

    async def _start_of(self, step: int) -> int:
        """Returns the position at which a step's prompts begin, once the step before it has drawn its own."""
        last_finished, position = self._start
        if step - 1 != last_finished:
            position = await self._end_positions[step - 1]
            del self._end_positions[step - 1]
        return position

    def _draw(self, step: int, position: int, earlier_groups: int) -> list[_Group]:
        drawn = self.prompts.draw(position, self.settled.skips)
        return [
            _Group(f"{step}-{index}", prompt, _TRAINING, number)
            for index, (number, prompt) in enumerate(drawn.items(), earlier_groups)
        ]

    def _incomplete_step(self, samples: Sequence[Sample], position: int) -> Draw:
        """Drops every sample of a step that could not be filled. That is a failure unless the data has run out."""
        selected = select_groups(samples, self.grpo)
        found = sum(not sample.dropped for sample in selected) // self.grpo.num_generations_per_prompt
        error = (
            f"Dynamic sampling found only {found} of {self.grpo.num_prompts_per_step} groups whose rewards differ, in "
            f"{len(samples)} samples. Raise grpo.batch_multiplier or grpo.dynamic_sampling_max_gen_batches, or use "
            "prompts that are neither all solved nor all missed."
        )
        dropped = Samples(replace(sample, dropped=sample.dropped or "incomplete_step") for sample in selected)
        return Draw(dropped, position, last=True, error=error if self.prompts.can_draw(position) else None)

    async def _roll_out(
        self, groups: Sequence[_Group], size: int, sampler: SamplingContext, on_groups: OnGroups | None = None
    ) -> list[Sample]:
        async def roll_out_group(group: _Group) -> list[Sample]:
            samples = []
            for members in batched(enumerate(self._seeds(group, size, sampler)), self.grpo.max_concurrent_rollouts):
                async with self._admission:  # A group starts together, so that it can be one request.
                    for _ in members:
                        await self._slots.acquire()
                samples += await self._roll_out_members(group, dict(members), sampler)
            samples = settle_reward_errors(samples, self.recipe.env)
            if on_groups:
                on_groups(Samples(samples))
            return samples

        by_group = await gather(map(roll_out_group, groups))
        return [sample for samples in by_group for sample in samples]

    def _seeds(self, group: _Group, size: int, sampler: SamplingContext) -> Sequence[int]:
        if sampler.generator.joins_consecutive_seeds:
            first = derive_seed(self.grpo.seed, group.split, group.number, 0)
            return range(first, first + size)
        return [derive_seed(self.grpo.seed, group.split, group.number, member) for member in range(size)]

    async def _roll_out_members(self, group: _Group, seeds: dict[int, int], sampler: SamplingContext) -> list[Sample]:
        """Takes each member's seed by its number in the group, and frees a slot for each."""
        environment = self.environments[group.prompt.environment]
        conversations = [Conversation(sampler, group.prompt, seed, affinity=group.number) for seed in seeds.values()]
        if isinstance(environment, GroupEnvironment):
            try:
                outcomes = await environment.roll_out_group(conversations)
            finally:
                for _ in conversations:
                    self._slots.release()
        else:
            outcomes = await gather(self._roll_out_one(environment, conversation) for conversation in conversations)
        if self.grpo.random_rewards and sampler.is_for_training:
            outcomes = list(map(self._with_random_reward, outcomes, seeds.values()))
        return [
            conversation.to_sample(f"{group.id}-{member}", group.id, outcome)
            for member, conversation, outcome in zip(seeds, conversations, clean_outcomes(outcomes), strict=True)
        ]

    def _with_random_reward(self, outcome: Outcome, seed: int) -> Outcome:
        """Draws the reward where scaling does not clamp it. A sample without a real reward stays as it is."""
        if outcome.failure or not abs(outcome.reward) <= MAX_REWARD:
            return outcome
        scaling = self.grpo.reward_scaling
        draw = partial(Random(seed).uniform, scaling.source_min, scaling.source_max)
        return replace(
            outcome,
            reward=draw(),
            parts={name: None if value is None else draw() for name, value in outcome.parts.items()},
            correct=outcome.is_correct,
            info={**outcome.info, "real_reward": outcome.reward},
        )

    async def _roll_out_one(self, environment: SingleEnvironment, conversation: Conversation) -> Outcome:
        try:
            return await environment.roll_out(conversation)
        except RolloutFailed as error:
            return error.outcome()
        except BadInput as error:  # The chat template may refuse what a tool returned.
            return Outcome(failure=str(error))
        finally:
            self._slots.release()
