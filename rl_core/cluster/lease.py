"""Ties a job on another host to its flow through the shared folder, so that it ends even if the flow is killed."""

import threading
import time
from contextlib import suppress
from pathlib import Path

RENEW_SECONDS, EXPIRY_SECONDS = 5, 90


class Lease:
    """The flow's side: it rewrites the file until it is released."""

    def __init__(self, path: Path) -> None:
        self.path, self._released = path, threading.Event()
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
    """The job's side. It looks for changes and compares no clocks, because two hosts' may differ."""

    def __init__(self, path: Path) -> None:
        self.path, self._seen, self._changed = path, "", time.monotonic()

    def held(self) -> bool:
        try:
            content = self.path.read_text()
        except FileNotFoundError:
            return False
        if content != self._seen:
            self._seen, self._changed = content, time.monotonic()
        return time.monotonic() - self._changed < EXPIRY_SECONDS
