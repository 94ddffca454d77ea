"""Child processes that cannot outlive their parent, and whose death becomes an error that says why."""

import os
import re
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import httpx

from rl_core.cluster.supervisor import GRACE_SECONDS
from rl_core.config.secrets import scrub
from rl_core.errors import RunFailed
from rl_core.system.machine import python_module

_ERROR_LINE = re.compile(r"\w*(Error|Exception)(: |$)|error: |Signal \d+|died unexpectedly")


class Process(Protocol):
    def check(self) -> None:
        """Raises `RunFailed` if the process has ended."""

    def stop(self) -> None: ...


class Child:
    def __init__(
        self,
        name: str,
        command: Sequence[str],
        log: Path,
        environment: Mapping[str, str] | None = None,
        *,
        prefix: Sequence[str] = (),
        cwd: Path | None = None,
    ) -> None:
        """`prefix` takes the command to another host, and must pass standard input on."""
        self.name, self.log = name, log
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            self._log_start = output.tell()
            try:
                self.process = subprocess.Popen(
                    [*prefix, *python_module("rl_core.cluster.supervisor"), *command],
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    cwd=cwd,
                    env={**os.environ, "PYTHONUNBUFFERED": "1", **(environment or {})},
                    start_new_session=True,  # a signal to the parent's group must not end the supervisor first
                )
            except OSError as error:
                raise RunFailed(f"Cannot start {name}: {error}") from None

    def check(self) -> None:
        if (status := self.process.poll()) is not None:
            raise RunFailed(f"{self.name} ended with status {status}. {last_error(self.log, self._log_start)}")

    def stop(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        try:
            self.process.wait(3 * GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()


class ProcessMonitor:
    """A run's processes. Whoever waits for one of them checks all, so no death goes unnoticed for long."""

    def __init__(self) -> None:
        self.processes: list[Process] = []

    def add[T: Process](self, process: T) -> T:
        self.processes.append(process)
        return process

    def check(self) -> None:
        for process in self.processes:
            process.check()

    def wait_for(self, ready: Callable[[], object], timeout: float, what: str) -> None:
        deadline = time.monotonic() + timeout
        while not ready():
            self.check()
            if time.monotonic() > deadline:
                raise RunFailed(f"Waited {timeout:g} s in vain for {what}.")
            time.sleep(0.1)

    def close(self) -> None:
        while self.processes:
            self.processes.pop().stop()


def last_error(log: Path, start: int = 0) -> str:
    lines = []
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - 2**16))
        lines = [line.strip()[:400] for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    chosen = list(dict.fromkeys(filter(_ERROR_LINE.search, lines)))[-4:] or lines[-4:]
    return scrub("\n  ".join([f"From {log}:", *chosen]))


def free_port(host: str = "127.0.0.1") -> int:
    with socket.create_server((host, 0)) as probe:
        return int(probe.getsockname()[1])


def answers(url: str) -> bool:
    try:
        return httpx.get(url, timeout=5, verify=url.startswith("https")).is_success
    except httpx.HTTPError:
        return False
