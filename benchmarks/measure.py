"""Runs a command, and measures it from outside."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import psutil

WINNOW = str(Path(sys.executable).with_name("winnow"))


@dataclass(frozen=True)
class Measured:
    """A command's result, duration and peak memory."""

    result: Any
    """The last line of the command's output, parsed as JSON."""
    seconds: float
    peak_gib: float
    """The peak resident memory of all the command's processes together, polled five times a second."""


def measure(
    command: Sequence[object], environment: Mapping[str, str], on_poll: Callable[[psutil.Process], None] | None = None
) -> Measured:
    """Runs a command to its end, and exits if it fails. `on_poll` gets the process whenever memory is polled."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        peak_bytes = 0
        arguments = [str(part) for part in command]
        with psutil.Popen(arguments, env=os.environ | environment, stdout=output, stderr=errors) as process:
            while process.poll() is None:
                with suppress(psutil.Error):
                    processes = [process, *process.children(recursive=True)]
                    resident_bytes = sum(member.memory_info().rss for member in processes)
                    peak_bytes = max(peak_bytes, resident_bytes)
                    if on_poll:
                        on_poll(process)
                with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                    process.wait(0.2)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{command} failed:\n{errors.read().decode()[-3000:]}")
        last_line = output.read().splitlines()[-1]
        return Measured(json.loads(last_line), seconds, peak_bytes / 2**30)


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": median(values), "min": min(values), "max": max(values)}


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
