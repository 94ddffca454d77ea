"""One rollout, held as the very tokens that were sampled. The tool loop and the Gym endpoint both go through it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from rl_core.data.prompts import Prompt
from rl_core.generator.protocol import Generator, Request
from rl_core.model.messages import Message, Reply, Tool
from rl_core.samples.sample import Sample, Turn

if TYPE_CHECKING:
    from rl_core.model.chat import Chat


@dataclass(frozen=True)
class SamplingContext:
    """A generator, and the recipe's settings for sampling from it."""

    generator: Generator
    chat: "Chat"
    context: int
    max_new_tokens: int
    temperature: float


@dataclass(frozen=True)
class Outcome:
    reward: float = math.nan
    flagged: bool = False
    failure: str | None = None


class ContextOverflow(Exception):
    """There is no room for another token. The conversation is truncated, and can still be scored."""


class Conversation:
    def __init__(self, sampler: SamplingContext, prompt: Prompt, seed: int, affinity: int = 0) -> None:
        self.sampler, self.prompt, self.seed, self.affinity = sampler, prompt, seed, affinity
        self.token_ids = list(prompt.token_ids)
        self.messages, self.tools = list(prompt.messages), list(prompt.tools)
        self.turns: list[Turn] = []
        self.logprobs: list[float] = []
        self.truncated = False

    def restart(self, messages: Sequence[Message], tools: Sequence[Tool]) -> None:
        """Takes another opening than the dataset's, as an agent may."""
        assert not self.turns
        self.messages, self.tools = list(messages), list(tools)
        (ids,) = self.sampler.chat.encode([self.sampler.chat.render(messages, tools)])
        self.token_ids = []
        self._append(ids)

    async def reply(self, max_tokens: int | None = None) -> Reply:
        sampler, start = self.sampler, len(self.token_ids)
        limit = min(sampler.max_new_tokens, sampler.context - start, max_tokens or sampler.context)
        seed = derive_seed(self.seed, len(self.turns)) if self.turns else self.seed
        request = Request(tuple(self.token_ids), limit, sampler.temperature, seed, self.affinity)
        completion = await sampler.generator.generate(request)
        reply = sampler.chat.parse(request.prompt, completion.token_ids, has_tools=bool(self.tools))
        self.token_ids += completion.token_ids
        self.logprobs += completion.logprobs
        self.truncated |= completion.finish_reason == "length"
        faults = reply.invalid_tool_call, reply.malformed_thinking
        self.turns.append(
            Turn(start, len(self.token_ids), completion.finish_reason, completion.weight_version, *faults)
        )
        return reply

    def observe(self, messages: Sequence[Message]) -> None:
        """Adds what followed the last reply, such as tool output."""
        self._append(self.sampler.chat.bridge(self.messages, messages, self.tools, self.token_ids[-1]))
        self.messages += [{"role": "assistant", "content": ""}, *messages]

    def to_sample(self, sample_id: str, group_id: str, outcome: Outcome) -> Sample:
        return Sample(
            id=sample_id,
            group_id=group_id,
            token_ids=np.array(self.token_ids, dtype=np.int32),
            turns=tuple(self.turns),
            generation_logprobs=np.array(self.logprobs, dtype=np.float32),
            reward=outcome.reward,
            truncated=self.truncated,
            flagged=outcome.flagged,
            failure=outcome.failure,
            task=self.prompt.task,
            prompt_id=self.prompt.id,
            seed=self.seed,
        )

    def _append(self, ids: list[int]) -> None:
        if len(self.token_ids) + len(ids) >= self.sampler.context:
            self.truncated = True
            raise ContextOverflow
        self.token_ids += ids


def derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1, np.uint64)[0] >> np.uint64(2))
