"""Runs the checks one after another in a worker process, and replaces the worker whenever a check breaks it.

This process imports no torch, so that nothing on the GPU can stop it from writing the results.
"""

import os
import sys
import tempfile
import time
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.gpu_bundle.options import Options, parse_options
from benchmarks.gpu_bundle.report import Report
from benchmarks.gpu_bundle.supervisor import Supervisor, WorkerLost
from rl_core.errors import BadInput, nearest
from rl_core.system.machine import turn_telemetry_off


def main(commit: str) -> int:
    """Returns 0 if everything passed, 1 if something did not, and 2 if no check could start."""
    options = parse_options()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.log.write_text("")
    report = Report(options, commit)
    with tempfile.TemporaryDirectory(prefix="winnow-gpu-bundle-") as scratch:
        _set_environment(options, scratch)
        with closing(Supervisor(options, Path(scratch))) as supervisor:
            try:
                environment, names = supervisor.start()
                names = _select(names, options.only)
            except (WorkerLost, BadInput) as error:
                report.abandon(str(error))
                print(f"No check could start. {error}", file=sys.stderr)
                return 2
            report.expect(environment, names)
            for name in names:
                if supervisor.seconds_left <= 0:
                    break
                start = time.monotonic()
                result = supervisor.run(name)
                report.add(name, result, time.monotonic() - start)
    report.finish()
    return 0 if report.passed else 1


def _set_environment(options: Options, scratch: str) -> None:
    """Sets the variables that the workers inherit."""
    turn_telemetry_off()
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", WINNOW_HOME=scratch)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", PYTHONUNBUFFERED="1")
    if options.pretend:
        os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")


def _select(names: list[str], patterns: list[str]) -> list[str]:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise BadInput(f"No check matches {pattern}.{nearest(pattern, names)}")
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]
