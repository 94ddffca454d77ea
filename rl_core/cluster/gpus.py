"""Shares a host's GPUs among the runs of a process pool. A claim is a file lock, so it ends with its process."""

import fcntl
import os
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

LOCKS = Path("/tmp/winnow-gpus")  # the same for every user and every WINNOW_HOME on the host


def host_gpus() -> list[str]:
    """Lists the GPUs that this process may use.

    It asks no CUDA library, because that would fix this process's devices before it has claimed any.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return [device.strip() for device in visible.split(",") if device.strip()]
    try:
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):
        return []


def try_claim(devices: list[str], count: int, holder: ExitStack) -> list[str] | None:
    """Claims `count` free devices until `holder` closes, or returns None if there are too few.

    It takes all of them or none, so that two waiting runs never hold a part each.
    """
    with suppress(FileExistsError):
        LOCKS.mkdir()
        LOCKS.chmod(0o1777)
    with ExitStack() as mutex, ExitStack() as claims:
        _lock("turn", mutex, fcntl.LOCK_EX)  # one process claims at a time
        taken: list[str] = []
        for device in devices:
            if len(taken) < count:
                with suppress(BlockingIOError):
                    _lock(device.replace("/", "-"), claims, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    taken.append(device)
        if len(taken) < count:
            return None
        holder.enter_context(claims.pop_all())
        return taken


def _lock(name: str, holder: ExitStack, mode: int) -> None:
    """Locks the file of this name until `holder` closes."""
    path = LOCKS / name
    with suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o644)
    file = holder.enter_context(path.open("rb"))
    fcntl.flock(file, mode)
