"""Runs rollouts concurrently, and collects the samples of a step."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from random import Random

from rl_core.algorithm.metrics import Metrics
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
SKIPPED = "train/prompts/skipped"


@dataclass(frozen=True)
class Group:
    """A prompt, and what identifies the samples that are generated from it."""

    id: str
    prompt: Prompt
    split: int
    number: int
    """The prompt's place in the order of its split."""


@dataclass(frozen=True)
class Place:
    """Where a run stands in the order of its prompts."""

    position: int
    waiting: tuple[int, ...] = ()
    """Earlier positions whose groups a checkpoint lists as unfinished. They are drawn first."""

    @property
    def used(self) -> int:
        return self.position - len(self.waiting)


@dataclass(frozen=True)
class Drawn:
    groups: list[Group]
    end: Place
    skipped: int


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
        unfinished: tuple[int, ...] = (),
        settled: SettledPrompts | None = None,
    ) -> None:
        """`step`, `position` and `unfinished` say where the run stands. They are 0 and empty unless it is resumed."""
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
        self._ends: dict[int, asyncio.Future[Place]] = defaultdict(asyncio.Future)
        self._first_step = step + 1
        self.start = Place(position, unfinished)

    async def collect(self, step: int, on_groups: OnGroups | None = None) -> Draw:
        """Generates a step's samples. With dynamic sampling, it draws prompts until the step is full."""
        grpo = self.grpo
        place = await self._start_of(step)
        samples: list[Sample] = []
        skipped = 0
        try:
            for attempt in range(grpo.dynamic_sampling_max_gen_batches + 1):
                if not self.prompts.can_draw(place.used):
                    break
                drawn = self.draw(step, place, grpo.prompts_per_draw, earlier_groups=attempt * grpo.prompts_per_draw)
                skipped += drawn.skipped
                place = drawn.end
                if not grpo.use_dynamic_sampling:  # There will be no other draw, so the next step can begin.
                    self._ends[step].set_result(place)
                samples += await self.roll_out(drawn.groups, on_groups)
                if sum(not sample.dropped for sample in select_groups(samples, grpo)) == grpo.samples_per_step:
                    break
            return self.finish_step(step, samples, place, {SKIPPED: skipped})
        finally:
            if grpo.use_dynamic_sampling:
                self._ends[step].set_result(place)

    def draw(self, step: int, place: Place, count: int, *, earlier_groups: int, reserve: int = 0) -> Drawn:
        """Returns the next `count` groups. No prompt is skipped unless the data has `reserve` more after them."""
        again = {position: self.prompts.at(position) for position in place.waiting[:count]}
        new = self.prompts.draw(place.position, self.settled.skips, count=count - len(again), reserve=reserve)
        groups = [
            Group(f"{step}-{index}", prompt, _TRAINING, number)
            for index, (number, prompt) in enumerate((again | new).items(), earlier_groups)
        ]
        end = Place(max(new) + 1 if new else place.position, place.waiting[count:])
        return Drawn(groups, end, skipped=end.position - place.position - len(new))

    async def roll_out(self, groups: Sequence[Group], on_groups: OnGroups | None) -> list[Sample]:
        """Generates the training samples of the groups, and gives each group to `on_groups` as it finishes."""
        return await self._roll_out_groups(groups, self.grpo.num_generations_per_prompt, self.sampler, on_groups)

    def finish_step(self, step: int, samples: Sequence[Sample], end: Place, metrics: Metrics) -> Draw:
        """Makes a step of the samples. One that is not full drops them all, and fails unless the data has run out."""
        grpo = self.grpo
        selected = select_groups(samples, grpo)
        last = not self.prompts.has_step_after(step, end.used)
        draw = Draw(Samples(selected), end.position, last, metrics, unfinished=end.waiting)
        found = sum(not sample.dropped for sample in selected) // grpo.num_generations_per_prompt
        if found == grpo.num_prompts_per_step:
            return draw
        remedies = "grpo.dynamic_sampling_max_gen_batches"
        if not grpo.carry_over_groups:
            remedies = f"grpo.batch_multiplier or {remedies}"
        error = (
            f"Dynamic sampling found only {found} of {grpo.num_prompts_per_step} groups whose rewards differ, in "
            f"{len(samples)} samples. Raise {remedies}, or use prompts that are neither all solved nor all missed."
        )
        dropped = Samples(replace(sample, dropped=sample.dropped or "incomplete_step") for sample in selected)
        return replace(draw, samples=dropped, last=True, error=error if self.prompts.can_draw(end.used) else None)

    async def validate(self, prompts: Sequence[Prompt]) -> list[Sample]:
        """Generates validation samples. The seeds are always the same, so a change comes from the weights.

        The groups that an outage has left unscored are tried again.
        """
        groups = [Group(f"validation-{number}", prompt, _VALIDATION, number) for number, prompt in enumerate(prompts)]
        size = self.grpo.val_num_generations_per_prompt
        samples = {sample.id: sample for sample in await self._roll_out_groups(groups, size, self.validation_sampler)}
        for pause in RETRY_PAUSES_SECONDS:
            unscored = {sample.group_id for sample in samples.values() if sample.had_outage}
            if not unscored:
                break
            await asyncio.sleep(pause)
            repeated = [group for group in groups if group.id in unscored]
            again = await self._roll_out_groups(repeated, size, self.validation_sampler)
            samples |= {sample.id: sample for sample in again if samples[sample.id].had_outage}
        return list(samples.values())

    async def _start_of(self, step: int) -> Place:
        """Returns the place at which a step's prompts begin, once the step before it has drawn its own."""
        if step == self._first_step:
            return self.start
        place = await self._ends[step - 1]
        del self._ends[step - 1]
        return place

    async def _roll_out_groups(
        self, groups: Sequence[Group], size: int, sampler: SamplingContext, on_groups: OnGroups | None = None
    ) -> list[Sample]:
        async def roll_out_group(group: Group) -> list[Sample]:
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

    def _seeds(self, group: Group, size: int, sampler: SamplingContext) -> Sequence[int]:
        if sampler.generator.joins_consecutive_seeds:
            first = derive_seed(self.grpo.seed, group.split, group.number, 0)
            return range(first, first + size)
        return [derive_seed(self.grpo.seed, group.split, group.number, member) for member in range(size)]

    async def _roll_out_members(self, group: Group, seeds: dict[int, int], sampler: SamplingContext) -> list[Sample]:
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
