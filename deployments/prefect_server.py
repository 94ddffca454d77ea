"""Finds or starts a command's Prefect server: the user's own, or else one on the database in `WINNOW_HOME`."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

from filelock import FileLock

from rl_core.cluster.children import Child, ProcessMonitor, answers, free_port
from rl_core.config.secrets import scrub
from rl_core.errors import BadInput, Interrupted
from rl_core.system.machine import home, python_module

_STARTUP_SECONDS = 300


def start_prefect(
    monitor: ProcessMonitor, port: int, *, lasting: bool, meanwhile: Callable[[], object] = lambda: None
) -> str:
    """Starts a Prefect server, and returns the address of its API.

    Only a `lasting` server has the UI, the scheduler and automations. `meanwhile` is called while the server starts.
    """
    folder = home() / "prefect"
    url = f"http://127.0.0.1:{port}/api"
    folder.mkdir(parents=True, exist_ok=True)
    command = [*python_module("uvicorn"), "--factory", "prefect.server.api.server:create_app"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--log-level", "warning", "--lifespan", "on"]
    environment = {
        "PREFECT_HOME": str(folder),
        "PREFECT_API_URL": url,
        "PREFECT__SERVER_FINAL": "1",
        "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
        "PREFECT_SERVER_DATABASE_CONNECTION_TIMEOUT": "60",
    }
    if lasting:
        environment["PREFECT_SERVER_UI_STATIC_DIRECTORY"] = str(folder / "ui")
    else:
        environment |= {"PREFECT__SERVER_EPHEMERAL": "1", "PREFECT_UI_ENABLED": "0"}
    with FileLock(folder / "lock"):  # two servers must not both create the tables
        monitor.add(Child("The Prefect server", command, home() / "logs" / "prefect.log", environment))
        meanwhile()
        monitor.wait_for(partial(answers, f"{url}/health"), _STARTUP_SECONDS, "the Prefect server")
    if lasting:
        (folder / "address").write_text(url)
    return url


def configured_api() -> str | None:
    """Returns the API address that `PREFECT_API_URL` or the active Prefect profile sets, if any."""
    from prefect.settings import get_current_settings

    return get_current_settings().api.url


def stack_api() -> str | None:
    """Returns the API address of a `winnow up` that is running on this `WINNOW_HOME`, if any."""
    with suppress(FileNotFoundError):
        url = (home() / "prefect" / "address").read_text()
        return url if answers(f"{url}/health") else None
    return None


@contextmanager
def prefect_api(meanwhile: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Makes the flows in the block report to a server, and starts a temporary one if there is none.

    `meanwhile` is called before the block in either case, and overlaps with the server's start.
    """
    with closing(ProcessMonitor()) as monitor:
        if url := configured_api() or stack_api():
            meanwhile()
        else:
            url = start_prefect(monitor, free_port(), lasting=False, meanwhile=meanwhile)
        with using_api(url):
            from tasks.runtime.interruption import Cause, RunInterrupted

            try:
                yield
            except RunInterrupted as interrupted:
                # Slurm sends SIGTERM to a job that it cancels, and to one that it requeues by itself.
                wants_restart = interrupted.cause in (Cause.PREEMPTED, Cause.OUT_OF_TIME)
                message = f"{interrupted} Resuming it goes on from its latest checkpoint."
                raise Interrupted(message, wants_restart=wants_restart) from None
            finally:
                _flush()


@contextmanager
def using_api(url: str) -> Iterator[None]:
    """Points Prefect at the server at `url`, and refuses a server that does not answer."""
    from prefect import get_client
    from prefect.settings import PREFECT_API_URL, temporary_settings

    os.environ["PREFECT_API_URL"] = url
    with temporary_settings({PREFECT_API_URL: url}):
        with get_client(sync_client=True) as client:
            if problem := client.api_healthcheck():
                raise BadInput(scrub(f"The Prefect server at {url} does not answer: {problem}. See PREFECT_API_URL."))
        yield


def _flush() -> None:
    """Sends the events and logs that Prefect still has queued."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    for worker in (EventsWorker, APILogWorker):
        worker.drain_all(timeout=10)
