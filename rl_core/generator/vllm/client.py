"""vLLM as the generator: a pool of its HTTP servers, and the steps by which they take new weights, sleep and wake."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt, wait_exponential

from rl_core.errors import RunFailed, describe
from rl_core.generator.protocol import Checksums, Completion, Generator, Request, Sharding, Transfer
from rl_core.generator.vllm.checksums import find_mismatches, read_sharding
from rl_core.generator.vllm.completions import CompletionFormat
from rl_core.generator.vllm.connection import NoAnswer, ServerFault
from rl_core.generator.vllm.dispatch import Dispatcher
from rl_core.generator.vllm.pool import Server, ServerPool
from rl_core.generator.vllm.supervision import Supervisor

RETRY_PAUSE_SECONDS = 0.5
_EXPERTS_ADVICE = (
    " Only experts differ. An attached server needs --moe-backend triton, because other backends rearrange them, and"
    " vllm_cfg.expert_parallel_size must be above 1 exactly if it has --enable-expert-parallel."
)


@dataclass(frozen=True)
class ServerShape:
    workers: int
    """The number of GPUs. It is above the sharding's ranks if the server has pipeline stages."""
    sharding: Sharding


class VllmGenerator(Generator):
    """It must be made on the event loop, where it watches its servers until it is closed."""

    joins_consecutive_seeds = True

    def __init__(self, pool: ServerPool, completions: CompletionFormat, *, takes_turns: bool = False) -> None:
        super().__init__()
        self.pool = pool
        self.model = completions.model
        self._dispatcher = Dispatcher(pool, completions)
        self._whole_experts = pool.settings.expert_parallel_size > 1
        self._asleep = False
        self._holds_pool = False
        self._syncing: list[Server] = []
        """The servers that take part in the sync, sleep or wake that is under way."""
        self._folder: Path | None = None
        self._checksums: Checksums | None = None
        supervisors = [Supervisor(pool, server, self._catch_up, takes_turns=takes_turns) for server in pool.servers]
        self._supervising = [asyncio.create_task(supervisor.run()) for supervisor in supervisors]

    @property
    def receivers(self) -> list[tuple[str, int]]:
        """Identifies the servers of the sync that is under way. It changes if one has left, joined or restarted."""
        return [(server.connection.url, server.losses) for server in self._syncing]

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

    async def server_shapes(self) -> dict[str, ServerShape]:
        """Asks each server how it is laid out, which the recipe does not say of an attached one."""
        shapes = {}

        async def ask(server: Server) -> None:
            report = await self._call(server, "/weight_checker", {"action": "checksum"})
            workers = (await self._call(server, "/get_world_size", method="GET"))["world_size"]
            shapes[server] = ServerShape(workers, read_sharding(report["checksums"], whole_experts=self._whole_experts))

        await self._on_each(ask)
        return {server.connection.url: shapes[server] for server in self._syncing}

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
        await self._on_each(partial(self._call, route="/sleep?level=1"))
        self._asleep = True
        for server in self.pool.servers:
            if not server.is_serving:  # It would keep the memory that the trainer is about to take.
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

    async def _generate(self, request: Request) -> Completion:
        return await self._dispatcher.generate(request)

    async def _pause(self) -> None:
        await self._hold_pool()
        await self._on_each(self.pool.vouch)  # The new label would hide a restart from replies that are on their way.
        if self._folder is None:  # A transport without files can reach a server that is left out only now.
            await self._admit_waiting_servers()
        await self._on_each(self._pause_one)

    async def _resume(self, version: int) -> None:
        await self._on_each(partial(self._resume_one, version=version))
        self._asleep = False
        self.pool.forget_caches()

    async def _verify(self, version: int, checksums: Checksums) -> None:
        self._checksums = checksums
        await self._on_each(partial(self._check_weights, version=version))
        self.pool.label = self.pool.label_for(version)

    async def _catch_up(self, server: Server) -> None:
        if self._folder is not None:
            await self._pause_one(server)
            await self._load_folder(server)
            await self._resume_one(server, self.version)
            await self._check_weights(server, self.version)

    async def _admit_waiting_servers(self) -> None:
        for server in self.pool.servers:
            if not (server.is_serving or server.is_restarting or server.is_given_up):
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
        """Compares checksums, because in bfloat16 a small update is lost in the noise of the logprobs."""
        if self._checksums is None:
            return
        failure = f"Weight sync {version} failed: {server.connection.name}"
        report = await self._call(server, "/weight_checker", {"action": "checksum"})
        label = (await self._call(server, "/weight_info", method="GET")).get("weight_version")
        if label != self.pool.label_for(version):
            raise ServerFault(f"it reports the version {label}, not {self.pool.label_for(version)}")
        wrong = await asyncio.to_thread(
            find_mismatches, report["checksums"], self._checksums, self.model, whole_experts=self._whole_experts
        )
        if wrong:
            only_experts = all(".routed_experts." in name for name in wrong)
            raise RunFailed(
                f"{failure} has other checksums than the trainer for {len(wrong)} tensors, such as {wrong[0]}."
                + (_EXPERTS_ADVICE if only_experts and self.pool.settings.urls else "")
            )
        server.label = label

    async def _hold_pool(self) -> None:
        """Keeps any server from rejoining, and fixes which of them take part."""
        if not self._holds_pool:
            await self.pool.exclusive.acquire()
            self._holds_pool = True
            self._syncing = self.pool.serving

    def _release_pool(self) -> None:
        if self._holds_pool:
            self._holds_pool = False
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
