"""Ties a job on another host to its flow through the shared folder, so that it ends even if the flow is killed."""

import threading
import time
from contextlib import suppress
from pathlib import Path

RENEW_SECONDS = 5
EXPIRY_SECONDS = 90


class Lease:
    """Keeps rewriting the lease's file until it is released. The flow holds this side."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._released = threading.Event()
        path.touch()
        self._thread = threading.Thread(target=self._renew, daemon=True)
        self._thread.start()

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        self.path.unlink(missing_ok=True)

    def _renew(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with suppress(OSError):
                self.path.write_text(str(time.time()))


class LeaseMonitor:
    """Tells a job whether its flow still renews the lease.

    It looks for changes in the file, and compares no clocks, because the clocks of two hosts may differ.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._last_content = ""
        self._changed_at = time.monotonic()

    def held(self) -> bool:
        try:
            content = self.path.read_text()
        except FileNotFoundError:
            return False
        if content != self._last_content:
            self._last_content = content
            self._changed_at = time.monotonic()
        return time.monotonic() - self._changed_at < EXPIRY_SECONDS
