"""Plays episodes on OpenEnv servers, which Winnow starts or finds at a URL."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp

from rl_core.chat.marks import with_data_urls
from rl_core.chat.messages import Message, Reply, Tool, ToolCall, chat_tools
from rl_core.cluster.children import Child, ProcessMonitor, answers, free_port
from rl_core.config.environments import CustomEnv
from rl_core.config.secrets import scrub, tracking_credentials
from rl_core.data.prompts import Prompt
from rl_core.envs.conversation import Conversation, Outcome
from rl_core.envs.grading.reply import after_thought
from rl_core.envs.protocol import CodeFailed, RolloutFailed
from rl_core.envs.stepped.actions import ActionFormat, observation_text, tool_output
from rl_core.envs.stepped.environment import Episode, as_paragraph, user_turn, with_seed
from rl_core.envs.stepped.sessions import InvalidAction, Session, Sessions
from rl_core.envs.tools import answer_call
from rl_core.errors import BadInput, RunFailed, describe
from rl_core.system.machine import Places

_STARTUP_SECONDS = 600


@dataclass
class OpenEnvEpisode:
    """Sums the rewards of its steps. With MCP tools, each call is a step, and a reply without one ends the episode."""

    session: Session
    actions: ActionFormat
    tools: Sequence[Tool]
    reward: float = 0.0
    is_done: bool = False

    async def reset(self, prompt: Prompt, seed: int) -> str:
        result = await self.session.ask("reset", with_seed(with_data_urls(prompt.row), seed))
        if result.get("done"):
            raise RolloutFailed("the episode was over before its first step")
        instruction = "" if self.tools else self.actions.instruction
        return as_paragraph(observation_text(result.get("observation", {}))) + as_paragraph(instruction)

    async def step(self, reply: Reply) -> list[Message]:
        if self.tools:
            seen = [await answer_call(call, self.tools, self._call) for call in reply.tool_calls if not self.is_done]
        else:
            seen = user_turn(await self._act(after_thought(reply.graded).strip()))
        return [] if self.is_done else seen

    async def finish(self, conversation: Conversation | None) -> Outcome:
        return Outcome(self.reward)

    async def _act(self, text: str) -> str:
        action = self.actions.read(text)
        if action is None:
            return "Error: the reply has no JSON object."
        try:
            return observation_text(await self._step(action))
        except InvalidAction as error:
            return f"Error: {error}"

    async def _call(self, call: ToolCall) -> str:
        return tool_output(await self._step({"type": "call_tool", "tool_name": call.name, "arguments": call.arguments}))

    async def _step(self, action: dict[str, Any]) -> dict[str, Any]:
        result = await self.session.ask("step", action)
        reward = result.get("reward") or 0
        if not isinstance(reward, int | float):
            raise CodeFailed(f"the server's reward should be a number, not {reward!r:.80}")
        self.reward += reward
        self.is_done = bool(result.get("done"))
        return dict(result.get("observation", {}))


@dataclass(frozen=True)
class OpenEnvServers:
    sessions: Sessions
    actions: ActionFormat
    tools: list[Tool]

    @asynccontextmanager
    async def open_episode(self) -> AsyncIterator[Episode]:
        async with self.sessions.open() as session:
            yield OpenEnvEpisode(session, self.actions, self.tools)


@asynccontextmanager
async def connect_openenv(key: str, settings: CustomEnv, log: Path) -> AsyncIterator[OpenEnvServers]:
    """Starts the servers unless the recipe has a URL, and asks which actions they take."""
    assert settings.openenv
    url = settings.openenv.url
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as client:
        with closing(ProcessMonitor()) as monitor:
            try:
                urls = [url.rstrip("/")] if url else await _start_servers(key, settings, log, monitor)
                sessions = Sessions(urls, client, settings.timeout_s, monitor)
                async with asyncio.timeout(settings.timeout_s), client.get(f"{urls[0]}/schema") as response:
                    response.raise_for_status()
                    actions = ActionFormat((await response.json())["action"])
                tools = await _list_tools(sessions) if "tool_name" in actions.fields else []
            except (RunFailed, RolloutFailed, aiohttp.ClientError, OSError, LookupError, ValueError) as error:
                raise BadInput(scrub(f"{key}.openenv has no working OpenEnv server. {describe(error)}")) from None
            yield OpenEnvServers(sessions, actions, tools)


async def _start_servers(key: str, settings: CustomEnv, log: Path, monitor: ProcessMonitor) -> list[str]:
    server = settings.openenv
    assert server
    folder = Path(server.folder) if server.folder else Places().project
    withheld = tracking_credentials() - set(settings.inherit_env)
    urls = []
    for _ in range(server.num_servers):
        port = str(free_port())
        command = [argument.replace("{port}", port) for argument in server.command]
        monitor.add(Child(f"The OpenEnv server of {key}", command, log, cwd=folder, withheld=withheld))
        urls.append(f"http://127.0.0.1:{port}")
    for url in urls:
        await asyncio.to_thread(monitor.wait_for, partial(answers, f"{url}/health"), _STARTUP_SECONDS, f"{url}/health")
    return urls


async def _list_tools(sessions: Sessions) -> list[Tool]:
    async with sessions.open() as session:
        result = await session.ask("step", {"type": "list_tools"})
    return chat_tools([tool | {"parameters": tool["input_schema"]} for tool in result["observation"]["tools"]])
