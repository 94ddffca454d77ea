"""Calls one vLLM server over HTTP, on connections that are kept and used again."""

import asyncio
import json
import re
from http import HTTPStatus
from typing import Any

import aiohttp
from pydantic_core import from_json

from rl_core.config.secrets import scrub
from rl_core.errors import RunFailed, describe
from rl_core.generator.vllm.access import authorization

_CONNECT_SECONDS = 10
_KEEP_ALIVE_SECONDS = 2
"""vLLM closes an idle connection after 5 seconds, and a request that met that moment would fail."""
_JSON = {"Content-Type": "application/json"}


class ServerFault(Exception):
    """A call failed in a way that may pass, or that another server may not share."""


class NoAnswer(ServerFault):
    """A call's time ran out."""


class Connection:
    def __init__(self, url: str, token: str | None, timeout: float) -> None:
        self.url = url
        self._headers = _JSON | authorization(token)
        self.timeout = timeout
        self._session: aiohttp.ClientSession | None = None

    @property
    def name(self) -> str:
        return f"vLLM at {scrub(self.url)}"

    async def call(self, route: str, body: Any = None, *, method: str = "POST", timeout: float | None = None) -> Any:
        """Returns the server's JSON reply. A request that no server would accept raises `RunFailed`."""
        timeout = timeout or self.timeout
        data = None if body is None else json.dumps(body).encode()
        try:
            async with asyncio.timeout(timeout), self._open().request(method, self.url + route, data=data) as response:
                content = await response.read()
            if response.ok:
                return from_json(content) if content else {}
        except (aiohttp.ClientError, ValueError) as error:
            raise ServerFault(scrub(f"{route} failed with {describe(error)}")) from None
        except TimeoutError:
            raise NoAnswer(f"{route} got no answer in {timeout:g} s") from None
        problem = scrub(f"{route} failed with {_describe_refusal(response.status, content.decode(errors='replace'))}")
        if response.status < HTTPStatus.INTERNAL_SERVER_ERROR and response.status != HTTPStatus.TOO_MANY_REQUESTS:
            raise RunFailed(f"{self.name}: {problem}")
        raise ServerFault(problem)

    async def hang_up(self) -> None:
        """Closes every connection, so that each call that is waiting raises `ServerFault`."""
        session = self._session
        self._session = None
        if session:
            await session.close()

    async def count_tokens(self, timeout: float) -> str:
        """Returns the server's counters of computed tokens, which change for as long as it works."""
        try:
            async with asyncio.timeout(timeout), self._open().get(f"{self.url}/metrics") as response:
                lines = (await response.text()).splitlines()
        except (aiohttp.ClientError, TimeoutError, ValueError):
            return ""
        return " ".join(line for line in lines if line.startswith(("vllm:prompt_tokens_", "vllm:generation_tokens_")))

    def _open(self) -> aiohttp.ClientSession:
        if self._session is None:
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
            timeout = aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS)
            self._session = aiohttp.ClientSession(connector=connector, timeout=timeout, headers=self._headers)
        return self._session


def _describe_refusal(status: int, text: str) -> str:
    problem = f"HTTP {status}: {text[:400]}"
    if status == HTTPStatus.UNAUTHORIZED:
        problem += " Set VLLM_API_KEY to the server's token."
    if status == HTTPStatus.NOT_FOUND:
        problem += " Start the server with VLLM_SERVER_DEV_MODE=1."
    if "weight_transfer_config" in text:
        problem += " Start the server with the --weight-transfer-config.backend that weight_transport needs."
    if status == HTTPStatus.BAD_REQUEST and re.search(r"stop.*at most \d+ items|at most \d+ items.*stop", text, re.S):
        problem += " Start the server with a VLLM_MAX_STOP_STRINGS that is at least the number of stop_strings."
    return problem
