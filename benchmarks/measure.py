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
    result: Any
    """The last line of its output, as JSON."""
    seconds: float
    peak_gib: float
    """The resident memory of all its processes together, looked at five times a second."""


def measure(
    command: Sequence[object], environment: Mapping[str, str], each_look: Callable[[psutil.Process], None] | None = None
) -> Measured:
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        began, peak = time.perf_counter(), 0
        with psutil.Popen(
            list(map(str, command)), env=os.environ | environment, stdout=output, stderr=errors
        ) as process:
            while process.poll() is None:
                with suppress(psutil.Error):
                    peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
                    if each_look:
                        each_look(process)
                with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                    process.wait(0.2)
        seconds = time.perf_counter() - began
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{command} failed:\n{errors.read().decode()[-3000:]}")
        return Measured(json.loads(output.read().splitlines()[-1]), seconds, peak / 2**30)


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": median(values), "min": min(values), "max": max(values)}


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
