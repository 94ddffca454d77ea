"""Keeps one tracker up to date from a thread."""

import contextvars
import logging
import threading
from collections.abc import Callable

from tasks.runtime.messages import warn
from tasks.tracking.sink import Sink

_RETRY_SECONDS = 5


class Feeder:
    """Calls one sink from a thread of its own, so that neither training nor another sink waits for it."""

    def __init__(self, sink: Sink, after_attempt: Callable[[str], None] = lambda status: None) -> None:
        self.sink = sink
        self.problem: str | None = None
        """Why the last attempt failed, if it did."""
        self._after_attempt = after_attempt
        self._last_status: str | None = None
        self._has_news = threading.Event()
        # The thread gets the flow's context, so that its warnings and its link belong to the flow run.
        flow_context = contextvars.copy_context()
        self.thread = threading.Thread(target=flow_context.run, args=[self._work], name=sink.name, daemon=True)

    def wake(self) -> None:
        """Tells the thread that the journal has a new step."""
        self._has_news.set()

    def end(self, status: str) -> None:
        """Tells the thread to send the rest with this status, and then to stop."""
        self._last_status = status
        self._has_news.set()

    def _work(self) -> None:
        while self._last_status is None:
            self._attempt("running")
            self._has_news.wait(_RETRY_SECONDS if self.problem else None)
            self._has_news.clear()
        self._attempt(self._last_status)

    def _attempt(self, status: str) -> None:
        try:
            self.sink.send(status)
        except Exception as error:
            logging.getLogger(__name__).debug("%s failed.", self.sink.name, exc_info=True)
            problem = self.sink.explain(error)
            if not self.problem and status == "running":
                warn(f"What {self.sink.name} lacks waits in the run folder. {problem}")
            self.problem = problem
        else:
            self.problem = None
        self._after_attempt(status)
