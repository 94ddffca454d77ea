"""One rollout, held as the very tokens that were sampled. The tool loop and the Gym endpoint both go through it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from rl_core.algorithm.truncation import Truncation
from rl_core.chat.messages import PREFILL, Message, Reply, Tool, ToolCall
from rl_core.data.prompts import Prompt
from rl_core.errors import BadInput
from rl_core.generator.protocol import Completion, Generator, Request
from rl_core.samples.arrays import TokenArrays, append_turn, join_contexts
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
        self, prompt: Sequence[int], max_tokens: int, seed: int, affinity: int, known_inputs: int = 0
    ) -> Request:
        reports_kept = self.is_for_training and bool(self.truncation)
        return Request(
            tuple(prompt), max_tokens, self.temperature, seed, affinity, self.truncation, reports_kept, known_inputs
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


class ContextOverflow(Exception):
    """There is no room for another token. The conversation is truncated, and can still be scored."""


@dataclass(frozen=True)
class _Context:
    """Tokens that the model saw as one sequence, and the turns that it generated among them."""

    token_ids: list[int]
    turns: list[Turn]
    arrays: TokenArrays


class Conversation:
    """A prompt, followed by the model's replies and whatever the environment put between them.

    `token_ids`, `turns` and `arrays` are those of the current context. `restart` begins another.
    """

    def __init__(self, sampler: SamplingContext, prompt: Prompt, seed: int, affinity: int = 0) -> None:
        self.sampler = sampler
        self.prompt = prompt
        self.seed = seed
        self.affinity = affinity
        self.token_ids = list(prompt.token_ids)
        self.messages = list(prompt.messages)
        self.prefill: list[int] = []
        """The start of the first reply, if the prompt supplies it. These tokens are not sampled, so not trained on."""
        if self.messages and self.messages[-1].get(PREFILL):
            self.prefill = sampler.chat.prefill_tokens(self.messages.pop()["content"], prompt.token_ids)
        self.tools = list(prompt.tools)
        self.turns: list[Turn] = []
        self.logprobs: list[float] = []
        self.arrays: TokenArrays = {}
        self.truncated = False
        self._last_calls: Sequence[ToolCall] = ()
        self._earlier: list[_Context] = []

    @property
    def turn_count(self) -> int:
        """The number of replies so far, in all contexts."""
        return len(self.turns) + sum(len(context.turns) for context in self._earlier)

    def restart(self, messages: Sequence[Message], tools: Sequence[Tool]) -> None:
        """Replaces the prompt or the whole history, as a Gym agent may. Earlier turns keep their own context."""
        if self.turns:
            self._earlier.append(_Context(self.token_ids, self.turns, self.arrays))
            self.turns = []
            self.arrays = {}
        self.messages = list(messages)
        self.prefill = []
        self.tools = list(tools)
        chat = self.sampler.chat
        if tools and chat.call_problem:
            raise BadInput(chat.call_problem)
        (ids,) = chat.encode([chat.render(messages, tools)])
        self.token_ids = []
        self._append(ids)

    async def reply(self, max_tokens: int | None = None) -> Reply:
        """Samples the model's next turn, and adds it to the conversation. The first reply begins with the prefill."""
        sampler = self.sampler
        room = sampler.context - len(self.token_ids)
        limit = min(sampler.max_new_tokens, room, max_tokens or room)
        seed = derive_seed(self.seed, self.turn_count) if self.turn_count else self.seed
        known_inputs = self.turns[-1].end - 1 if self.turns else 0
        request = sampler.request(self.token_ids, limit, seed, self.affinity, known_inputs)
        completion = await sampler.generator.generate(request)
        prefill = [] if self.turns else self.prefill
        before_reply = request.prompt[: len(request.prompt) - len(prefill)]
        reply = sampler.chat.replies.parse(before_reply, [*prefill, *completion.token_ids], self.tools)
        self._last_calls = reply.tool_calls
        self._add_turn(completion, reply)
        return reply

    def observe(self, messages: Sequence[Message]) -> None:
        """Adds what followed the last reply, such as tool output."""
        chat = self.sampler.chat
        calls = self._last_calls
        self._append(chat.tokens_between_replies(self.messages, calls, messages, self.tools, self.token_ids[-1]))
        self.messages += [chat.stand_in(calls), *messages]

    def to_sample(self, sample_id: str, group_id: str, outcome: Outcome) -> Sample:
        current = _Context(self.token_ids, self.turns, self.arrays)
        whole = _join([*self._earlier, current] if self.turns else self._earlier) if self._earlier else current
        return Sample(
            id=sample_id,
            group_id=group_id,
            token_ids=np.array(whole.token_ids, dtype=np.int32),
            turns=tuple(whole.turns),
            generation_logprobs=np.array(self.logprobs, dtype=np.float32),
            reward=outcome.reward,
            truncated=self.truncated,
            flagged=outcome.flagged,
            failure=outcome.failure,
            task=self.prompt.task,
            prompt_id=self.prompt.id,
            seed=self.seed,
            arrays=whole.arrays,
            environment=self.prompt.environment,
            data_source=self.prompt.data_source,
            stated_correct=outcome.correct,
            reward_parts=outcome.parts,
            reward_info=outcome.info,
            reward_error=outcome.failure if outcome.is_reward_error else None,
            had_outage=outcome.had_outage,
            row=self.prompt.row,
            prompt_key=self.prompt.key,
        )

    def _add_turn(self, completion: Completion, reply: Reply) -> None:
        start = len(self.token_ids)
        self.token_ids += completion.token_ids
        self.logprobs += completion.logprobs
        self.arrays = append_turn(self.arrays, completion.arrays)
        self.truncated |= completion.finish_reason == "length"
        turn = Turn(
            start=start,
            end=len(self.token_ids),
            finish_reason=completion.finish_reason,
            weight_version=completion.weight_version,
            invalid_tool_call=reply.invalid_tool_call,
            malformed_thinking=reply.malformed_thinking,
        )
        self.turns.append(turn)

    def _append(self, ids: list[int]) -> None:
        if len(self.token_ids) + len(ids) >= self.sampler.context:
            self.truncated = True
            raise ContextOverflow
        self.token_ids += ids


def _join(contexts: Sequence[_Context]) -> _Context:
    token_ids: list[int] = []
    turns = []
    for context in contexts:
        start = len(token_ids)
        for turn in context.turns:
            turns.append(replace(turn, start=start + turn.start, end=start + turn.end, context_start=start))
        token_ids += context.token_ids
    lengths = [len(context.token_ids) for context in contexts]
    return _Context(token_ids, turns, join_contexts([context.arrays for context in contexts], lengths))


def derive_seed(*parts: int) -> int:
    """Mixes the numbers into a seed of 62 bits, which stays inside a signed 64-bit integer when engines add to it."""
    (state,) = np.random.SeedSequence([len(parts), *parts]).generate_state(1, np.uint64)
    return int(state) >> 2
