"""Several turns, with tools and a reward from the user's own class. Each rollout has its own instance and process."""

from collections.abc import Sequence
from contextlib import suppress

from rl_core.data.prompts import Prompt
from rl_core.envs.conversation import ContextOverflow, Conversation, Outcome
from rl_core.envs.workers import WorkerClient, WorkerPool
from rl_core.model.messages import Message, Tool, ToolCall


class ToolEnvironment:
    def __init__(self, workers: WorkerPool, tools: Sequence[Tool], max_turns: int) -> None:
        self.workers, self.max_turns = workers, max_turns
        self.names = [tool["function"]["name"] for tool in tools]

    async def roll_out(self, conversation: Conversation) -> Outcome:
        reply = await conversation.reply()
        async with self.workers.worker() as worker:
            await worker.call(do="begin", row=conversation.prompt.row)
            with suppress(ContextOverflow):
                while reply.tool_calls and not conversation.truncated:
                    results = [await self._use(worker, call) for call in reply.tool_calls]
                    if len(conversation.turns) == self.max_turns:
                        break
                    conversation.observe(results)
                    reply = await conversation.reply()
            return Outcome(**await worker.call(do="finish", completion=reply.content))

    async def score_reference_answer(self, prompt: Prompt) -> float | None:
        async with self.workers.worker() as worker:
            await worker.call(do="begin", row=prompt.row)
            outcome = Outcome(**await worker.call(do="finish", completion=prompt.answer or ""))
        return None if prompt.answer is None else outcome.reward

    async def _use(self, worker: WorkerClient, call: ToolCall) -> Message:
        if call.name in self.names:
            output = await worker.call(do="tool", name=call.name, arguments=call.arguments)
        else:
            output = f"Error: there is no such tool. The tools are {', '.join(self.names)}."
        return {"role": "tool", "name": call.name, "content": output}
