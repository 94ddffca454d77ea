"""The event loop on which rollouts run. It has a thread of its own, so they go on while the trainer works."""

from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import AbstractAsyncContextManager, ExitStack
from contextvars import Context
from typing import Any

from anyio.from_thread import start_blocking_portal

from rl_core.cluster.children import ProcessMonitor


class EventLoop:
    def __init__(self) -> None:
        self.monitor = ProcessMonitor()
        """Whoever waits for the loop also checks these processes."""
        self._stack = ExitStack()
        self._portal = self._stack.enter_context(start_blocking_portal(name="rollouts"))
        self._pending: set[Future[Any]] = set()

    def submit[T](self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        # The work gets an empty context. A connection that it opens keeps its context, and with the caller's that
        # would keep a Prefect task's whole batch in memory.
        future = Context().run(self._portal.start_task_soon, work)
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future

    def wait[T](self, future: Future[T], check: Callable[[], None] = lambda: None) -> T:
        """Returns the future's result, unless `check` raises or a monitored process dies first."""
        while not wait([future], timeout=0.5).done:
            check()
            self.monitor.check()
        return future.result()

    def run[T](self, work: Callable[[], Awaitable[T]]) -> T:
        return self.wait(self.submit(work))

    def enter[T](self, context: AbstractAsyncContextManager[T]) -> T:
        """Enters a context on the loop. It stays open until `close`."""
        return self._stack.enter_context(self._portal.wrap_async_context_manager(context))

    def close(self) -> None:
        """Cancels all work, leaves every context and stops the processes. A second call does nothing."""
        for future in list(self._pending):
            future.cancel()
        try:
            self._stack.close()
        finally:
            self.monitor.close()
