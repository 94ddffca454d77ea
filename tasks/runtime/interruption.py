"""Hears every request to stop a run early, and tells Prefect what is to become of the run."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from datetime import timedelta
from enum import Enum
from pathlib import Path
from typing import Any
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext
from prefect.exceptions import Abort, PrefectException
from prefect.runtime import flow_run, task_run
from prefect.states import AwaitingRetry, Cancelled

from rl_core.cluster.jobs import TERMINATED_FILE
from rl_core.system.machine import PID_FILE_VARIABLE
from tasks.runtime.events import RUN_INTERRUPTED, emit

PREEMPTED_FILE = "preempted"
"""A trainer's node that is being preempted creates this file in the run's folder."""
_POLL_SECONDS = 10
_job_began: ContextVar[float] = ContextVar("job_began")


class Cause(Enum):
    TERMINATED = "The run got SIGTERM."
    PREEMPTED = "The run was warned that it is about to lose its machine."
    OUT_OF_TIME = "Another step would pass checkpointing.checkpoint_must_save_by."
    SUSPENDED = "The run was suspended."
    CANCELLED = "The run was cancelled."


class RunInterrupted(Abort):
    """Ends a run that has not failed. Prefect lets an `Abort` pass, and leaves the flow run's state as it is."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause.value)
        self.cause = cause
        self.task_run_id = UUID(task_run.id) if task_run.id else None
        """The task run that was under way, whose state Prefect also leaves as it is."""


class Interruption:
    """Before training, a signal ends the run at once. During it, the loop asks at points where it can save."""

    def __init__(self, folder: Path, time_limit: timedelta | None) -> None:
        self._preempted_file = folder / PREEMPTED_FILE
        self._terminated_file = folder / TERMINATED_FILE
        self._deadline = _job_began.get(time.monotonic()) + (time_limit.total_seconds() if time_limit else float("inf"))
        self._heard: Cause | None = None
        self._is_suspended: Callable[[], bool] = lambda: False
        self._is_training = False
        self._is_finishing = False
        self._step_began = 0.0
        self._longest_step = 0.0
        self._own_state: UUID | None = None
        """The state in which this process runs the deployed flow run. A later one belongs to somebody else."""

    @contextmanager
    def listening(self) -> Iterator[None]:
        self._preempted_file.unlink(missing_ok=True)
        self._terminated_file.unlink(missing_ok=True)
        state = _deployed_state()
        self._own_state = state.id if state and state.is_running() else None
        with (
            handling(signal.SIGTERM, lambda: self._hear(Cause.TERMINATED)),
            expecting_warning(lambda: self._hear(Cause.PREEMPTED)),
            _holding_back_suspension() as self._is_suspended,
        ):
            yield

    def begin_training(self) -> None:
        self._is_training = True
        self._step_began = time.monotonic()

    def let_finish(self) -> None:
        """From now on only a cancellation stops the run, because it is about to end anyway."""
        self._is_finishing = True

    @property
    def cause(self) -> Cause | None:
        if self._is_finishing:
            return None
        if self._heard:
            return self._heard
        if self._is_suspended():
            return Cause.SUSPENDED
        if self._preempted_file.exists():
            return Cause.PREEMPTED
        if self._terminated_file.exists():
            return Cause.TERMINATED
        has_made_progress = self._longest_step > 0  # A run that stopped before that would be restarted for ever.
        return Cause.OUT_OF_TIME if has_made_progress and time.monotonic() > self._deadline else None

    def check(self) -> None:
        """Raises if the run must stop."""
        if cause := self.cause:
            raise RunInterrupted(cause)

    def check_between_steps(self) -> None:
        """Also raises if a step as long as the longest so far, with its checkpoint, would end too late."""
        now = time.monotonic()
        self._longest_step = max(self._longest_step, now - self._step_began)
        self._step_began = now
        if now + self._longest_step > self._deadline:
            self._heard = self.cause or Cause.OUT_OF_TIME
        self.check()

    def _hear(self, cause: Cause) -> None:
        if self._heard:  # Prefect repeats its signal, which must not cut a checkpoint short.
            return
        self._heard = cause
        state = _deployed_state()
        if state and (state.is_cancelling() or state.is_cancelled()):  # Prefect cancels by SIGTERM too.
            raise RunInterrupted(Cause.CANCELLED)
        if not self._is_training:
            raise RunInterrupted(cause)
        if os.environ.get(PID_FILE_VARIABLE) and not self._is_finishing:
            self._reschedule(cause)  # The pod may be killed before the run has saved.

    def _reschedule(self, cause: Cause) -> None:
        deployed = _deployed_run()
        state = _deployed_state()
        if deployed and state and state.id == self._own_state:
            with _own_client() as client:
                client.set_flow_run_state(deployed, AwaitingRetry(message=cause.value))

    def hand_back(self, interrupted: RunInterrupted) -> None:
        """Gives a deployed run back to its work pool, unless it was suspended or cancelled. Ends any other flow run."""
        cause = interrupted.cause
        deployed = _deployed_run()
        own = UUID(str(flow_run.id))
        inline = [own] if own != deployed else []
        if not deployed and flow_run.parent_flow_run_id:
            inline.append(UUID(str(flow_run.parent_flow_run_id)))
        name = "Cancelled" if cause is Cause.CANCELLED else "Interrupted"
        with _own_client() as client:
            for flow_run_id in inline:
                client.set_flow_run_state(flow_run_id, Cancelled(name=name, message=cause.value), force=True)
        self._reschedule(cause)
        # This event also tells the automation that watches heartbeats to expect no more.
        emit(RUN_INTERRUPTED, {"cause": cause.name.lower()}, about=deployed)
        if interrupted.task_run_id:
            with _own_client() as client:
                client.set_task_run_state(interrupted.task_run_id, Cancelled(name=name), force=True)


@contextmanager
def sharing_time_limit() -> Iterator[None]:
    """Makes the time limits of the runs in the block count from now, because they share one job."""
    with ExitStack() as restore:
        restore.callback(_job_began.reset, _job_began.set(time.monotonic()))
        yield


@contextmanager
def handling(number: signal.Signals, handler: Callable[[], object]) -> Iterator[None]:
    """Calls `handler` on a signal. Python gives signals only to the main thread, so in another this does nothing."""
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            earlier = signal.signal(number, lambda *_: handler())
            restore.callback(signal.signal, number, earlier)
        yield


@contextmanager
def expecting_warning(handler: Callable[[], object]) -> Iterator[None]:
    """Calls `handler` on SIGUSR1, by which Slurm and a pod's first process warn that the job is about to end."""
    with handling(signal.SIGUSR1, handler), ExitStack() as cleanup:
        if pid_file := os.environ.get(PID_FILE_VARIABLE):
            Path(pid_file).write_text(str(os.getpid()))
            cleanup.callback(Path(pid_file).unlink, missing_ok=True)
        yield


@contextmanager
def _holding_back_suspension() -> Iterator[Callable[[], bool]]:
    """Yields a test for a suspension. Prefect would act on it before any task, even in the middle of an update."""
    context = FlowRunContext.get()
    assert context
    request = context.flow_run_suspension_request
    with context.model_copy(update={"flow_run_suspension_request": type(request)()}), polling_suspension() as seen:
        yield lambda: request.is_requested() or seen.is_set()


@contextmanager
def polling_suspension() -> Iterator[threading.Event]:
    """Yields a flag that is set once the deployed run is suspended. Prefect's own event may be lost on SQLite."""
    seen = threading.Event()
    ended = threading.Event()

    def poll() -> None:
        while not ended.wait(_POLL_SECONDS):
            state = _deployed_state()
            if state and state.name == "Suspended":
                seen.set()

    if _deployed_run():
        threading.Thread(target=copy_context().run, args=[poll], daemon=True).start()
    try:
        yield seen
    finally:
        ended.set()


def _deployed_run() -> UUID | None:
    """Returns the flow run that a worker started this process for. The training flow may be a subflow of it."""
    value = os.environ.get("PREFECT__FLOW_RUN_ID")
    return UUID(value) if value else None


def _deployed_state() -> State[Any] | None:
    if deployed := _deployed_run():
        with _own_client() as client:
            return client.read_flow_run(deployed).state
    return None


@contextmanager
def _own_client() -> Iterator[SyncPrefectClient]:
    """Yields a new client, because a signal may come in the middle of a call by the shared one. It only logs errors."""
    try:
        with get_client(httpx_settings={"timeout": 10}, sync_client=True) as client:
            yield client
    except (httpx.HTTPError, PrefectException):
        logging.getLogger(__name__).warning("Prefect could not be reached.", exc_info=True)
