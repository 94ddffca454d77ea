"""Both ends of each rank's second line to the flow, over which it writes a snapshot while it runs other commands."""

import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path

from rl_core.errors import RunFailed, describe
from rl_core.trainer.ranks import wire


def serve_saves(line: Connection, save_snapshot: Callable[[Path], None]) -> None:
    """Starts the rank's thread that writes a snapshot whenever the flow asks."""

    def serve() -> None:
        with line, suppress(EOFError, OSError):
            while True:
                folder = Path(wire.receive(line)["path"])
                wire.send(line, error=_error_of(save_snapshot, folder))

    threading.Thread(target=serve, name="checkpoint", daemon=True).start()


def save_on_ranks(lines: Mapping[int, Connection], folder: Path, hang_timeout_s: float) -> None:
    """Has every rank write its snapshot, and waits until all have. A folder that stops growing is a hang."""
    for line in lines.values():
        with suppress(OSError):  # A dead rank is reported below.
            wire.send(line, path=str(folder))
    writing = dict(lines)
    errors = {}
    written = 0
    while writing:
        answered = wait(list(writing.values()), hang_timeout_s)
        for rank in [rank for rank, line in writing.items() if line in answered]:
            errors[rank] = _receive_error(rank, writing.pop(rank))
        if not answered:
            before = written
            written = sum(file.stat().st_size for file in folder.glob("*.distcp"))
            if written == before:
                raise RunFailed(f"The trainer wrote nothing for {hang_timeout_s:g} s (cluster.hang_timeout_s).")
    if error := next(filter(None, errors.values()), None):  # Every rank reports the first one's error.
        raise RunFailed(error)


def _error_of(save_snapshot: Callable[[Path], None], folder: Path) -> str | None:
    try:
        save_snapshot(folder)
    except Exception as error:
        traceback.print_exc()
        return describe(error)[-4000:]
    return None


def _receive_error(rank: int, line: Connection) -> str | None:
    try:
        error: str | None = wire.receive(line)["error"]
    except (EOFError, OSError):
        raise RunFailed(f"Trainer rank {rank} died.") from None
    return error
