"""Runs an agent's program for one rollout. This runs in a worker, which adopts whatever the program leaves behind."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

from rl_core.envs.workers.process_tree import end_descendants

MAX_OUTPUT_BYTES = 2**22
_WATCH_SECONDS = 0.1


def run_program(
    command: Sequence[str], row: Mapping[str, Any], variables: Mapping[str, str], time_limit: float
) -> dict[str, Any]:
    """Returns the program's `output` and `errors`, how it has failed if it has, and whether it was `stopped`."""
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        given.write(json.dumps(row).encode() + b"\n")
        given.seek(0)
        environment = {**os.environ, **variables}
        process = subprocess.Popen(
            command, stdin=given, stdout=output, stderr=errors, env=environment, start_new_session=True
        )
        try:
            failure = _wait(process, time_limit, [output, errors])
            is_stopped = process.returncode in (None, -signal.SIGKILL)
        finally:
            end_descendants()
        result = {"failure": failure, "stopped": is_stopped, "output": _text(output), "errors": _text(errors)}
    if failure is None:
        sys.stderr.write(str(result["errors"]))
    return result


def _wait(process: subprocess.Popen[bytes], time_limit: float, files: Sequence[IO[bytes]]) -> str | None:
    """Waits until the program ends or passes a limit. Says how it has failed, or returns None."""
    deadline = time.monotonic() + time_limit
    while True:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_WATCH_SECONDS)
        if any(os.fstat(file.fileno()).st_size > MAX_OUTPUT_BYTES for file in files):
            return f"wrote more than {MAX_OUTPUT_BYTES // 2**20} MiB"
        if process.returncode is not None:
            break
        if time.monotonic() > deadline:
            return f"timed out after {time_limit:g} s"
    if process.returncode < 0:
        return f"was killed by signal {-process.returncode}"
    return f"ended with status {process.returncode}" if process.returncode else None


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read(MAX_OUTPUT_BYTES).decode(errors="replace")
