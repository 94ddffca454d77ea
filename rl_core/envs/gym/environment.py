"""Sends each row to its Gym agent, and reads the result."""

import asyncio
import math
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Any

import httpx

from rl_core.cluster.children import ProcessMonitor
from rl_core.config.data import NemoGym
from rl_core.data.prompts import Prompt
from rl_core.envs.conversation import Conversation, Outcome
from rl_core.envs.gym.endpoint import TICKET, Endpoint
from rl_core.envs.gym.servers import start_servers
from rl_core.envs.protocol import RolloutFailed
from rl_core.errors import BadInput, describe, nearest


class GymEnvironment:
    def __init__(
        self, agents: Mapping[str, str], endpoint: Endpoint, client: httpx.AsyncClient, monitor: ProcessMonitor
    ) -> None:
        self.agents, self.endpoint, self.client, self.monitor = agents, endpoint, client, monitor

    async def roll_out(self, conversation: Conversation) -> Outcome:
        prompt = conversation.prompt
        with self.endpoint.expecting(conversation) as rollout:
            parameters = prompt.row.get("responses_create_params") or {"input": prompt.messages}
            metadata = (parameters.get("metadata") or {}) | {TICKET: rollout.ticket}
            try:
                result = await self._run(
                    prompt, prompt.row | {"responses_create_params": parameters | {"metadata": metadata}}
                )
            finally:
                # The endpoint knows the cause of what the agent saw only as a refusal, and may have hidden.
                if rollout.fatal:
                    raise rollout.fatal
                if rollout.failure:
                    raise RolloutFailed(rollout.failure)
        outcome = _outcome(result)
        if not conversation.turns:
            if conversation.truncated:
                raise RolloutFailed("the agent's first request was already too long for the context")
            raise RolloutFailed(f"the agent made no request to {self.endpoint.url} with the row's metadata")
        details = (result.get("response") or {}).get("incomplete_details") or {}
        conversation.truncated |= details.get("reason") == "max_output_tokens"
        return outcome

    async def score_reference_answer(self, prompt: Prompt) -> None:
        """An agent scores only whole rollouts."""

    async def reach(self, agent: str | None) -> None:
        url = self.agent_url(agent)
        try:
            await self.client.get(url, timeout=10)
        except httpx.HTTPError as error:
            raise BadInput(f"env.nemo_gym: no agent answers at {url} ({describe(error)}).") from None

    def agent_url(self, name: str | None) -> str:
        return self.agents[choose_agent(name, list(self.agents))].rstrip("/")

    async def _run(self, prompt: Prompt, row: dict[str, Any]) -> dict[str, Any]:
        try:
            response = await self.client.post(f"{self.agent_url(prompt.agent)}/run", json=row)
            if not response.is_success:
                raise RolloutFailed(f"the agent answered HTTP {response.status_code}: {response.text[:1000]}")
            return dict(response.json())
        except httpx.TimeoutException:
            raise RolloutFailed(f"the agent timed out after {self.client.timeout.read:g} s") from None
        except (httpx.HTTPError, ValueError, TypeError) as error:
            raise RolloutFailed(f"the agent gave no result: {describe(error)}") from None
        finally:
            self.monitor.check()


def choose_agent(name: str | None, agents: list[str]) -> str:
    if name is None and len(agents) != 1:
        raise BadInput(f"A row has no agent_ref, so its dataset needs `agent`: one of {', '.join(agents)}.")
    if name is not None and name not in agents:
        raise BadInput(f"A row or its dataset names the Gym agent {name}, which is unknown.{nearest(name, agents)}")
    return name or agents[0]


@asynccontextmanager
async def connect_gym(settings: NemoGym, logs: Path) -> AsyncIterator[GymEnvironment]:
    if not (settings.agents or settings.config_paths):
        raise BadInput("env_name: nemo_gym needs env.nemo_gym.agents or env.nemo_gym.config_paths.")
    endpoint, limits = Endpoint(), httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with (
        endpoint.serving(settings.host, settings.port),
        httpx.AsyncClient(timeout=settings.timeout_s, limits=limits) as client,
    ):
        with closing(ProcessMonitor()) as monitor:
            agents = settings.agents or await asyncio.to_thread(start_servers, settings, endpoint.url, logs, monitor)
            yield GymEnvironment(agents, endpoint, client, monitor)


def _outcome(result: Mapping[str, Any]) -> Outcome:
    nested = result.get("instance_config")
    flags = [result.get("mask_sample"), nested.get("mask_sample") if isinstance(nested, dict) else None]
    if not all(isinstance(flag, int | None) for flag in flags):
        raise RolloutFailed(f"mask_sample must be true or false, and the agent sent {flags}")
    reward = result.get("reward")
    if not isinstance(reward, int | float | None) or "reward" not in result:
        raise RolloutFailed(f"the agent's result has no numeric reward: {result.get('failure_reason') or reward!r}")
    return Outcome(math.nan if reward is None else float(reward), flagged=any(flags))  # null is how JSON writes NaN
