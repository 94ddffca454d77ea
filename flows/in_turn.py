"""Trains child runs one after another on this host, as subflows or in processes of their own."""

import json
import secrets
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import TimeoutExpired
from typing import Any

import prefect
from prefect.context import FlowRunContext
from prefect.settings import PREFECT_FLOWS_HEARTBEAT_FREQUENCY, get_current_settings, temporary_settings

from flows.children import ChildRun
from flows.grpo import grpo
from rl_core.cluster.children import Child, ProcessMonitor, last_error
from rl_core.config.secrets import scrub
from rl_core.errors import describe
from rl_core.system.machine import PID_FILE_VARIABLE, python_module
from tasks.runtime.messages import say
from tasks.runtime.pools import HEARTBEAT_SECONDS, TAG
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
    flow_run_name = name.replace("{", "{{").replace("}", "}}")  # Prefect reads the name as a format string
    subflow = grpo.with_options(flow_run_name=flow_run_name)
    _forget_call_order()
    with _watched_for_crashes():
        state = subflow(**parameters, return_state=True)
    error = None
    if not state.is_completed():
        cause = state.result(raise_on_failure=False)
        error = scrub(describe(cause) if isinstance(cause, BaseException) else str(state.message))
    return Attempt(run_of(str(state.state_details.flow_run_id)), error)


@contextmanager
def _watched_for_crashes() -> Iterator[None]:
    """Gives a subflow the tag that the automation looks for, and as many heartbeats as that expects."""
    are_turned_off = get_current_settings().flows.heartbeat_frequency is None  # Then the automation ignores the run.
    frequency = None if are_turned_off else HEARTBEAT_SECONDS
    with prefect.tags(TAG), temporary_settings({PREFECT_FLOWS_HEARTBEAT_FREQUENCY: frequency}):
        yield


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


def _forget_call_order() -> None:
    """Makes the next subflow a new flow run.

    On a retry, Prefect gives the nth subflow the flow run of the earlier attempt's nth. Finished trials are skipped,
    so that would be another trial's.
    """
    context = FlowRunContext.get()
    assert context
    context.task_run_dynamic_keys[prefect.Task(grpo.fn).task_key] = secrets.randbits(48)
