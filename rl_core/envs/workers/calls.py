"""Calls one of the user's functions in its workers: one call at a time in each, or hundreds if it is asynchronous."""

import asyncio
import json
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from rl_core.envs.protocol import CodeFailed
from rl_core.envs.workers.failures import Doubt
from rl_core.envs.workers.pool import WorkerClient, WorkerDied, WorkerPool, request_line
from rl_core.envs.workers.worker import BEAT_SECONDS


class WorkerLost(Exception):
    """A shared worker died, or something blocked its event loop. Which of its calls did that is unknown."""


@dataclass
class _Call:
    time_limit: float
    seconds: float = 0.0
    """The time for which the worker's loop has run. The time in which other calls blocked it does not count."""
    reply: asyncio.Future[dict[str, Any]] = field(default_factory=asyncio.Future)


class _SharedWorker:
    """A worker that runs many calls side by side.

    After a call has timed out, it takes no more. It is killed, with all that it started, once its other calls end.
    """

    def __init__(self, client: WorkerClient) -> None:
        self.client = client
        self.is_retired = False
        self.calls: dict[int, _Call] = {}
        self._numbers = count()
        self._has_calls = asyncio.Event()
        self._reading = asyncio.create_task(self._read())

    async def call(self, time_limit: float, request: dict[str, Any], *, retires_on_failure: bool = False) -> Any:
        number = next(self._numbers)
        self.calls[number] = _Call(time_limit)
        self._has_calls.set()
        self.client.writer.write(request_line(request, number))
        reply: dict[str, Any] = {}
        try:
            reply = await self.calls[number].reply
        finally:
            del self.calls[number]
            self.is_retired |= retires_on_failure and "result" not in reply
            if self.is_retired and not self.calls:
                self.close()
        if "error" in reply:
            raise CodeFailed(reply["error"], reply["blame"], Doubt(**reply["doubt"]))
        return reply["result"]

    def close(self) -> None:
        self.is_retired = True
        self._reading.cancel()
        self.client.kill()

    async def _read(self) -> None:
        with suppress(OSError, ValueError):  # These include a time-out, the end of the stream and an overlong line.
            while True:
                while not self._waiting():
                    self._has_calls.clear()
                    await self._has_calls.wait()
                async with asyncio.timeout(max(call.time_limit for call in self._waiting()) + BEAT_SECONDS):
                    line = await self.client.reader.readline()
                if line == b"\n":
                    self._count_beat()
                else:
                    self._deliver(json.loads(line))
        for call in self._waiting():
            call.reply.set_exception(WorkerLost())
        self.close()

    def _waiting(self) -> list[_Call]:
        return [call for call in self.calls.values() if not call.reply.done()]

    def _deliver(self, reply: dict[str, Any]) -> None:
        call = self.calls.get(reply["number"])
        if call and not call.reply.done():
            call.reply.set_result(reply)

    def _count_beat(self) -> None:
        for call in self._waiting():
            call.seconds += BEAT_SECONDS
            if call.seconds > call.time_limit:
                call.reply.set_exception(self.client.timed_out(call.time_limit, is_responsive=True))
                self.is_retired = True


class FunctionCalls:
    """Makes the calls of one function, in up to `workers` processes. With `at_once`, that many calls share them."""

    def __init__(self, pool: WorkerPool, workers: int, at_once: int | None) -> None:
        self.pool = pool
        self.workers = workers
        self._own_workers = asyncio.Semaphore(min(workers, at_once or workers))
        self._in_flight = asyncio.Semaphore(at_once) if at_once else None
        self._shared: list[_SharedWorker] = []
        self._choosing = asyncio.Lock()

    async def call(self, *, samples: int = 1, **request: Any) -> Any:
        """Returns the call's result, or raises `CodeFailed`. A call gets the time limit once for each sample."""
        time_limit = self.pool.timeout * samples
        if self._in_flight:
            with suppress(WorkerLost):  # The call is then repeated alone, so that only the one at fault fails.
                async with self._in_flight:
                    return await (await self._least_busy()).call(time_limit, request)
        async with self._own_workers:
            while True:
                async with self.pool.worker(reuse=True) as worker:
                    try:
                        return await worker.call(time_limit=time_limit, **request)
                    except WorkerDied:
                        if worker.calls_made == 1:  # Otherwise something that an earlier call left may have ended it.
                            raise

    async def call_once(self, **request: Any) -> Any:
        """Makes a call in a shared worker, and raises `WorkerLost` where `call` would repeat it.

        If the call fails, the worker takes no more, so that what the call has started is killed with it.
        """
        worker = await self._least_busy()
        return await worker.call(self.pool.timeout, request, retires_on_failure=True)

    def close(self) -> None:
        for worker in self._shared:
            worker.close()

    async def _least_busy(self) -> _SharedWorker:
        async with self._choosing:
            self._shared = [worker for worker in self._shared if worker.calls or not worker.is_retired]
            serving = [worker for worker in self._shared if not worker.is_retired]
            if len(serving) >= self.workers or any(not worker.calls for worker in serving):
                return min(serving, key=lambda worker: len(worker.calls))
            client = await self.pool.connect()
            await client.call(do="share")
            self._shared.append(_SharedWorker(client))
            return self._shared[-1]
