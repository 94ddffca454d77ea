"""Sends each row to its Gym agent, and reads the result."""

import asyncio
import math
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx

from rl_core.algorithm.rewards import weighted_sum
from rl_core.chat.marks import MARK, as_parts, mark_of, with_data_urls
from rl_core.chat.messages import Message
from rl_core.cluster.children import ProcessMonitor
from rl_core.config.environments import NemoGym
from rl_core.config.secrets import HIDDEN
from rl_core.data.prompts import Prompt
from rl_core.envs.conversation import Conversation, Outcome
from rl_core.envs.endpoint.rollout import require_turns
from rl_core.envs.endpoint.server import TICKET, Endpoint
from rl_core.envs.function import NAMED_FOR_CORRECTNESS
from rl_core.envs.gym.servers import servers_token, start_servers
from rl_core.envs.protocol import RolloutFailed
from rl_core.envs.workers.failures import blame
from rl_core.errors import BadInput, describe, nearest
from rl_core.system.open_files import connected_rollouts

_OUTAGE_STATUSES = (429, 502, 503, 504)
"""Gym answers 500 to any error, also to one that the reply caused."""


class GymEnvironment:
    """Hands each rollout to a Gym agent, which calls the endpoint for the policy's turns."""

    def __init__(
        self,
        agents: Mapping[str, str],
        endpoint: Endpoint,
        client: httpx.AsyncClient,
        monitor: ProcessMonitor,
        weights: Mapping[str, float],
    ) -> None:
        self.agents = agents
        """Each agent's URL, by its name."""
        self.endpoint = endpoint
        self.client = client
        self.monitor = monitor
        self.weights = weights
        self._connections = asyncio.Semaphore(connected_rollouts())

    async def roll_out(self, conversation: Conversation) -> Outcome:
        prompt = conversation.prompt
        async with self.endpoint.expecting(conversation) as rollout:
            result = await self._run_agent(prompt, _row_with_ticket(prompt, rollout.key))
        outcome = _with_parts(_outcome(result), result.get("reward_components"), self.weights)
        require_turns(conversation, f"to {self.endpoint.url} with the row's metadata")
        response = result.get("response") or {}
        details = response.get("incomplete_details") or {}
        if details.get("reason") == "max_output_tokens":
            conversation.truncated = True
        return outcome

    async def reach(self, agent: str | None) -> None:
        """Checks that an agent answers, and raises `BadInput` if it does not."""
        url = self.agent_url(agent)
        try:
            await self.client.get(url, timeout=10)
        except httpx.HTTPError as error:
            raise BadInput(f"env.nemo_gym: no agent answers at {url} ({describe(error)}).") from None

    def agent_url(self, name: str | None) -> str:
        agent = choose_agent(name, list(self.agents))
        return self.agents[agent].rstrip("/")

    async def _run_agent(self, prompt: Prompt, row: dict[str, Any]) -> dict[str, Any]:
        """Posts a row to the prompt's agent, and returns the result of the whole rollout."""
        try:
            async with self._connections:
                response = await self.client.post(f"{self.agent_url(prompt.agent)}/run", json=row)
            if not response.is_success:
                text = response.text.replace(servers_token(self.endpoint), HIDDEN)  # It may quote a server's address.
                cause = f"the agent answered HTTP {response.status_code}: {text[:1000]}"
                raise RolloutFailed(cause, "outage" if response.status_code in _OUTAGE_STATUSES else "unknown")
            return dict(response.json())
        except httpx.ReadTimeout:
            raise RolloutFailed(f"the agent timed out after {self.client.timeout.read:g} s") from None
        except (httpx.HTTPError, ValueError, TypeError) as error:
            raise RolloutFailed(f"the agent gave no result: {describe(error)}", blame(error)) from None
        finally:
            self.monitor.check()


def choose_agent(name: str | None, agents: list[str]) -> str:
    """Returns the agent that a row names. A row may name none if there is only one agent."""
    if name is None and len(agents) != 1:
        raise BadInput(f"A row has no agent_ref, so its dataset needs `agent`: one of {', '.join(agents)}.")
    if name is not None and name not in agents:
        raise BadInput(f"A row or its dataset names the Gym agent {name}, which is unknown.{nearest(name, agents)}")
    return name or agents[0]


@asynccontextmanager
async def connect_gym(settings: NemoGym, logs: Path) -> AsyncIterator[GymEnvironment]:
    """Serves the policy while the block runs. It starts Gym's servers too, unless the recipe has running agents."""
    if settings.missing_setting:
        raise BadInput(settings.missing_setting)
    endpoint = Endpoint(settings.token)
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    headers = {"Authorization": f"Bearer {servers_token(endpoint)}"}
    direct = httpx.AsyncHTTPTransport(limits=limits)  # A client that is given its transport uses no proxy.
    async with (
        endpoint.serving(settings.host, settings.port),
        httpx.AsyncClient(timeout=settings.timeout_s, transport=direct, headers=headers) as client,
    ):
        with closing(ProcessMonitor()) as monitor:
            agents = settings.agents
            if not agents:
                agents = await asyncio.to_thread(start_servers, settings, endpoint, logs, monitor)
            yield GymEnvironment(agents, endpoint, client, monitor, settings.weights)


def _row_with_ticket(prompt: Prompt, ticket: str) -> dict[str, Any]:
    """Returns the row to send to an agent, with the rollout's ticket in the metadata of its request."""
    parameters = prompt.row.get("responses_create_params") or {"input": list(map(_as_input, prompt.messages))}
    metadata = parameters.get("metadata") or {}
    metadata = metadata | {TICKET: ticket}
    parameters = parameters | {"metadata": metadata}
    return dict(with_data_urls(prompt.row | {"responses_create_params": parameters}))


def _as_input(message: Message) -> Message:
    """Returns a message in the form of the Responses API, where each image is a part."""
    if not MARK.search(message["content"]):
        return message

    def image_part(image_hash: str) -> dict[str, Any]:
        return {"type": "input_image", "image_url": mark_of(image_hash), "detail": "auto"}

    return message | {"content": as_parts(message["content"], image_part, "input_text")}


def _outcome(result: Mapping[str, Any]) -> Outcome:
    """Reads the reward from an agent's result, and `mask_sample` from either place where agents put it."""
    instance_config = result.get("instance_config")
    nested_flag = instance_config.get("mask_sample") if isinstance(instance_config, dict) else None
    flags = [result.get("mask_sample"), nested_flag]
    if not all(isinstance(flag, int | None) for flag in flags):
        raise RolloutFailed(f"mask_sample must be true or false, and the agent sent {flags}")
    reward = result.get("reward")
    if not isinstance(reward, int | float | None) or "reward" not in result:
        raise RolloutFailed(f"the agent's result has no numeric reward: {result.get('failure_reason') or reward!r}")
    if reward is None:  # null is how JSON writes NaN
        reward = math.nan
    return Outcome(float(reward), flagged=any(flags))


def _with_parts(outcome: Outcome, components: Any, weights: Mapping[str, float]) -> Outcome:
    """Adds Gym's reward components to an outcome. Gym's own reward stands, unless the recipe gives weights."""
    if not components:
        return outcome
    if not isinstance(components, dict) or not all(
        isinstance(part, int | float | None) for part in components.values()
    ):
        raise RolloutFailed(f"reward_components must be numbers by name, and the agent sent {components!r:.200}")
    parts = {name: math.nan if value is None else float(value) for name, value in components.items()}
    deciding = [value for name, value in parts.items() if NAMED_FOR_CORRECTNESS.search(name)] or [outcome.reward]
    reward = weighted_sum(parts, weights) if weights or not all(map(math.isfinite, parts.values())) else outcome.reward
    return replace(outcome, reward=reward, parts=parts, correct=all(value == 1 for value in deciding))
