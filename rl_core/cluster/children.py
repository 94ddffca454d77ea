"""Starts child processes that cannot outlive their parent, and turns their death into an error that says why."""

import os
import re
import socket
import subprocess
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import httpx

from rl_core.cluster.supervisor import GRACE_SECONDS
from rl_core.config.secrets import scrub
from rl_core.errors import RunFailed
from rl_core.system.machine import python_module

_ERROR_LINE = re.compile(r"\w*(Error|Exception)(: |$)|error: |Signal \d+|died unexpectedly")
_LOG_TAIL_BYTES = 2**16
_QUOTED_LINES = 4
_QUOTED_LINE_CHARACTERS = 400


class Process(Protocol):
    """A process that a run depends on, on this host or another."""

    def check(self) -> None:
        """Raises `RunFailed` if the process has ended."""

    def stop(self) -> None: ...


class Child:
    """Runs a command under the supervisor, and appends its output to a log."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        log: Path,
        environment: Mapping[str, str] | None = None,
        *,
        prefix: Sequence[str] = (),
        cwd: Path | None = None,
        withheld: Collection[str] = (),
    ) -> None:
        """Starts the command. A `prefix` such as ssh takes it to another host, and must pass standard input on.

        The command inherits this process's environment, except for the variables in `withheld`.
        """
        self.name = name
        self.log = log
        inherited = {name: value for name, value in os.environ.items() if name not in withheld}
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
                    env={**inherited, "PYTHONUNBUFFERED": "1", **(environment or {})},
                    start_new_session=True,  # a signal to the parent's group must not end the supervisor first
                )
            except OSError as error:
                raise RunFailed(f"Cannot start {name}: {error}") from None

    def check(self) -> None:
        status = self.process.poll()
        if status is not None:
            raise RunFailed(f"{self.name} ended with status {status}. {last_error(self.log, self._log_start)}")

    def stop(self) -> None:
        """Closes the supervisor's input, which makes it end the command. Kills the supervisor if that hangs."""
        assert self.process.stdin
        self.process.stdin.close()
        try:
            self.process.wait(3 * GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()


class ProcessMonitor:
    """Monitors a run's processes. Waiting for one of them checks all, so no death goes unnoticed for long."""

    def __init__(self) -> None:
        self.processes: list[Process] = []

    def add[T: Process](self, process: T) -> T:
        self.processes.append(process)
        return process

    def check(self) -> None:
        for process in self.processes:
            process.check()

    def forget_ended(self) -> None:
        """Stops monitoring the processes that have ended, so that the others can still be waited for."""
        for process in list(self.processes):
            try:
                process.check()
            except RunFailed:
                self.processes.remove(process)
                process.stop()

    def wait_for(self, ready: Callable[[], object], timeout: float, what: str) -> None:
        """Polls until `ready()` is true. Raises `RunFailed` if a process ends or the time runs out first."""
        deadline = time.monotonic() + timeout
        while not ready():
            self.check()
            if time.monotonic() > deadline:
                raise RunFailed(f"Waited {timeout:g} s in vain for {what}.")
            time.sleep(0.1)

    def close(self, keep: int = 0) -> None:
        """Stops the processes, the newest first, until `keep` are left."""
        while len(self.processes) > keep:
            self.processes.pop().stop()


def last_error(log: Path, start: int = 0) -> str:
    """Quotes the last error lines of a log, or its last lines if none looks like an error.

    It reads nothing before the byte offset `start`, and it hides credentials.
    """
    tail = ""
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - _LOG_TAIL_BYTES))
        tail = file.read().decode(errors="replace")
    lines = [line.strip()[:_QUOTED_LINE_CHARACTERS] for line in tail.splitlines() if line.strip()]
    errors = [line for line in lines if _ERROR_LINE.search(line)]
    distinct_errors = list(dict.fromkeys(errors))
    quoted = (distinct_errors or lines)[-_QUOTED_LINES:]
    return scrub("\n  ".join([f"From {log}:", *quoted]))


def free_port(host: str = "127.0.0.1") -> int:
    """Returns a port for a server that is about to start, and keeps the system from handing it out again.

    The side that closes a connection first leaves its port in TIME_WAIT, for a minute on Linux. Meanwhile only a
    server that asks for that very port gets it.
    """
    with socket.create_server((host, 0)) as probe, socket.create_connection(probe.getsockname()):
        accepted, _ = probe.accept()
        accepted.close()
        return int(probe.getsockname()[1])


def answers(url: str) -> bool:
    """Tells whether a GET request to one of Winnow's own servers succeeds. It goes through no proxy."""
    try:
        return httpx.get(url, timeout=5, verify=url.startswith("https"), trust_env=False).is_success
    except httpx.HTTPError:
        return False
