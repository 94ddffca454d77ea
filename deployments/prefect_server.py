"""Finds or starts a command's Prefect server: the user's own, or else one on the database in `WINNOW_HOME`."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import httpx
from filelock import FileLock

from rl_core.cluster.children import Child, ProcessMonitor, answers, free_port
from rl_core.cluster.supervisor import outlasting_sigterm
from rl_core.config.secrets import scrub
from rl_core.errors import BadInput, Interrupted
from rl_core.system.files import atomic
from rl_core.system.machine import home, python_module
from tasks.runtime.up import publish_address, running_address

_STARTUP_SECONDS = 300


@dataclass(frozen=True)
class PrefectApi:
    """Says how to reach a Prefect server."""

    url: str
    password: str | None = field(default=None, repr=False)
    """Prefect's `USER:PASSWORD`. Without one, the user's own settings apply."""

    def environment(self) -> dict[str, str]:
        """Returns the variables that point Prefect's clients at this server."""
        variables = {"PREFECT_API_URL": self.url, "PREFECT_API_AUTH_STRING": self.password}
        return {name: value for name, value in variables.items() if value}


def start_prefect(
    monitor: ProcessMonitor, port: int, *, lasting: bool, meanwhile: Callable[[], object] = lambda: None
) -> PrefectApi:
    """Starts a Prefect server that needs a password.

    Only a `lasting` server has the UI, the scheduler and automations. `meanwhile` is called while the server starts.
    """
    folder = home() / "prefect"
    folder.mkdir(parents=True, exist_ok=True)
    password = _lasting_password() if lasting else _new_password()
    api = PrefectApi(f"http://127.0.0.1:{port}/api", password)
    command = [*python_module("uvicorn"), "--factory", "prefect.server.api.server:create_app"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--log-level", "warning", "--lifespan", "on"]
    environment = api.environment() | {
        "PREFECT_HOME": str(folder),
        "PREFECT__SERVER_FINAL": "1",
        "PREFECT_SERVER_API_AUTH_STRING": password,
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"http://127.0.0.1:{port},http://localhost:{port}",
        "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
        "PREFECT_SERVER_DATABASE_CONNECTION_TIMEOUT": "60",
    }
    if lasting:
        environment["PREFECT_SERVER_UI_STATIC_DIRECTORY"] = str(folder / "ui")
    else:
        environment |= {"PREFECT__SERVER_EPHEMERAL": "1", "PREFECT_UI_ENABLED": "0"}
    log = home() / "logs" / "prefect.log"
    with FileLock(folder / "lock"):  # two servers must not both create the tables
        monitor.add(Child("The Prefect server", outlasting_sigterm(command), log, environment))
        meanwhile()
        monitor.wait_for(partial(answers, f"{api.url}/health"), _STARTUP_SECONDS, "the Prefect server")
    if lasting:
        publish_address("prefect", api.url)
    return api


def _new_password() -> str:
    return f"winnow:{secrets.token_hex(24)}"


def _password_file() -> Path:
    return home() / "prefect" / "password"


def _lasting_password() -> str:
    """Returns the password of `winnow up`. It is kept between starts, unless others could have read it."""
    file = _password_file()
    with suppress(OSError):
        status = file.stat()
        is_private = status.st_uid == os.getuid() and not status.st_mode & 0o077
        if is_private and status.st_size:
            return file.read_text()
    password = _new_password()
    with atomic(file) as path:
        path.touch(mode=0o600)
        path.write_text(password)
    return password


def find_api() -> PrefectApi | None:
    """Returns the server that `PREFECT_API_URL` or the active profile names, or else that of `winnow up`, if any."""
    from prefect.settings import get_current_settings

    configured = get_current_settings().api.url
    stack = _stack_api()
    if not configured:
        return stack
    names_stack = stack and configured.rstrip("/").replace("//localhost:", "//127.0.0.1:") == stack.url
    return stack if names_stack else PrefectApi(configured)


def _stack_api() -> PrefectApi | None:
    """Returns the server of a `winnow up` that this user runs on this host and this `WINNOW_HOME`, if any."""
    url = running_address("prefect")
    with suppress(OSError):
        if url and answers(f"{url}/health"):
            return PrefectApi(url, _password_file().read_text())
    return None


@contextmanager
def prefect_api(meanwhile: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Makes the flows in the block report to a server, and starts a temporary one if there is none.

    `meanwhile` is called before the block in either case, and overlaps with the server's start.
    """
    with closing(ProcessMonitor()) as monitor:
        if api := find_api():
            meanwhile()
        else:
            api = start_prefect(monitor, free_port(), lasting=False, meanwhile=meanwhile)
        with using_api(api):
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
def using_api(api: PrefectApi) -> Iterator[None]:
    """Points Prefect at a server, here and in child processes."""
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

    os.environ |= api.environment()
    settings: dict[Any, str] = {PREFECT_API_URL: api.url}
    if api.password:
        settings[PREFECT_API_AUTH_STRING] = api.password
    with temporary_settings(settings):
        _check_access(api.url)
        yield


def _check_access(url: str) -> None:
    """Refuses a server that does not answer, or that does not accept the credentials."""
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if problem := client.api_healthcheck():
            raise BadInput(scrub(f"The Prefect server at {url} does not answer: {problem}. See PREFECT_API_URL."))
        try:
            client.hello()
        except httpx.HTTPStatusError as error:
            if error.response.status_code == HTTPStatus.UNAUTHORIZED:
                advice = "Set PREFECT_API_AUTH_STRING, which `winnow up` prints for its own server."
                raise BadInput(scrub(f"The Prefect server at {url} refuses these credentials. {advice}")) from None


def _flush() -> None:
    """Sends the events and logs that Prefect still has queued."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    for worker in (EventsWorker, APILogWorker):
        worker.drain_all(timeout=10)
