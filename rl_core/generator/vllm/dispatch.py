"""Sends requests to the pool. It joins a group's requests into one, and repeats what fails on another server."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from rl_core.errors import BadInput, GeneratorLost, RunFailed, describe
from rl_core.generator.protocol import Completion, Request
from rl_core.generator.vllm.completions import CompletionFormat
from rl_core.generator.vllm.connection import ServerFault
from rl_core.generator.vllm.pool import Server, ServerPool
from rl_core.system.open_files import connected_rollouts


@dataclass(frozen=True)
class _Waiter:
    request: Request
    future: asyncio.Future[Completion]


class Dispatcher:
    def __init__(
        self, pool: ServerPool, completions: CompletionFormat, with_images: CompletionFormat | None = None
    ) -> None:
        self.pool = pool
        self.completions = completions
        self._with_images = with_images
        self._connections = asyncio.Semaphore(connected_rollouts())
        self._arrived: list[_Waiter] = []
        self._tasks: set[asyncio.Task[None]] = set()

    async def generate(self, request: Request) -> Completion:
        loop = asyncio.get_running_loop()
        if not self._arrived:  # The other tasks that are ready now make their requests first.
            loop.call_soon(self._send_arrived)
        waiter = _Waiter(request, loop.create_future())
        self._arrived.append(waiter)
        return await waiter.future

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _send_arrived(self) -> None:
        for waiters in _joinable(self._arrived):
            self._start(waiters, failed_on=[])
        self._arrived = []

    def _start(self, waiters: list[_Waiter], failed_on: list[Server]) -> None:
        task = asyncio.create_task(self._serve(waiters, failed_on))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

        def cancel_if_unwanted(future: asyncio.Future[Completion]) -> None:
            if future.cancelled() and all(waiter.future.done() for waiter in waiters):
                task.cancel()

        for waiter in waiters:
            waiter.future.add_done_callback(cancel_if_unwanted)

    async def _serve(self, waiters: list[_Waiter], failed_on: list[Server]) -> None:
        try:
            await self._attempt(waiters, failed_on)
        except Exception as error:
            for waiter in waiters:
                if not waiter.future.done():
                    waiter.future.set_exception(error)

    async def _attempt(self, waiters: list[_Waiter], failed_on: list[Server]) -> None:
        request = waiters[0].request
        wording = self._with_images if request.images else self.completions
        assert wording
        count = len(waiters)
        async with self._connections:
            server = await self.pool.choose(request.affinity, avoided=failed_on)
            try:
                reply = await self.pool.complete(server, wording.route, wording.body(request, count), count)
            except ServerFault as fault:
                self.pool.leave_out(server, str(fault))
                self._repeat(waiters, [*failed_on, server], str(fault))
                return
        try:
            completions = wording.read(reply, request, count)
        except BadInput:  # The request is at fault, and not the server.
            raise
        except (LookupError, TypeError, ValueError, EOFError) as error:
            problem = f"{server.connection.name} sent a reply that cannot be trained on: {describe(error)}"
            raise RunFailed(problem) from None
        for waiter, completion in zip(waiters, completions, strict=True):
            if completion is None:
                self._repeat([waiter], [*failed_on, server], "it aborted the request")
            elif not waiter.future.done():
                waiter.future.set_result(completion)

    def _repeat(self, waiters: list[_Waiter], failed_on: list[Server], fault: str) -> None:
        if len(failed_on) > self.pool.settings.max_retries:
            times = "once" if len(failed_on) == 1 else f"{len(failed_on)} times"
            raise GeneratorLost(f"A request failed {times}, last on {failed_on[-1].connection.name}: {fault}.")
        self.pool.events["repeated_requests"] += 1
        self._start(waiters, failed_on)


def _joinable(waiters: list[_Waiter]) -> Iterator[list[_Waiter]]:
    """Yields runs of requests that differ only in their consecutive seeds. One request gives the same samples."""
    runs: dict[int, list[list[_Waiter]]] = defaultdict(list)
    for waiter in waiters:
        request = waiter.request
        own_runs = runs[request.affinity]
        last = own_runs[-1][-1].request if own_runs else None
        # vLLM refuses several greedy replies in one request.
        if last and request.temperature and request == replace(last, seed=last.seed + 1):
            own_runs[-1].append(waiter)
        else:
            own_runs.append([waiter])
    for own_runs in runs.values():
        yield from own_runs
