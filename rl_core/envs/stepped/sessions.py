"""Opens sessions on OpenEnv servers, and never more at once than a server has said that it allows."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import aiohttp

from rl_core.cluster.children import ProcessMonitor
from rl_core.envs.protocol import CodeFailed, RolloutFailed
from rl_core.errors import describe
from rl_core.system.open_files import connected_rollouts

_MAX_MESSAGE_BYTES = 2**26
_PAUSE_SECONDS = 0.05


class InvalidAction(CodeFailed):
    """An action does not fit the server's schema. The session goes on."""


class _Full(Exception):
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity


class Session:
    """One connection, for which the server keeps one instance of its environment."""

    def __init__(self, socket: aiohttp.ClientWebSocketResponse[bool], timeout: float) -> None:
        self.socket = socket
        self.timeout = timeout
        self._answers: asyncio.Queue[str | None] = asyncio.Queue()
        """The server's messages. None follows the last one."""
        self._reading = asyncio.create_task(self._read())

    async def ask(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        """Sends a message, and returns the data of the answer."""
        try:
            async with asyncio.timeout(self.timeout):
                with suppress(ConnectionError):  # A server that has closed the connection may have said why.
                    await self.socket.send_json({"type": kind} if data is None else {"type": kind, "data": data})
                message = await self._answers.get()
        except TimeoutError:
            raise CodeFailed(f"the OpenEnv server gave no answer in {self.timeout:g} s", "timeout") from None
        if message is None:
            raise RolloutFailed("the OpenEnv server closed the connection", "outage")
        answer = None
        with suppress(ValueError):
            answer = json.loads(message)
        match answer:
            case {"type": "error", "data": {"code": "CAPACITY_REACHED", "max_sessions": int() as capacity}}:
                raise _Full(capacity)
            case {"type": "error", "data": {"code": "VALIDATION_ERROR", "errors": list() as errors}}:
                raise InvalidAction("; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in errors))
            case {"type": "error", "data": dict() as error}:
                raise CodeFailed(f"{error.get('code')}: {error.get('message')}")
            case {"data": dict() as result}:
                return result
        raise RolloutFailed(f"the server's answer is not OpenEnv's: {message!r:.200}", "code")

    async def close(self) -> None:
        try:
            await self.socket.close()
        finally:
            self._reading.cancel()

    async def _read(self) -> None:
        """Reads at all times. aiohttp answers pings only while it reads, and a server hangs up without an answer."""
        try:
            with suppress(aiohttp.ClientError, OSError):  # The answer to a ping may find the connection closed.
                while (message := await self.socket.receive()).type is aiohttp.WSMsgType.TEXT:
                    self._answers.put_nowait(message.data)
        finally:
            self._answers.put_nowait(None)


@dataclass
class _Server:
    url: str
    capacity: int
    in_use: int = 0


class Sessions:
    """Shares rollouts among servers. A rollout waits while all of them are full."""

    def __init__(
        self, urls: Sequence[str], client: aiohttp.ClientSession, timeout: float, monitor: ProcessMonitor
    ) -> None:
        self.client = client
        self.timeout = timeout
        self.monitor = monitor
        self._servers = [_Server(url, max(1, connected_rollouts() // len(urls))) for url in urls]
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Session]:
        """Yields a new session. A server that others keep full for the time limit counts as an outage."""
        refused_seconds = 0.0
        while refused_seconds <= self.timeout:
            async with self._place() as server, self._connect(server.url) as session:
                if await _is_admitted(session, server):
                    yield session
                    return
            await asyncio.sleep(_PAUSE_SECONDS)
            refused_seconds += _PAUSE_SECONDS
        raise RolloutFailed(f"the OpenEnv server had no free session for {self.timeout:g} s", "outage")

    @asynccontextmanager
    async def _place(self) -> AsyncIterator[_Server]:
        while not (free := [server for server in self._servers if server.in_use < server.capacity]):
            self._changed.clear()
            await self._changed.wait()
        server = min(free, key=lambda each: each.in_use)
        server.in_use += 1
        try:
            yield server
        finally:
            server.in_use -= 1
            self._changed.set()

    @asynccontextmanager
    async def _connect(self, url: str) -> AsyncIterator[Session]:
        try:
            async with asyncio.timeout(self.timeout):
                socket = await self.client.ws_connect(f"{url}/ws", max_msg_size=_MAX_MESSAGE_BYTES)
        except (aiohttp.ClientError, OSError) as error:
            self.monitor.check()
            raise RolloutFailed(f"cannot reach the OpenEnv server: {describe(error)}", "outage") from None
        session = Session(socket, self.timeout)
        try:
            yield session
        finally:
            await session.close()


async def _is_admitted(session: Session, server: _Server) -> bool:
    """A server's first answer says whether it has room, and otherwise how many sessions it allows."""
    try:
        await session.ask("state")
    except _Full as full:
        server.capacity = min(server.capacity, full.capacity)
        return False
    except CodeFailed as error:
        if not str(error).startswith("EXECUTION_ERROR"):  # An environment may have no state before its reset.
            raise RolloutFailed(str(error), error.blame) from None
    return True
