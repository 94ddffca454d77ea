"""The episodes of the user's own classes: those with `reset` and `step`, and TRL's. Each has its own process."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from rl_core.chat.messages import Message, Reply, Tool, content_text
from rl_core.config.environments import CustomEnv
from rl_core.data.prompts import Prompt
from rl_core.envs.conversation import Conversation, Outcome
from rl_core.envs.forms import Answer, trl_arguments
from rl_core.envs.function import FunctionEnvironment, Score
from rl_core.envs.grading.reply import after_thought
from rl_core.envs.protocol import RolloutFailed
from rl_core.envs.stepped.environment import Episode, as_paragraph, user_turn, with_seed
from rl_core.envs.tools import answer_call, output_of_worker
from rl_core.envs.workers.pool import WorkerClient, WorkerPool
from rl_core.errors import BadInput
from rl_core.system.machine import python_module
from rl_core.system.open_files import connected_rollouts

_OWN_REWARD = "get_reward"


@dataclass
class StepEpisode:
    """Gives `step` each reply's text, and sums the rewards. The last step's info stands for the episode."""

    methods: Collection[str]
    worker: WorkerClient
    outcome: Outcome = field(default_factory=lambda: Outcome(0.0))

    async def reset(self, prompt: Prompt, seed: int) -> str:
        arguments = with_seed(prompt.row, seed)
        observation = await self.worker.call(do="reset", seed=arguments["seed"], arguments=arguments)
        return as_paragraph(content_text(observation))

    async def step(self, reply: Reply) -> list[Message]:
        action = after_thought(reply.graded).strip()
        result = await self.worker.call(do="step", action=action, completion=action)
        score = result["score"]
        score["reward"] += self.outcome.reward
        score["flagged"] |= self.outcome.flagged
        self.outcome = Outcome(**score)
        return [] if result["done"] else user_turn(content_text(result["observation"]))

    async def finish(self, conversation: Conversation | None) -> Outcome:
        if "close" in self.methods:
            await self.worker.call(do="close")
        return self.outcome


@dataclass
class TrlEpisode:
    """Calls the class's methods as tools, and scores with its `get_reward` and the recipe's functions."""

    settings: CustomEnv
    methods: Collection[str]
    tools: Sequence[Tool]
    worker: WorkerClient
    prompt: Prompt = field(init=False)
    transcript: list[Message] = field(default_factory=list)

    async def reset(self, prompt: Prompt, seed: int) -> str:
        self.prompt = prompt
        return content_text(await self.worker.call(do="reset", seed=seed, arguments=prompt.row))

    async def step(self, reply: Reply) -> list[Message]:
        run = partial(output_of_worker, self.worker, shows_errors=True)
        results = [await answer_call(call, self.tools, run) for call in reply.tool_calls]
        self.transcript += [_as_message(reply), *results]
        return results

    async def finish(self, conversation: Conversation | None) -> Outcome:
        scores = {}
        if _OWN_REWARD in self.methods:
            scores[_OWN_REWARD] = Score(**await self.worker.call(do="get_reward"))
        arguments = trl_arguments([_answer(conversation)], self.prompt)
        arguments["completions"] = [[*self.transcript, *_cut_off_reply(conversation)]]
        for index, part in enumerate(self.settings.named_rewards):
            scores[part or "function"] = Score(**await self.worker.call(do="reward", index=index, arguments=arguments))
        if len(scores) == 1 and not self.settings.rewards:
            scores = {"": scores.popitem()[1]}
        settings = self.settings
        parts = FunctionEnvironment({}, settings.weights, settings.correctness, settings.correct_at, group_size=1)
        outcome = parts.combine(scores)
        if isinstance(outcome, RolloutFailed):
            raise outcome
        return outcome


class HostedClass:
    """Starts to import the class of an environment, and opens its episodes once `load` has returned."""

    def __init__(self, key: str, settings: CustomEnv, log: Path) -> None:
        self.settings = settings
        host = [*python_module("rl_core.envs.stepped.host"), *settings.named_rewards.values()]
        self.pool = WorkerPool(key, str(settings.stepped or settings.trl), settings, log, host=host)
        self.tools: list[Tool] = []
        self._episode: Callable[[WorkerClient], Episode]
        self._connections = asyncio.Semaphore(connected_rollouts())

    async def load(self) -> str:
        """Waits for the import, checks the class's methods, and returns the hash of its code."""
        description = await self.pool.describe()
        methods = description["methods"]
        key = self.pool.key
        if self.settings.stepped:
            if not {"reset", "step"}.issubset(methods):
                raise BadInput(f"{key}.stepped needs the methods reset and step. A class for TRL goes in {key}.trl.")
            self._episode = partial(StepEpisode, methods)
        else:
            if "reset" not in methods:
                raise BadInput(f"{key}.trl needs a method reset.")
            if _OWN_REWARD not in methods and not self.settings.named_rewards:
                raise BadInput(f"{key} has no reward. Give the class a method get_reward, or set {key}.function.")
            self.tools = await self._list_tools()
            self._episode = partial(TrlEpisode, self.settings, methods, self.tools)
        return str(description["hash"])

    @asynccontextmanager
    async def open_episode(self) -> AsyncIterator[Episode]:
        async with self._connections, self.pool.worker() as worker:
            yield self._episode(worker)

    def close(self) -> None:
        self.pool.close()

    async def _list_tools(self) -> list[Tool]:
        try:
            async with self.pool.worker() as worker:
                return list(await worker.call(do="list_tools"))
        except RolloutFailed as error:
            raise BadInput(f"{self.pool.key}: the class's methods cannot be described as tools. {error}") from None


def _as_message(reply: Reply) -> Message:
    calls = [{"type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in reply.tool_calls]
    return {"role": "assistant", "content": reply.content} | ({"tool_calls": calls} if calls else {})


def _answer(conversation: Conversation | None) -> Answer:
    """Returns what TRL's functions get of a rollout beside its messages: all tokens after the prompt, and the step."""
    if conversation is None:
        return Answer("", "", "")
    first = conversation.turns[0]
    state = conversation.sampler.state_at(first.weight_version)
    return Answer("", "", "", conversation.token_ids[first.start :], state)


def _cut_off_reply(conversation: Conversation | None) -> list[Message]:
    """Returns the last reply if it ran out of tokens, because no step has seen it."""
    if conversation is None or conversation.turns[-1].finish_reason != "length":
        return []
    ids = conversation.token_ids[conversation.turns[-1].start :]
    return [{"role": "assistant", "content": conversation.sampler.chat.tokenizer.decode(ids, skip_special_tokens=True)}]
