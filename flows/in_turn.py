"""Trains child runs one after another on this host, as subflows or in processes of their own."""

import json
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import TimeoutExpired
from typing import Any

from flows.children import ChildRun
from flows.grpo import grpo
from flows.subflows import as_new_subflow
from rl_core.cluster.children import Child, ProcessMonitor, last_error
from rl_core.config.secrets import scrub
from rl_core.errors import describe
from rl_core.system.machine import PID_FILE_VARIABLE, python_module
from tasks.runtime.messages import say
from tasks.runtime.run import Attempt, run_of


@dataclass(frozen=True)
class InTurn:
    train: Callable[[ChildRun], Attempt]
    """Trains one run to its end."""

    def advance(self, child: ChildRun) -> Attempt:
        finished = child.finished()
        if finished and finished.run:
            say(f"{child.name} has already finished, as {finished.run.path.name}.")
            return finished
        say(child.announcement)
        return self.train(child)

    def cancel(self, child: ChildRun) -> None:
        """No run is under way between two calls of `advance`."""


def as_subflow(child: ChildRun) -> Attempt:
    return attempt(child.name, child.parameters())


def attempt(name: str, parameters: dict[str, Any]) -> Attempt:
    """Runs the training flow as a subflow of this name, and returns its failure instead of raising it."""
    with as_new_subflow(grpo, name) as subflow:
        state = subflow(**parameters, return_state=True)
    error = None
    if not state.is_completed():
        cause = state.result(raise_on_failure=False)
        error = scrub(describe(cause) if isinstance(cause, BaseException) else str(state.message))
    return Attempt(run_of(str(state.state_details.flow_run_id)), error)


def in_own_process(child: ChildRun, log: Path) -> Attempt:
    """Runs `winnow train`, so that a crash or a time-out ends only this run."""
    error = _run_command(child, log)
    return Attempt(child.folder(), error)


def _run_command(child: ChildRun, log: Path) -> str | None:
    """Returns why the command failed, if it did."""
    parameters = child.parameters()
    resume = [f"--resume={parameters['resume']}"] if parameters["resume"] else []
    command = [*python_module("deployments.cli"), "train", "--json", *resume]
    command += ["--", parameters["recipe"], *parameters["overrides"]]
    not_inherited = {"PREFECT__FLOW_RUN_ID": "", PID_FILE_VARIABLE: ""}
    log.unlink(missing_ok=True)
    with closing(ProcessMonitor()) as monitor:
        try:
            status = monitor.add(Child(child.name, command, log, not_inherited)).process.wait(child.timeout_s)
        except TimeoutExpired:
            return child.timed_out
    if not status:
        return None
    with suppress(ValueError, LookupError, TypeError):  # The command's last line is its result.
        return str(json.loads(log.read_bytes().splitlines()[-1])["error"])
    return f"Its process ended with status {status}. {last_error(log)}"
