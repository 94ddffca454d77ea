"""The pool of vLLM servers: which of them serve, which one gets a request, and what has happened to them."""

import asyncio
import math
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

from rl_core.config.policy.generation import Vllm
from rl_core.errors import GeneratorLost
from rl_core.generator.vllm.connection import Connection, NoAnswer, ServerFault
from rl_core.generator.vllm.servers import ServerProcess

EVENTS = (
    "repeated_requests",
    "servers_left_out",
    "deaths",
    "hangs",
    "stale_servers",
    "failed_syncs",
    "restarts",
    "rejoins",
)
_OUTAGE_POLL_SECONDS = 0.05


class Server:
    """What the pool knows about one server."""

    def __init__(self, process: ServerProcess, timeout: float) -> None:
        self.process = process
        self.connection = Connection(process.url, process.token, timeout)
        self.is_serving = True
        self.fault = ""
        """Why it was last left out."""
        self.is_restarting = False
        self.is_given_up = False
        self.label: str | None = None
        """The label of the weights that it is known to hold, if it holds any of this run's."""
        self.losses = 0
        """How often its running requests were abandoned. A reply from before the latest loss is not trusted."""
        self.load = 0
        """The number of replies that it is generating."""
        self.heard_at = time.monotonic()
        self.vouched_at = 0.0
        self.vouching = asyncio.Lock()


class ServerPool:
    def __init__(self, processes: Sequence[ServerProcess], settings: Vllm, warn: Callable[[str], None]) -> None:
        self.settings = settings
        self.warn = warn
        self.servers = [Server(process, settings.request_timeout_s) for process in processes]
        self.events = Counter[str]()
        self.fallbacks: dict[str, str] = {}
        self.label: str | None = None
        """The label of the current weights. It is None until the first sync."""
        self.awaits_sync = False
        """A server is back, and only the trainer can give it the weights."""
        self.exclusive = asyncio.Lock()
        """Held during a sync, while the servers sleep, and while one of them catches up."""
        self._owner = uuid.uuid4().hex[:8]  # It is in each label, so that another run's cannot pass for ours.
        self._caches: dict[int, list[Server]] = defaultdict(list)
        self._limits: set[asyncio.Timeout] = set()
        self._is_holding_requests = False
        self._outage = asyncio.Lock()
        self._outage_began: float | None = None

    @property
    def serving(self) -> list[Server]:
        return [server for server in self.servers if server.is_serving]

    def label_for(self, version: int) -> str:
        return f"{self._owner}-{version}"

    def forget_caches(self) -> None:
        self._caches.clear()

    def fall_back(self, choice: str, reason: str) -> None:
        self.fallbacks.setdefault(choice, reason)

    def take_metrics(self) -> dict[str, float]:
        events = self.events
        self.events = Counter()
        return {"servers": len(self.serving), **{event: events[event] for event in EVENTS}}

    async def choose(self, affinity: int, avoided: Collection[Server]) -> Server:
        """Returns the least busy server among those that have the prompt cached, or else among all."""
        while not self.serving:
            await self._wait_for_a_server()
        serving = self.serving
        candidates = [server for server in serving if server not in avoided] or serving
        cached = [server for server in self._caches[affinity] if server in candidates]
        server = min(cached or candidates, key=lambda server: server.load)
        if not cached:
            self._caches[affinity].append(server)
        return server

    async def complete(self, server: Server, route: str, body: dict[str, Any], count: int) -> Any:
        """Returns a server's answer to a request for `count` replies, if it comes from this run's weights."""
        losses = server.losses
        if not server.load:
            server.heard_at = time.monotonic()
        server.load += count
        try:
            reply = await self._call_within_limit(server, route, body)
            server.heard_at = time.monotonic()
        finally:
            server.load -= count
        await self.vouch(server)
        if server.losses != losses:
            raise ServerFault(server.fault)
        return reply

    def hold_requests(self, is_holding: bool) -> None:
        """A request has no time limit while a sync or a sleep holds it, and gets its whole limit again afterwards."""
        self._is_holding_requests = is_holding
        for limit in self._limits:
            if not limit.expired():
                limit.reschedule(self._deadline())

    async def vouch(self, server: Server) -> None:
        """Raises `ServerFault` unless the server has held this run's weights until now.

        A server that restarts has its first weights and no label of ours, even if no request has failed. Callers that
        wait together share one question.
        """
        now = time.monotonic()
        async with server.vouching:
            if server.label is None or server.vouched_at > now:
                return
            asked_at = time.monotonic()
            label = await self.read_label(server)
            if not str(label).startswith(self._owner):
                await self.lose(server, f"it has lost its weights, and reports the version {label}", "stale_servers")
                raise ServerFault(server.fault)
            server.vouched_at = asked_at

    async def read_label(self, server: Server, timeout: float | None = None) -> Any:
        return (await server.connection.call("/weight_info", method="GET", timeout=timeout)).get("weight_version")

    def leave_out(self, server: Server, fault: str) -> None:
        """Gives a server no new requests until it has proved itself. Its running ones go on."""
        if server.is_serving:
            server.is_serving = False
            server.fault = fault
            self.events["servers_left_out"] += 1
            self.warn(f"{server.connection.name} is left out, with {len(self.serving)} others serving: {fault}")

    async def lose(self, server: Server, fault: str, event: str) -> None:
        """Leaves a server out, abandons its running requests, and no longer trusts its weights."""
        self.leave_out(server, fault)
        self.events[event] += 1
        server.fault = fault
        server.label = None
        server.losses += 1
        await server.connection.hang_up()

    def rejoin(self, server: Server) -> None:
        server.is_serving = True
        server.heard_at = time.monotonic()
        self._outage_began = None
        self.events["rejoins"] += 1
        self.warn(f"{server.connection.name} serves again, with the current weights.")

    async def _call_within_limit(self, server: Server, route: str, body: dict[str, Any]) -> Any:
        limit = asyncio.timeout_at(self._deadline())
        self._limits.add(limit)
        try:
            async with limit:
                return await server.connection.call(route, body, timeout=math.inf)
        except TimeoutError:
            raise NoAnswer(f"{route} got no answer in {self.settings.request_timeout_s:g} s") from None
        finally:
            self._limits.remove(limit)

    def _deadline(self) -> float | None:
        now = asyncio.get_running_loop().time()
        return None if self._is_holding_requests else now + self.settings.request_timeout_s

    async def _wait_for_a_server(self) -> None:
        """Waits for a moment, unless the outage has lasted too long. A restart has a time limit of its own."""
        async with self._outage:
            if self.serving:
                return
            if self._outage_began is None or any(server.is_restarting for server in self.servers):
                self._outage_began = time.monotonic()
            waited = time.monotonic() - self._outage_began
            if waited > self.settings.outage_timeout_s or all(server.is_given_up for server in self.servers):
                faults = " ".join(f"{server.connection.name}: {server.fault.rstrip('.')}." for server in self.servers)
                raise GeneratorLost(f"No vLLM server is left, after a wait of {waited:.0f} s. {faults}")
            slept_at = time.monotonic()
            await asyncio.sleep(_OUTAGE_POLL_SECONDS)
            if self.awaits_sync and self._outage_began:  # The trainer may be busy for long, and that is no outage.
                self._outage_began += time.monotonic() - slept_at
