"""Trains a suite's recipes apart from each other, so that one crash fails one recipe."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from subprocess import TimeoutExpired
from typing import Any
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import ObjectNotFound

from rl_core.cluster.children import Child, ProcessMonitor, last_error
from rl_core.cluster.layout import gpus_of_flow
from rl_core.config.loading import load_recipe
from rl_core.config.secrets import scrub
from rl_core.errors import BadInput
from rl_core.experiments.nightly.suite import Entry
from rl_core.store.folder import RunFolder
from rl_core.store.night import Night
from rl_core.system.machine import PID_FILE_VARIABLE, python_module
from tasks.experiment import TRIAL_TAG, tagged_run
from tasks.runtime.messages import say
from tasks.runtime.pools import cancel_flow_run, submit_run
from tasks.runtime.run import Attempt
from tasks.tracking.parent_run import naming_override, nesting_tag

_POLL_SECONDS = 2


def train_in_turn(night: Night, entries: Sequence[Entry]) -> Iterator[tuple[Entry, Attempt]]:
    """Trains each recipe in a process of its own, and yields its outcome."""
    for number, entry in enumerate(entries):
        say(f"Recipe {entry.label}")
        error = None
        if not _has_finished(night, entry):
            error = train_in_process(_parameters(night, entry), entry, night.folder / f"recipe-{number}.log")
        yield entry, Attempt(_folder_of(night, entry), error)


def train_in_process(parameters: dict[str, Any], entry: Entry, log: Path) -> str | None:
    """Runs `winnow train`, and returns why it failed, if it did."""
    resume = [f"--resume={parameters['resume']}"] if parameters["resume"] else []
    command = [*python_module("deployments.cli"), "train", "--json", *resume]
    command += ["--", parameters["recipe"], *parameters["overrides"]]
    not_inherited = {"PREFECT__FLOW_RUN_ID": "", PID_FILE_VARIABLE: ""}
    log.unlink(missing_ok=True)
    with closing(ProcessMonitor()) as monitor:
        try:
            status = monitor.add(Child(entry.label, command, log, not_inherited)).process.wait(entry.timeout_s)
        except TimeoutExpired:
            return _timed_out(entry)
    if not status:
        return None
    with suppress(ValueError, LookupError, TypeError):  # The command's last line is its result.
        return str(json.loads(log.read_bytes().splitlines()[-1])["error"])
    return f"Its process ended with status {status}. {last_error(log)}"


def train_side_by_side(night: Night, entries: Sequence[Entry], deployment: str) -> Iterator[tuple[Entry, Attempt]]:
    """Submits each recipe to a deployment of the training flow, and yields its outcome when it ends."""
    waiting = []
    start_by = time.monotonic() + sum(entry.timeout_s or 0 for entry in entries)
    try:
        for entry in entries:
            try:
                if not (_has_finished(night, entry) or _is_under_way(night, entry)):
                    _submit(night, entry, deployment)
                waiting.append(entry)
            except BadInput as error:
                yield entry, Attempt(None, str(error))
        while waiting:
            time.sleep(_POLL_SECONDS)
            for entry in list(waiting):
                if outcome := _outcome(night, entry, start_by):
                    waiting.remove(entry)
                    yield entry, outcome
    finally:
        for entry in waiting:
            cancel_flow_run(UUID(night.submitted[entry.label]))


def _submit(night: Night, entry: Entry, deployment: str) -> None:
    gpus = gpus_of_flow(load_recipe(entry.recipe, entry.overrides))
    job_variables = {} if deployment.endswith("/cpu") else {"gpus": gpus}
    flow_run_id = submit_run(deployment, _parameters(night, entry), job_variables, flow_run_name=entry.label)
    night.submitted[entry.label] = str(flow_run_id)
    night.save()


def _outcome(night: Night, entry: Entry, start_by: float) -> Attempt | None:
    """Returns how a submitted recipe has ended, or None if it has not. Its time-out counts once it has its GPUs."""
    try:
        flow_run = _flow_run_of(night, entry)
    except httpx.HTTPError:  # The runs go on while Prefect cannot be reached.
        return None
    if flow_run and flow_run.state and not flow_run.state.is_final():
        folder = _folder_of(night, entry)
        error = None
        if folder and flow_run.start_time:
            seconds = (datetime.now(UTC) - max(flow_run.start_time, folder.manifest.created)).total_seconds()
            error = _timed_out(entry) if entry.timeout_s and seconds > entry.timeout_s else None
        elif time.monotonic() > start_by:
            error = "It did not begin within the sum of the suite's time-outs. Its pool may have no worker."
        if error:
            cancel_flow_run(flow_run.id)
        return Attempt(folder, error) if error else None
    if _has_finished(night, entry):
        return Attempt(_folder_of(night, entry), None)
    state = flow_run.state if flow_run else None
    cause = f"Its flow run is {state.name}. {state.message}" if state else "Its flow run was deleted."
    return Attempt(_folder_of(night, entry), scrub(cause))


def _is_under_way(night: Night, entry: Entry) -> bool:
    flow_run = _flow_run_of(night, entry)
    return bool(flow_run and flow_run.state and not flow_run.state.is_final())


def _flow_run_of(night: Night, entry: Entry) -> FlowRun | None:
    if entry.label in night.submitted:
        with suppress(ObjectNotFound), get_client(sync_client=True) as client:
            return client.read_flow_run(UUID(night.submitted[entry.label]))
    return None


def _parameters(night: Night, entry: Entry) -> dict[str, Any]:
    """Returns the training flow's parameters. A recipe that an earlier attempt has begun is resumed."""
    tags = {TRIAL_TAG: _trial(night, entry)} | nesting_tag(night.mlflow)
    earlier = _folder_of(night, entry)
    overrides = [*entry.overrides, naming_override(entry.label, tags)]
    return {"recipe": entry.recipe, "overrides": overrides, "resume": str(earlier.path) if earlier else None}


def _trial(night: Night, entry: Entry) -> str:
    return f"night-{night.id}/{entry.label}"


def _folder_of(night: Night, entry: Entry) -> RunFolder | None:
    return tagged_run(_trial(night, entry))


def _has_finished(night: Night, entry: Entry) -> bool:
    folder = _folder_of(night, entry)
    return folder is not None and folder.status == "finished"


def _timed_out(entry: Entry) -> str:
    return f"It passed its time-out of {entry.timeout_s:g} s."
