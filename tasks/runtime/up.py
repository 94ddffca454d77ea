"""The files by which other commands find the `winnow up` that is running on this `WINNOW_HOME`."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from rl_core.errors import BadInput
from rl_core.system.files import write_text
from rl_core.system.machine import home

type Service = Literal["prefect", "mlflow"]


@contextmanager
def being_up() -> Iterator[None]:
    """Marks this process as the home's `winnow up` while the block runs. The mark goes however the process ends."""
    home().mkdir(parents=True, exist_ok=True)
    try:  # A reader of an address holds the lock for an instant, so this waits a little.
        lock = FileLock(home() / "up.lock").acquire(timeout=1)
    except Timeout:
        raise BadInput(f"`winnow up` is already running on {home()}.") from None
    with lock:
        _address_file("prefect").unlink(missing_ok=True)
        _address_file("mlflow").unlink(missing_ok=True)
        yield


def publish_address(service: Service, url: str) -> None:
    write_text(_address_file(service), url)


def running_address(service: Service) -> str | None:
    """Returns a server's address while `winnow up` runs. Afterwards, somebody else's server may have that port."""
    with suppress(OSError):
        if _is_up():
            return _address_file(service).read_text()
    return None


def _address_file(service: Service) -> Path:
    return home() / service / "address"


def _is_up() -> bool:
    with (home() / "up.lock").open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
