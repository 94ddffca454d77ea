"""Runs a command until standard input closes, then ends it and all that it started.

The process that holds the other end of that pipe cannot die without closing it, not even by SIGKILL. Unlike a
parent-death signal, this reaches grandchildren, crosses ssh, and does not depend on which thread made the child.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from io import BufferedReader
from pathlib import Path

import psutil

from rl_core.config.secrets import scrub

GRACE_SECONDS = 5
TERMINATED_STATUS = 128 + signal.SIGTERM
_OUTLAST = "--outlast-sigterm"
_SET_CHILD_SUBREAPER = 36


def outlasting_sigterm(command: list[str], notice: Path = Path(os.devnull)) -> list[str]:
    """Returns the supervisor's arguments for a command that a run needs while it saves.

    Slurm sends SIGTERM to every process of a job. This command and its descendants never get that signal, and are
    stopped with SIGINT. The supervisor creates the file `notice` instead, for a flow that was not signalled itself.
    """
    return [_OUTLAST, str(notice), *command]


def supervise(command: list[str], notice: Path | None = None) -> int:
    """Runs a command until it ends, input closes or SIGTERM arrives. Returns the exit status as a shell would.

    The status is 0 if the command was still running when the input closed. With `notice`, it outlasts SIGTERM.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)  # orphans stay our descendants, and can be found
    stop_requested = threading.Event()
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: _leave_notice(notice) if notice else terminated.set())
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it, and so would the command.
    try:
        child = _start(command, blocked={signal.SIGTERM} if notice else set())
    except OSError as error:
        print(f"Error: cannot start {command[0]}: {error.strerror}", file=sys.stderr)
        return 127

    threading.Thread(target=_stop_when_input_closes, args=[stop_requested], daemon=True).start()
    copier = threading.Thread(target=_copy_without_secrets, args=[child.stdout], daemon=True)
    copier.start()
    status = child.poll()
    while status is None and not terminated.is_set() and not stop_requested.wait(0.1):
        status = child.poll()
    _end_descendants(signal.SIGINT if notice else signal.SIGTERM)
    copier.join(GRACE_SECONDS)

    if terminated.is_set():
        status = -signal.SIGTERM
    if status is None:
        return 0
    if status < 0:
        signal_number = -status
        print(f"Error: killed by {signal.Signals(signal_number).name}", file=sys.stderr)
        return 128 + signal_number
    return status


def _start(command: list[str], blocked: set[signal.Signals]) -> subprocess.Popen[bytes]:
    """Starts the command with these signals blocked. Its descendants inherit that, whatever handlers they set."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
    try:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def _leave_notice(notice: Path) -> None:
    with suppress(OSError):
        notice.write_bytes(b"")


def _stop_when_input_closes(stop_requested: threading.Event) -> None:
    while os.read(0, 1024):
        pass
    stop_requested.set()


def _end_descendants(request: signal.Signals) -> None:
    """Asks every descendant to end, and kills those that outlast the grace period."""
    for signal_number in (request, signal.SIGKILL):
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with suppress(psutil.Error):
                process.send_signal(signal_number)
        psutil.wait_procs(descendants, GRACE_SECONDS)


def _copy_without_secrets(output: BufferedReader) -> None:
    """Copies the child's output to standard output, with credentials hidden."""
    while line := output.readline(2**20):
        with suppress(OSError):  # a full disk must not leave the child blocked on its pipe
            text = scrub(line.decode(errors="surrogateescape"))
            os.write(1, text.encode(errors="surrogateescape"))


if __name__ == "__main__":
    if sys.argv[1] == _OUTLAST:
        sys.exit(supervise(sys.argv[3:], notice=Path(sys.argv[2])))
    sys.exit(supervise(sys.argv[1:]))
