"""Has the user's program or function run each rollout, and grades its answer with the environment's rewards."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from rl_core.config.user_code import Agent
from rl_core.data.prompts import Prompt
from rl_core.envs.agents.inputs import agent_environment, row_for_agent
from rl_core.envs.agents.runners import (
    PROGRAM_HOST,
    AgentCrashed,
    Assignment,
    FunctionRunner,
    ProgramRunner,
    Runner,
    check_program,
)
from rl_core.envs.conversation import Conversation, Outcome, derive_seed
from rl_core.envs.endpoint.rollout import require_turns
from rl_core.envs.endpoint.server import Endpoint
from rl_core.envs.forms import Answer
from rl_core.envs.function import FunctionEnvironment
from rl_core.envs.protocol import RolloutFailed, discounting_replies
from rl_core.envs.workers.calls import FunctionCalls, WorkerLost
from rl_core.envs.workers.pool import WorkerPool
from rl_core.errors import BadInput
from rl_core.system.concurrency import gather
from rl_core.system.open_files import connected_rollouts

_PROGRAMS_AT_ONCE = 64
KEPT_ANSWER_CHARACTERS = 2000


class Agents(Protocol):
    """An environment whose rollouts an agent runs. The preflight tries these."""

    code_version: str

    async def roll_out_group(self, conversations: Sequence[Conversation]) -> list[Outcome]: ...

    async def act(self, conversation: Conversation) -> object:
        """Has the agent run one rollout, or raises `RolloutFailed`."""


class AgentEnvironment:
    def __init__(
        self, runner: Runner, endpoint: Endpoint, rewards: FunctionEnvironment, settings: Agent, code_version: str
    ) -> None:
        self.runner = runner
        self.endpoint = endpoint
        self.rewards = rewards
        self.settings = settings
        self.code_version = code_version
        most = connected_rollouts()
        wanted = settings.max_concurrent or (_PROGRAMS_AT_ONCE if settings.command else most)
        self._running = asyncio.Semaphore(min(wanted, most))

    async def roll_out_group(self, conversations: Sequence[Conversation]) -> list[Outcome]:
        results = await gather(map(self._answer, conversations))
        answers = [result for result in results if isinstance(result, Answer)]
        scores = iter(await self.rewards.score(answers, conversations[0].prompt) if answers else [])
        return [_outcome(result, next(scores)) if isinstance(result, Answer) else result for result in results]

    async def score_answer(self, prompt: Prompt, answer: str) -> Outcome:
        return await self.rewards.score_answer(prompt, answer)

    async def act(self, conversation: Conversation) -> str:
        """Returns the agent's answer."""
        async with self._running:
            try:
                return await self._run(conversation, alone=False)
            except WorkerLost:  # Each of that worker's rollouts runs again by itself, so only the one at fault fails.
                conversation.start_over()
                return await self._run(conversation, alone=True)

    async def _run(self, conversation: Conversation, *, alone: bool) -> str:
        row = row_for_agent(conversation.prompt, self.settings.shown_columns)
        seed = derive_seed(conversation.seed, 1)
        try:
            async with self.endpoint.expecting(conversation) as rollout:
                assignment = Assignment(row, self.endpoint.variables(rollout), seed, conversation.all_replies)
                with discounting_replies(conversation):
                    answer = await self.runner.run(assignment, alone=alone)
        except AgentCrashed as error:
            if not (rollout.overflowed or conversation.turn_count):  # No reply can be to blame.
                raise RolloutFailed(str(error), error.blame) from None
            if not rollout.overflowed:
                raise
            answer = error.output  # Few agents expect a full context. The rollout is scored as it stands.
        require_turns(conversation, "at OPENAI_BASE_URL or ANTHROPIC_BASE_URL with the key that it was given")
        return answer

    async def _answer(self, conversation: Conversation) -> Answer | Outcome:
        """Returns the answer to grade, or the outcome of a rollout that failed."""
        try:
            text = await self.act(conversation)
        except RolloutFailed as error:
            return error.outcome()
        turns = [(context.token_ids, turn) for context in conversation.contexts for turn in context.turns]
        ids = [token for tokens, turn in turns for token in tokens[turn.start : turn.end]]
        version = min(turn.weight_version for _, turn in turns)
        return Answer(text, text, text, ids, conversation.sampler.state_at(version))


def _outcome(answer: Answer, score: Outcome | RolloutFailed) -> Outcome:
    """Adds the answer to a score, because the sample's tokens need not show it."""
    outcome = score.outcome() if isinstance(score, RolloutFailed) else score
    return replace(outcome, info={"agent_answer": answer.text[-KEPT_ANSWER_CHARACTERS:], **outcome.info})


@asynccontextmanager
async def start_agent(
    name: str, settings: Agent, rewards: FunctionEnvironment, logs: Path
) -> AsyncIterator[AgentEnvironment]:
    """Serves the policy, and keeps the process from which each rollout's is forked, while the block runs."""
    key = f"env.{name}.agent"
    log = logs / f"env-{name.replace('/', '_')}-agent.log"
    async with AsyncExitStack() as stack:
        endpoint = await stack.enter_async_context(Endpoint().serving())
        # A client that is made at import gets an error from the endpoint, and never reaches a hosted model.
        environment = agent_environment(key, settings) | endpoint.variables(None)
        pool = WorkerPool(key, settings.function or PROGRAM_HOST, settings, log, environment=environment)
        stack.enter_context(closing(pool))
        description = await pool.describe()
        if description["tools"] is not None:
            raise BadInput(f"{key}.function takes a function, and not a class.")
        runner: Runner
        if settings.command:
            runner = ProgramRunner(pool, settings, log.with_suffix(""))
            code_version = check_program(key, settings, environment)
        else:
            shared = stack.enter_context(closing(FunctionCalls(pool, settings.num_workers, at_once=None)))
            runner = FunctionRunner(pool, shared if description["signature"]["is_async"] else None)
            code_version = description["hash"]
        yield AgentEnvironment(runner, endpoint, rewards, settings, code_version)
