"""Tries each agent against a stand-in for the model, so that one which cannot be trained is found before the run."""

import asyncio
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rl_core.cluster.event_loop import EventLoop
from rl_core.data.prepare import Datasets
from rl_core.data.prompts import Prompt
from rl_core.envs.conversation import Conversation, SamplingContext
from rl_core.envs.protocol import RolloutFailed, clean_cause
from rl_core.envs.registry import Environments
from rl_core.errors import BadInput
from rl_core.generator.protocol import Completion, Generator, Request

if TYPE_CHECKING:
    from rl_core.chat.template import Chat
    from rl_core.envs.agents.environment import Agents

_TRIAL_SECONDS = 120
_MOST_CALLS = 32
_ROLLOUTS = 2
"""The second fails if the agent has kept the first one's client."""


@dataclass(frozen=True)
class AgentProbe:
    """What an environment's agent did with one row, when every reply was the row's reference answer."""

    environment: str
    prompt_id: str
    calls: int
    contexts: int
    problem: str | None


class _StandIn(Generator):
    """Gives the same reply to every request, and says when an agent has made enough of them."""

    def __init__(self, reply: list[int]) -> None:
        super().__init__()
        self.reply = reply
        self.calls = 0
        self.has_enough = asyncio.Event()

    async def load_folder(self, folder: Path) -> None:
        raise NotImplementedError

    async def _generate(self, request: Request) -> Completion:
        self.calls += 1
        if self.calls >= _MOST_CALLS:
            self.has_enough.set()
        ids = self.reply[: request.max_tokens]
        return Completion(ids, [0.0] * len(ids), "stop" if ids == self.reply else "length")


def probe_agents(
    datasets: Datasets, environments: Environments, chat: "Chat", context: int, loop: EventLoop
) -> list[AgentProbe]:
    """Returns a probe for each agent. Raises `BadInput` if no reply could let its rollout succeed."""
    prompt_sets = [*datasets.train, *datasets.validation]
    probes = []
    for name, agents in environments.agents.items():
        prompt = next(prompts[0] for prompts in prompt_sets if prompts.environment == name)
        for _ in range(_ROLLOUTS):
            probe = loop.run(partial(_try_agent, agents, prompt, chat, context))
            if probe.problem:
                break
        probes.append(probe)
    return probes


async def _try_agent(agents: "Agents", prompt: Prompt, chat: "Chat", context: int) -> AgentProbe:
    (reply,) = chat.encode([(prompt.answer or "1")[:200]])
    generator = _StandIn([*reply, *sorted(chat.stop_ids)[:1]])
    conversation = Conversation(SamplingContext(generator, chat, context, context, temperature=1.0), prompt, seed=0)
    acting = asyncio.create_task(agents.act(conversation))
    enough = asyncio.create_task(generator.has_enough.wait())
    try:
        await asyncio.wait([acting, enough], timeout=_TRIAL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        problem = _problem(acting, conversation)
    finally:
        acting.cancel()
        enough.cancel()
        await asyncio.gather(acting, enough, return_exceptions=True)
    contexts = sum(bool(each.turns) for each in conversation.contexts)
    return AgentProbe(prompt.environment, prompt.id, conversation.turn_count, contexts, problem)


def _problem(acting: asyncio.Task[object], conversation: Conversation) -> str | None:
    from rl_core.envs.endpoint.rollout import Refused  # Only a recipe with an agent loads the endpoint.

    prompt = conversation.prompt
    tried = f"env.{prompt.environment} was tried on {prompt.id} with made-up replies"
    if not acting.done():
        return f"{tried}, and stopped after {conversation.turn_count} calls because it had not ended"
    try:
        acting.result()
    except RolloutFailed as error:
        problem = f"{tried}, and {clean_cause(str(error)).removesuffix('.')}"
        may_pass = conversation.turn_count or conversation.truncated or error.blame in ("outage", "timeout")
        if isinstance(error, Refused) or not may_pass:
            raise BadInput(f"{problem}.") from None
        return problem
    return None
