"""Watches one server of the pool. It finds a death or a hang, restarts the server if it can, and lets it rejoin."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress

from rl_core.errors import RunFailed, describe
from rl_core.generator.vllm.connection import NoAnswer, ServerFault
from rl_core.generator.vllm.pool import Server, ServerPool

PERIOD_SECONDS = 0.5
HEALTH_PERIOD_SECONDS = 3
_HEALTH_TIMEOUT_SECONDS = 2
_FAILED_CHECKS_ALLOWED = 3
_PROBE = {"prompt": [0], "max_tokens": 1, "seed": 0, "temperature": 1.0, "stop_token_ids": []}

type CatchUp = Callable[[Server], Awaitable[None]]
"""Gives a server the current weights and sets its `label`, or else asks for a sync that will."""


class Supervisor:
    def __init__(self, pool: ServerPool, server: Server, catch_up: CatchUp, *, takes_turns: bool) -> None:
        self.pool = pool
        self.server = server
        self.catch_up = catch_up
        self.takes_turns = takes_turns
        self.silence = pool.settings.silence_timeout_s
        self._restarts = 0
        self._failed_checks = 0
        self._checked_at = time.monotonic()
        self._is_known_dead = False
        self._is_known_hung = False

    async def run(self) -> None:
        server = self.server
        while not server.is_given_up:
            await asyncio.sleep(PERIOD_SECONDS)
            try:
                if cause := await self._find_death():
                    await self._handle_death(cause)
                elif not server.is_serving:
                    await self._try_to_rejoin()
                elif server.load and time.monotonic() - server.heard_at > self.silence:
                    await self._probe()
            except ServerFault as fault:
                self.pool.leave_out(server, str(fault))
            except Exception as error:  # It refused the weights or has other checksums, which waiting will not mend.
                await self._give_up(describe(error))

    async def _find_death(self) -> str | None:
        """A server whose engine has died keeps its process while a request waits, but fails its health check."""
        process = self.server.process
        if cause := await asyncio.to_thread(process.why_ended):
            return cause
        if time.monotonic() - self._checked_at > HEALTH_PERIOD_SECONDS:
            self._checked_at = time.monotonic()
            try:
                await self.server.connection.call("/health", method="GET", timeout=_HEALTH_TIMEOUT_SECONDS)
                self._failed_checks = 0
                self._is_known_dead = False
            except NoAnswer:  # A busy server is slow, and not dead.
                pass
            except ServerFault:
                self._failed_checks += 1
        if self._failed_checks > _FAILED_CHECKS_ALLOWED:
            return f"it no longer answers /health. {process.last_error()}".strip()
        return None

    async def _handle_death(self, cause: str) -> None:
        if not self._is_known_dead:
            self._is_known_dead = True
            await self.pool.lose(self.server, cause, "deaths")
        await self._restart()

    async def _probe(self) -> bool:
        """Asks for one token, and returns whether it came. A server that neither sends it nor computes others hangs."""
        server = self.server
        label = self.pool.label
        if self.pool.exclusive.locked():  # The servers are paused or asleep.
            return False
        with suppress(NoAnswer):
            await server.connection.call("/v1/completions", _PROBE, timeout=self.silence)
            server.heard_at = time.monotonic()
            self._is_known_hung = False
            return True
        counters = await server.connection.count_tokens(_HEALTH_TIMEOUT_SECONDS)
        if counters:
            await asyncio.sleep(self.silence)
        is_working = counters != await server.connection.count_tokens(_HEALTH_TIMEOUT_SECONDS)
        is_paused = self.pool.exclusive.locked() or self.pool.label != label
        was_heard = server.is_serving and time.monotonic() - server.heard_at < self.silence
        if not (is_working or is_paused or was_heard or self._is_known_hung):
            self._is_known_hung = True
            await self.pool.lose(server, f"it has answered nothing for over {2 * self.silence:g} s", "hangs")
            await self._restart()
        return False

    async def _try_to_rejoin(self) -> None:
        pool = self.pool
        server = self.server
        try:
            label = await pool.read_label(server, timeout=self.silence)
        except NoAnswer:
            await self._probe()
            return
        if server.label is not None and label != server.label:
            await pool.lose(server, f"it has lost its weights, and reports the version {label}", "stale_servers")
        if server.label != pool.label:
            async with pool.exclusive:
                await self.catch_up(server)
        if server.label != pool.label:  # It may still be paused, so a probe would look like a hang.
            return
        if await self._probe() and server.label == pool.label and not pool.exclusive.locked():
            pool.rejoin(server)

    async def _restart(self) -> None:
        """Starts the server again if Winnow started it. Someone else may restart an attached one."""
        server = self.server
        if not server.process.can_restart:
            return
        if self._restarts == self.pool.settings.max_restarts:
            await self._give_up(server.fault)
            return
        self._restarts += 1
        self.pool.events["restarts"] += 1
        server.is_restarting = True
        try:
            async with AsyncExitStack() as locks:
                if self.takes_turns:  # vLLM must start while the trainer is off the GPUs.
                    await locks.enter_async_context(self.pool.exclusive)
                await asyncio.to_thread(server.process.restart)
                server.connection.url = server.process.url
                self._failed_checks = 0
                self._is_known_dead = False
                self._is_known_hung = False
                if self.takes_turns:
                    await self.catch_up(server)
                    if server.label == self.pool.label:
                        self.pool.rejoin(server)
        except RunFailed as error:
            server.fault = f"its restart failed: {error}"
            await asyncio.to_thread(server.process.stop)
        finally:
            server.is_restarting = False

    async def _give_up(self, fault: str) -> None:
        server = self.server
        self.pool.leave_out(server, fault)
        server.fault = fault
        await server.connection.hang_up()
        await asyncio.to_thread(server.process.stop)
        server.is_given_up = True
        self.pool.warn(f"{server.connection.name} will not be used again: {fault}")
