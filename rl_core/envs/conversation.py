"""One rollout, held as the very tokens that were sampled. Every environment goes through it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from rl_core.algorithm.truncation import Truncation
from rl_core.chat.messages import PREFILL, Message, Reply, Tool
from rl_core.chat.texts import prompt_of
from rl_core.data.prompts import Prompt
from rl_core.envs.context import Context
from rl_core.envs.context import ContextOverflow as ContextOverflow
from rl_core.generator.protocol import Generator, Request
from rl_core.samples.arrays import join_contexts
from rl_core.samples.images import PlacedImage, moved_images
from rl_core.samples.sample import Sample, Turn

if TYPE_CHECKING:
    from rl_core.chat.template import Chat


@dataclass(frozen=True)
class TrainerState:
    """How far some weights have been trained, for the rewards that ask."""

    step: int = 0
    total_steps: int = 1
    steps_per_epoch: float = 1.0

    @property
    def epoch(self) -> float:
        return self.step / self.steps_per_epoch


@dataclass(frozen=True)
class SamplingContext:
    """A generator, and the recipe's settings for sampling from it."""

    generator: Generator
    chat: "Chat"
    context: int
    """The most tokens that a conversation may have."""
    max_new_tokens: int
    temperature: float
    truncation: Truncation = field(default_factory=Truncation)
    is_for_training: bool = True
    first_state: TrainerState = field(default_factory=TrainerState)
    """The state of the weights that the generator knows as version 0."""

    def state_at(self, version: int) -> TrainerState:
        return replace(self.first_state, step=self.first_state.step + version)

    def request(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        seed: int,
        affinity: int,
        known_inputs: int = 0,
        images: tuple[PlacedImage, ...] = (),
    ) -> Request:
        reports_kept = self.is_for_training and bool(self.truncation)
        return Request(
            tuple(prompt),
            max_tokens,
            self.temperature,
            seed,
            affinity,
            self.truncation,
            reports_kept,
            known_inputs,
            images,
        )


@dataclass(frozen=True)
class Outcome:
    """What an environment says about a finished rollout."""

    reward: float = math.nan
    flagged: bool = False
    failure: str | None = None
    correct: bool | None = None
    """With None, a reward of exactly 1 is correct."""
    parts: Mapping[str, float | None] = field(default_factory=dict)
    info: Mapping[str, Any] = field(default_factory=dict)
    is_correctness_guessed: bool = False
    """Nothing says which of the parts is about correctness, so the first was taken."""
    is_reward_error: bool = False
    """The failure is one of the environment's code on this reply, so the reply may be penalised for it."""
    had_outage: bool = False

    @property
    def is_correct(self) -> bool:
        return self.reward == 1 if self.correct is None else self.correct


class Conversation:
    """A prompt, followed by the model's replies and whatever the environment put between them.

    An environment drives the current context, and `restart` begins another. The endpoint adds to `contexts` itself,
    because an agent may have several going at once.
    """

    def __init__(self, sampler: SamplingContext, prompt: Prompt, seed: int, affinity: int = 0) -> None:
        self.sampler = sampler
        self.prompt = prompt
        self.seed = seed
        self.affinity = affinity
        self.truncated = False
        self.current = Context(sampler, prompt.token_ids, prompt.messages, prompt.tools, prompt.images)
        self.contexts = [self.current]
        messages = self.current.messages
        if messages and messages[-1].get(PREFILL):
            self.current.prefill = sampler.chat.prefill_tokens(messages.pop()["content"], prompt.token_ids)

    @property
    def token_ids(self) -> list[int]:
        return self.current.token_ids

    @property
    def turns(self) -> list[Turn]:
        return self.current.turns

    @property
    def messages(self) -> list[Message]:
        return self.current.messages

    @property
    def tools(self) -> list[Tool]:
        return self.current.tools

    @property
    def turn_count(self) -> int:
        """The number of replies so far, in all contexts."""
        return sum(len(context.turns) for context in self.contexts)

    def all_replies(self) -> str:
        """Returns the text of every reply so far, in all contexts."""
        return "\n".join(text for context in self.contexts for text in context.texts)

    def restart(self, messages: Sequence[Message], tools: Sequence[Tool]) -> None:
        """Replaces the prompt or the whole history. Earlier turns keep their own context."""
        with self._noting_overflow():
            self.current = Context.rendered(self.sampler, messages, tools)
        self.contexts.append(self.current)

    async def reply(self, max_tokens: int | None = None) -> Reply:
        """Samples the model's next turn, and adds it to the conversation. The first reply begins with the prefill."""
        earlier_turns = self.turn_count
        seed = derive_seed(self.seed, earlier_turns) if earlier_turns else self.seed
        reply = await self.current.reply(seed, self.affinity, max_tokens)
        self.truncated |= self.turns[-1].finish_reason == "length"
        return reply

    def observe(self, messages: Sequence[Message]) -> None:
        """Adds what followed the last reply, such as tool output."""
        with self._noting_overflow():
            self.current.observe(messages)

    def start_over(self) -> None:
        """Discards the contexts that the endpoint has added, before an agent runs a second time."""
        self.contexts = [self.current]
        self.truncated = False

    def to_sample(self, sample_id: str, group_id: str, outcome: Outcome) -> Sample:
        """Returns the sample, whose tokens are those of each context that has a turn, one after another."""
        contexts = [context for context in self.contexts if context.turns] or [self.current]
        token_ids: list[int] = []
        logprobs: list[float] = []
        turns: list[Turn] = []
        images: list[PlacedImage] = []
        for context in contexts:
            turns += _moved(context.turns, len(token_ids))
            images += moved_images(context.images, len(token_ids))
            token_ids += context.token_ids
            logprobs += context.logprobs
        lengths = [len(context.token_ids) for context in contexts]
        return Sample(
            id=sample_id,
            group_id=group_id,
            token_ids=np.array(token_ids, dtype=np.int32),
            turns=tuple(turns),
            generation_logprobs=np.array(logprobs, dtype=np.float32),
            reward=outcome.reward,
            truncated=self.truncated,
            flagged=outcome.flagged,
            failure=outcome.failure,
            task=self.prompt.task,
            prompt_id=self.prompt.id,
            seed=self.seed,
            arrays=join_contexts([context.arrays for context in contexts], lengths),
            images=tuple(images),
            environment=self.prompt.environment,
            data_source=self.prompt.data_source,
            stated_correct=outcome.correct,
            reward_parts=outcome.parts,
            reward_info=outcome.info,
            reward_error=outcome.failure if outcome.is_reward_error else None,
            had_outage=outcome.had_outage,
            prompt=prompt_of(token_ids, turns, self.sampler.chat.replies),
            completion=self.all_replies(),
            reference=self.prompt.answer,
            row=self.prompt.row,
            prompt_key=self.prompt.key,
        )

    @contextmanager
    def _noting_overflow(self) -> Iterator[None]:
        try:
            yield
        except ContextOverflow:
            self.truncated = True
            raise


def _moved(turns: Sequence[Turn], start: int) -> Sequence[Turn]:
    """Returns the turns of a context that begins at `start` in its sample."""
    if not start:
        return turns
    return [replace(turn, start=start + turn.start, end=start + turn.end, context_start=start) for turn in turns]


def derive_seed(*parts: int) -> int:
    """Mixes the numbers into a seed of 62 bits, which stays inside a signed 64-bit integer when engines add to it."""
    (state,) = np.random.SeedSequence([len(parts), *parts]).generate_state(1, np.uint64)
    return int(state) >> 2
