"""A small process beside each rank: `python -m rl_core.trainer.ranks.watcher PID FLOW_FD RANK_FD DUMP_FD`.

It tells the flow when the rank reads or writes, and what the rank is doing when the flow asks. It is a process of
its own, because a rank that is stopped, or is stuck in native code, can say nothing. It imports no torch.
"""

import ctypes
import json
import os
import signal
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil

DUMP_SIGNAL = signal.SIGUSR2
"""On this signal, the rank writes its threads' stacks to the dump file."""
ANSWER_SECONDS = 3
_POLL_SECONDS = 1
_BUSY_BYTES = 2**16
"""A rank that moves this much between two polls is reading or writing. Logs and heartbeats stay far below it."""


def watch(rank: psutil.Process, flow: Connection, inside: Connection, dump: int) -> None:
    """Serves the flow until it or the rank ends. `inside` leads to a thread of the rank."""
    moved = _bytes_moved(rank)
    while True:
        ready = wait([flow, inside], _POLL_SECONDS)
        if inside in ready:
            inside.recv_bytes()  # This is a late answer, unless it raises because the rank has ended.
        if flow in ready:
            question = json.loads(flow.recv_bytes())["ask"]
            answer = _look(rank, inside) if question == "look" else _force_dump(rank, dump)
            flow.send_bytes(json.dumps(answer).encode())
        before = moved
        moved = _bytes_moved(rank)
        if moved - before >= _BUSY_BYTES:
            flow.send_bytes(json.dumps({"progress": True}).encode())


def _bytes_moved(rank: psutil.Process) -> int:
    """Counts what the rank and its helpers have read and written, through system calls or through mapped files."""
    total = 0
    for process in [rank, *rank.children(recursive=True)]:
        if process.pid != os.getpid() and hasattr(process, "io_counters"):
            with suppress(psutil.Error):
                counters = process.io_counters()
                total += counters.read_chars + counters.write_chars + counters.read_bytes + counters.write_bytes
    return total


def _look(rank: psutil.Process, inside: Connection) -> dict[str, Any]:
    """Asks the rank for its stack and its counts of collectives, which does not disturb it."""
    if rank.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
        return {"state": "stopped"}
    inside.send_bytes(b"look")
    if not inside.poll(ANSWER_SECONDS):
        return {"state": "native"}
    return {"state": "running", **json.loads(inside.recv_bytes())}


def _force_dump(rank: psutil.Process, dump: int) -> dict[str, Any]:
    """Gets the stacks from a signal handler, which needs no interpreter lock. A stopped rank must go on for that."""
    _signal_main_thread(rank)
    rank.resume()
    time.sleep(ANSWER_SECONDS)
    threads = os.pread(dump, os.fstat(dump).st_size, 0).decode(errors="replace")
    main_thread = threads.strip().rpartition("\n\n")[2]
    return {"stack": [line.strip() for line in main_thread.splitlines() if line.startswith("  File ")]}


def _signal_main_thread(rank: psutil.Process) -> None:
    """If another thread took the signal, the main thread could move on before its stack is written."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "tgkill"):
        libc.tgkill(rank.pid, rank.pid, DUMP_SIGNAL)
    else:
        rank.send_signal(DUMP_SIGNAL)


if __name__ == "__main__":
    pid, flow_fd, rank_fd, dump_fd = map(int, sys.argv[1:])
    with suppress(EOFError, ConnectionError, KeyboardInterrupt, psutil.NoSuchProcess):
        watch(psutil.Process(pid), Connection(flow_fd), Connection(rank_fd), dump_fd)
