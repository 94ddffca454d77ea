"""Starts worker processes, gives them checks, and notices when one crashes or hangs."""

import faulthandler
import multiprocessing
import os
import signal
import time
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from benchmarks.gpu_bundle.options import Options
from benchmarks.gpu_bundle.result import Result, Status

_START_SECONDS = 180
_ENDING_SECONDS = 5
_LOG_BYTES = 6000


class WorkerLost(Exception):
    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status


class Supervisor:
    """Holds at most one worker. Checks share it, because importing torch takes longer than most of them."""

    def __init__(self, options: Options, scratch: Path) -> None:
        self.options = options
        self.scratch = scratch
        self._deadline = time.monotonic() + options.total_seconds
        self._process: BaseProcess | None = None
        self._log_start = 0

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def start(self) -> tuple[dict[str, str], list[str]]:
        """Starts a worker, and returns its description of the machine and the names of the checks."""
        context = multiprocessing.get_context("spawn")
        self._log_start = self.options.log.stat().st_size
        self._connection, workers_end = context.Pipe()
        self._process = context.Process(target=_work, args=(workers_end, self.options, self.scratch))
        self._process.start()
        workers_end.close()
        environment, names = self._receive(self._process, max(_START_SECONDS, self.options.check_seconds))
        return environment, names

    def run(self, name: str) -> Result:
        try:
            if self._process is None:
                self.start()
            assert self._process
            self._log_start = self.options.log.stat().st_size
            with suppress(ConnectionError):  # If the worker has died, receiving says how.
                self._connection.send(name)
            result: Result = self._receive(self._process, self.options.check_seconds)
        except WorkerLost as lost:
            return Result(lost.status, problems=[str(lost)])
        if result.status == "raised":  # After a CUDA error, a process cannot use the GPU again.
            self.close()
        return result

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.join(_ENDING_SECONDS)
            self._connection.close()
            self._process = None

    def _receive(self, process: BaseProcess, seconds: float) -> Any:
        seconds = max(0, min(seconds, self.seconds_left))
        if not self._connection.poll(seconds):
            process.terminate()  # The worker then writes its stack to the log.
            process.join(_ENDING_SECONDS)
            raise self._lost("timed out", f"The process did not answer within {seconds:.0f} s.")
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            process.join(_ENDING_SECONDS)
            raise self._lost("crashed", f"The process ended with the status {process.exitcode}.") from None

    def _lost(self, status: Status, message: str) -> WorkerLost:
        self.close()
        output = self.options.log.read_bytes()[self._log_start :][-_LOG_BYTES:]
        return WorkerLost(status, f"{message} Its last output:\n{output.decode(errors='replace')}")


def _work(connection: Connection, options: Options, scratch: Path) -> None:
    """Runs in the new process. It sends all output to the log before it imports anything that could fail."""
    with options.log.open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    import_module("benchmarks.gpu_bundle.worker").serve(connection, options, scratch)
