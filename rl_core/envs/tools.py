"""Runs rollouts of several turns, with tools and a reward from the user's own class."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from rl_core.chat.messages import Message, Tool, ToolCall, content_text
from rl_core.config.secrets import hide_known
from rl_core.data.prompts import Prompt
from rl_core.envs.conversation import ContextOverflow, Conversation, Outcome, derive_seed
from rl_core.envs.protocol import CodeFailed, RolloutFailed, clean_cause, discounting_replies
from rl_core.envs.workers.pool import WorkerClient, WorkerPool
from rl_core.system.open_files import connected_rollouts


class ToolEnvironment:
    """Runs the policy's tool calls. Each rollout has its own instance of the user's class, in its own process."""

    def __init__(self, workers: WorkerPool, tools: Sequence[Tool], max_turns: int, shows_errors: bool) -> None:
        """With `shows_errors`, the model is told what a tool has raised, and the rollout goes on."""
        self.workers = workers
        self.shows_errors = shows_errors
        self.max_turns = max_turns
        self.tools = tools
        self._connections = asyncio.Semaphore(connected_rollouts())

    async def roll_out(self, conversation: Conversation) -> Outcome:
        """Alternates replies and tool results, then scores the last reply.

        The rollout ends when a reply calls no tool, or when the turns or the tokens run out.
        """
        reply = await conversation.reply()
        seed = derive_seed(conversation.seed, 0)  # no turn is sampled with this one
        async with self._connections, self.workers.worker() as worker:
            try:
                await worker.call(do="begin", row=conversation.prompt.row, seed=seed)
            except CodeFailed as error:  # The class has seen nothing of the reply yet.
                raise RolloutFailed(str(error), error.blame) from None
            run = partial(output_of_worker, worker, shows_errors=self.shows_errors)
            with discounting_replies(conversation), suppress(ContextOverflow):
                while reply.tool_calls and not conversation.truncated:
                    results = [await answer_call(call, self.tools, run) for call in reply.tool_calls]
                    if len(conversation.turns) == self.max_turns:
                        break
                    conversation.observe(results)
                    reply = await conversation.reply()
            with discounting_replies(conversation):
                result = await worker.call(do="finish", completion=reply.content)
            return Outcome(**result)

    async def score_answer(self, prompt: Prompt, answer: str) -> Outcome:
        """Scores an answer as the final reply of a rollout that called no tool."""
        async with self.workers.worker() as worker:
            await worker.call(do="begin", row=prompt.row, seed=0)
            try:
                result = await worker.call(do="finish", completion=answer)
            except RolloutFailed as error:
                if error.blame == "unknown":  # `reward` may need what a tool would have left behind
                    error.blame = "reply"
                raise
        return Outcome(**result)


async def answer_call(call: ToolCall, tools: Sequence[Tool], run: Callable[[ToolCall], Awaitable[str]]) -> Message:
    """Returns the message with a call's result. `run` gets only calls of tools that exist."""
    names = [tool["function"]["name"] for tool in tools]
    if call.name in names:
        output = hide_known(await run(call))  # The ledger keeps what the model sees.
    else:
        output = f"Error: there is no such tool. The tools are {', '.join(names)}."
    result = {"role": "tool", "name": call.name, "content": output}
    if call.id:
        result["tool_call_id"] = call.id
    return result


async def output_of_worker(worker: WorkerClient, call: ToolCall, *, shows_errors: bool) -> str:
    try:
        return content_text(await worker.call(do="tool", name=call.name, arguments=call.arguments))
    except CodeFailed as error:
        if error.is_outage or not (shows_errors and worker.usable):
            raise
        return content_text(f"Error: {clean_cause(str(error))}")
