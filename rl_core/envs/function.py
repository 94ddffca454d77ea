"""Runs rollouts of one turn, and scores them with a reward function: the user's own, or a built-in one."""

import asyncio

from rl_core.data.prompts import Prompt
from rl_core.envs.conversation import Conversation, Outcome
from rl_core.envs.workers import WorkerPool


class FunctionEnvironment:
    """Scores a single reply with a reward function, in at most `count` worker processes at once."""

    def __init__(self, workers: WorkerPool, count: int, *, built_in: bool) -> None:
        self.workers = workers
        self.built_in = built_in
        self._slots = asyncio.Semaphore(count)

    async def roll_out(self, conversation: Conversation) -> Outcome:
        reply = await conversation.reply()
        completion = reply.graded if self.built_in else reply.text
        return await self._score(completion, conversation.prompt)

    async def score_answer(self, prompt: Prompt, answer: str) -> float:
        completion = f"\\boxed{{{answer}}}" if self.built_in else answer
        outcome = await self._score(completion, prompt)
        return outcome.reward

    async def _score(self, completion: str, prompt: Prompt) -> Outcome:
        row = {"expected_answer": prompt.accepted_answers} if self.built_in else prompt.row
        async with self._slots, self.workers.worker(reuse=True) as worker:
            result = await worker.call(do="score", completion=completion, row=row)
            return Outcome(**result)
