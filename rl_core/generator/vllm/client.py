"""vLLM as the generator: a pool of its HTTP servers, and the steps by which they take new weights, sleep and wake."""

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt, wait_exponential

from rl_core.chat.image_tokens import ImageTokens
from rl_core.errors import RunFailed, describe
from rl_core.generator.protocol import ChecksumRequest, Checksums, Completion, Generator, Request, Transfer
from rl_core.generator.vllm.completions import TextFormat, TokenFormat
from rl_core.generator.vllm.connection import NoAnswer, ServerFault
from rl_core.generator.vllm.dispatch import Dispatcher
from rl_core.generator.vllm.images import ImageFormat
from rl_core.generator.vllm.inspection import Inspector, ServerShape
from rl_core.generator.vllm.pool import Server, ServerPool
from rl_core.generator.vllm.route_proof import disagreement
from rl_core.generator.vllm.supervision import Supervisor

RETRY_PAUSE_SECONDS = 0.5


class VllmGenerator(Generator):
    """It must be made on the event loop, where it watches its servers until it is closed."""

    joins_consecutive_seeds = True

    def __init__(
        self, pool: ServerPool, completions: TextFormat, *, takes_turns: bool = False, images: ImageTokens | None = None
    ) -> None:
        super().__init__()
        self.pool = pool
        self._dispatcher = Dispatcher(pool, completions, ImageFormat(completions, images) if images else None)
        self._inspector = Inspector(pool, completions.model, self._call)
        self._asleep = False
        self._holds_pool = False
        self._syncing: list[Server] = []
        """The servers that take part in the sync, sleep or wake that is under way."""
        self._folder: Path | None = None
        self._checksums: Checksums | None = None
        self._joined: set[tuple[str, int]] = set()
        """The receivers that took the last update through `receive_updates`."""
        self._asked_for_sync: set[tuple[Server, int]] = set()
        supervisors = [Supervisor(pool, server, self._catch_up, takes_turns=takes_turns) for server in pool.servers]
        self._supervising = [asyncio.create_task(supervisor.run()) for supervisor in supervisors]

    @property
    def receivers(self) -> list[tuple[str, int]]:
        """Identifies the servers of the sync that is under way. It changes if one has left, joined or restarted."""
        return [(server.connection.url, server.losses) for server in self._syncing]

    @property
    def has_newcomers(self) -> bool:
        """Whether a server of the sync that is under way did not take the last one."""
        return not self._joined.issuperset(self.receivers)

    @property
    def server_shapes(self) -> dict[str, ServerShape]:
        """The shape of each server of the sync that is under way, by its address."""
        return {server.connection.url: self._inspector.shapes[server] for server in self._syncing}

    @property
    def wanted_checksums(self) -> ChecksumRequest:
        return self._inspector.wanted

    @property
    def awaits_sync(self) -> bool:
        return self.pool.awaits_sync

    @property
    def choices(self) -> dict[str, str]:
        return {"route": self._dispatcher.completions.route, "checksums": ", ".join(self.wanted_checksums.kinds)}

    @property
    def fallbacks(self) -> dict[str, str]:
        return self.pool.fallbacks

    async def survey(self) -> None:
        """Finds out how each server is laid out. It must come before the first sync."""
        self._syncing = self.pool.serving
        await self._on_each(self._inspector.survey)

    async def prove_fast_route(self, largest_group: int) -> None:
        text = self._dispatcher.completions
        if text.stops.strings:
            return
        tokens = TokenFormat(text.model, text.stops, returns_routes=text.returns_routes)
        proofs = [disagreement(server.connection, text, tokens, largest_group) for server in self.pool.serving]
        if reason := next(filter(None, await asyncio.gather(*proofs)), None):
            self.pool.fall_back("route", reason)
        else:
            self._dispatcher.completions = tokens

    def take_metrics(self) -> dict[str, float]:
        return self.pool.take_metrics()

    async def update(self, version: int, transfer: Transfer, *, in_flight: bool = False) -> None:
        try:
            await super().update(version, transfer, in_flight=in_flight)
        finally:
            self._release_pool()

    async def load_folder(self, folder: Path) -> None:
        self._folder = folder
        await self._on_each(self._load_folder)

    async def receive_updates(self, init_info: Any, updates: AsyncIterable[Any]) -> None:
        """Gives every server each update in turn, through vLLM's engine for weight transfer."""
        if self.has_newcomers:
            await self._in_update("/init_weight_transfer_engine", {"init_info": init_info})
        await self._in_update("/start_weight_update")
        async for update in updates:
            await self._in_update("/update_weights", {"update_info": update})
        await self._in_update("/finish_weight_update")
        self._joined = set(self.receivers)

    async def receive_weights(self, joining: Mapping[str, Any], updates: Sequence[Any]) -> None:
        """Makes every server receive what the trainer is sending. Those in `joining` first join its group.

        No call is repeated, because the trainer would not send the same buckets again.
        """

        async def receive(server: Server) -> None:
            call = server.connection.call
            try:
                if server.connection.url in joining:
                    await call("/init_weight_transfer_engine", {"init_info": joining[server.connection.url]})
                await call("/start_weight_update")
                for update in updates:
                    await call("/update_weights", {"update_info": update})
                await call("/finish_weight_update")
            except ServerFault as fault:
                raise RunFailed(f"{server.connection.name}: {fault}") from None

        try:
            async with asyncio.TaskGroup() as calls:  # One failure cancels the other calls, which would never end.
                for server in self._syncing:
                    calls.create_task(receive(server))
        except* RunFailed as failures:
            raise RunFailed("\n".join(map(describe, failures.exceptions))) from None

    async def sleep(self) -> None:
        await self._hold_pool()
        await self._admit_waiting_servers()
        await self._on_each(partial(self._call, route="/sleep?level=1&mode=keep"))
        self._asleep = True
        for server in self.pool.servers:
            if server not in self._syncing:  # It would keep the memory that the trainer is about to take.
                await asyncio.to_thread(server.process.stop)

    async def wake(self) -> None:
        await self._on_each(partial(self._call, route="/wake_up"))
        self._asleep = False
        await self._on_each(partial(self._check_weights, version=self.version))
        self._release_pool()

    async def aclose(self) -> None:
        self._dispatcher.close()
        for task in self._supervising:
            task.cancel()
        for server in self.pool.servers:
            await server.connection.hang_up()
            if server.is_restarting:  # The loop would otherwise wait for the thread that waits for this server.
                await asyncio.to_thread(server.process.retire)

    @property
    def _needs_sync_to_go_on(self) -> bool:
        return self.pool.awaits_sync and not self.pool.serving

    async def _generate(self, request: Request) -> Completion:
        return await self._dispatcher.generate(request)

    async def _pause(self) -> None:
        await self._hold_pool()
        await self._on_each(self.pool.vouch)  # The new label would hide a restart from replies that are on their way.
        self.pool.awaits_sync = False
        if not self._asleep:
            await self._admit_waiting_servers()
        await self._on_each(self._pause_one)

    async def _resume(self, version: int) -> None:
        await self._on_each(partial(self._resume_one, version=version))
        self._asleep = False
        self.pool.forget_caches()

    async def _verify(self, version: int, checksums: Checksums) -> None:
        self._checksums = checksums
        await self._on_each(partial(self._check_weights, version=version))
        if self.pool.label != self.pool.label_for(version):
            self._asked_for_sync.clear()
        self.pool.label = self.pool.label_for(version)

    async def _catch_up(self, server: Server) -> None:
        if self._folder is not None:
            await self._pause_one(server)
            await self._load_folder(server)
            await self._resume_one(server, self.version)
            await self._check_weights(server, self.version)
        # A sync interrupts the other servers, so one that keeps failing gets one extra sync for each version.
        elif not self.pool.serving or (server, server.losses) not in self._asked_for_sync:
            self._asked_for_sync.add((server, server.losses))
            self.pool.awaits_sync = True

    async def _admit_waiting_servers(self) -> None:
        """Without a folder that holds the weights, only a sync can reach a server that is left out."""
        if self._folder is not None:
            return
        for server in self.pool.servers:
            if not (server in self._syncing or server.is_restarting or server.is_given_up):
                try:
                    await self.pool.read_label(server, timeout=self.pool.settings.silence_timeout_s)
                except ServerFault:
                    continue
                self._syncing.append(server)

    async def _pause_one(self, server: Server) -> None:
        if self._asleep:
            await self._call(server, "/wake_up?tags=weights")
        else:  # `keep` holds the running requests, and clearing the cache makes them compute their prefix again.
            await self._call(server, "/pause?mode=keep&clear_cache=true")

    async def _load_folder(self, server: Server) -> None:
        request = {"method": "reload_weights", "kwargs": {"weights_path": str(self._folder)}}
        await self._call(server, "/collective_rpc", request)

    async def _resume_one(self, server: Server, version: int) -> None:
        await self._call(server, "/update_weight_version", {"new_version": self.pool.label_for(version)})
        if self._asleep:
            await self._call(server, "/wake_up?tags=kv_cache")
        reset = await self._call(server, "/reset_prefix_cache?reset_running_requests=true")
        if not reset.get("success"):
            raise RunFailed(f"{server.connection.name} refused to reset its prefix cache, which is stale.")
        await self._call(server, "/resume")

    async def _check_weights(self, server: Server, version: int) -> None:
        if self._checksums is not None:
            await self._inspector.check(server, self._checksums, version)

    async def _in_update(self, route: str, body: Any = None) -> None:
        """A server that fails here is left in the middle of an update, which only a restart ends."""
        before = list(self._syncing)
        await self._on_each(partial(self._call, route=route, body=body))
        for server in before:
            if server not in self._syncing:
                await asyncio.to_thread(server.process.stop)

    async def _hold_pool(self) -> None:
        """Keeps any server from rejoining, and fixes which of them take part."""
        if not self._holds_pool:
            await self.pool.exclusive.acquire()
            self._holds_pool = True
            self.pool.hold_requests(True)
            self._syncing = self.pool.serving

    def _release_pool(self) -> None:
        if self._holds_pool:
            self._holds_pool = False
            self.pool.hold_requests(False)
            self.pool.exclusive.release()

    async def _on_each(self, step: Callable[[Server], Awaitable[Any]]) -> None:
        """Takes a step on all servers at once. One that fails drops out, except at the start of the run."""

        async def take(server: Server) -> None:
            try:
                await step(server)
            except ServerFault as fault:
                if self.pool.label is None:
                    raise RunFailed(f"{server.connection.name}: {fault}. {server.process.last_error()}") from None
                self._syncing.remove(server)
                if server.is_serving or server.label:  # Otherwise its loss has been counted.
                    await self.pool.lose(server, str(fault), "failed_syncs")

        await asyncio.gather(*map(take, self._syncing))

    async def _call(self, server: Server, route: str, body: Any = None, method: str = "POST") -> Any:
        """Returns a server's reply to a control call. It tries again after a fault that may pass."""
        losses = server.losses

        def may_pass(error: BaseException) -> bool:
            return isinstance(error, ServerFault) and not isinstance(error, NoAnswer) and server.losses == losses

        retrying = AsyncRetrying(
            retry=retry_if_exception(may_pass),
            stop=stop_after_attempt(self.pool.settings.max_retries + 1),
            wait=wait_exponential(multiplier=RETRY_PAUSE_SECONDS, max=16 * RETRY_PAUSE_SECONDS),
            reraise=True,
        )
        return await retrying(server.connection.call, route, body, method=method)
