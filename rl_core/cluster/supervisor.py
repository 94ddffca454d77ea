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

import psutil

from rl_core.config.secrets import scrub

GRACE_SECONDS = 5
_SET_CHILD_SUBREAPER = 36


def supervise(command: list[str]) -> int:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)  # orphans stay our descendants, and can be found
    done = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: done.set())
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    except OSError as error:
        print(f"Error: cannot start {command[0]}: {error.strerror}", file=sys.stderr)
        return 127

    def await_input_end() -> None:
        while os.read(0, 1024):
            pass
        done.set()

    threading.Thread(target=await_input_end, daemon=True).start()
    copier = threading.Thread(target=_copy_without_secrets, args=[child.stdout], daemon=True)
    copier.start()
    while (status := child.poll()) is None and not done.wait(0.1):
        pass
    for ending in (signal.SIGTERM, signal.SIGKILL):
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with suppress(psutil.Error):
                process.send_signal(ending)
        psutil.wait_procs(descendants, GRACE_SECONDS)
    copier.join(GRACE_SECONDS)
    if status is not None and status < 0:
        print(f"Error: killed by {signal.Signals(-status).name}", file=sys.stderr)
    return 0 if status is None else status if status >= 0 else 128 - status


def _copy_without_secrets(output: BufferedReader) -> None:
    while line := output.readline(2**20):
        with suppress(OSError):  # a full disk must not leave the child blocked on its pipe
            os.write(1, scrub(line.decode(errors="surrogateescape")).encode(errors="surrogateescape"))


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1:]))
