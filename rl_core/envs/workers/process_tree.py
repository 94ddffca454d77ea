"""Keeps track of the programs that a worker starts, so that they can be killed with it."""

import ctypes
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_SET_CHILD_SUBREAPER = 36
_AWAITING_AN_ANSWER = (psutil.CONN_ESTABLISHED, psutil.CONN_SYN_SENT)


def become_root() -> None:
    """Gives this process a group of its own. On Linux, it also adopts the descendants that lose their parent."""
    os.setpgid(0, 0)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)


def kill_tree(root: psutil.Process) -> None:
    """Kills a process that has called `become_root`, and all that it started. If it is dead, its group is killed."""
    if not root.is_running() and psutil.pid_exists(root.pid):  # another process has its id now
        return
    _signal_group(root.pid, signal.SIGSTOP)  # so that it starts nothing more
    descendants = []
    with suppress(psutil.Error):
        descendants = root.children(recursive=True) if _may_have_children(root.pid) else []
    for process in descendants:
        with suppress(psutil.Error):
            process.kill()
    _signal_group(root.pid, signal.SIGKILL)


def end_descendants() -> None:
    """Kills all that this process has started, and waits until it is gone. It must have called `become_root`."""
    with suppress(ChildProcessError):  # It has no child left.
        while True:
            if os.waitpid(-1, os.WNOHANG) != (0, 0):
                continue
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
            os.waitpid(-1, 0)


def _may_have_children(pid: int) -> bool:
    """Asks Linux about one process. psutil reads all of the machine's, which is too slow to do for every rollout."""
    try:
        return any((thread / "children").read_text() for thread in Path(f"/proc/{pid}/task").iterdir())
    except OSError:
        return True


def _signal_group(group: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def waits_on_network(process: psutil.Process, *, is_responsive: bool) -> bool:
    """Tells whether a process is idle, runs no program, and has a connection to a server.

    One whose event loop is responsive counts as idle, although it is awake for an instant at each beat.
    """
    with suppress(psutil.Error):
        is_idle = (is_responsive or process.status() == psutil.STATUS_SLEEPING) and not process.children()
        return is_idle and any(each.status in _AWAITING_AN_ANSWER for each in process.net_connections("tcp"))
    return False
