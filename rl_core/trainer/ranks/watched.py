"""The rank's side of watching for hangs: it starts the watcher, and answers it from a thread."""

import faulthandler
import os
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import torch.distributed as dist

from rl_core.system.machine import python_module
from rl_core.trainer.ranks import wire
from rl_core.trainer.ranks.watcher import DUMP_SIGNAL


def start_watcher(flow: Connection) -> None:
    """Starts this process's watcher, and hands it a connection to the flow. The watcher ends when either does."""
    own_end, watchers_end = Pipe()
    with tempfile.TemporaryFile() as file:
        dump = os.dup(file.fileno())
    faulthandler.register(DUMP_SIGNAL, dump)
    descriptors = [flow.fileno(), watchers_end.fileno(), dump]
    subprocess.Popen(
        [*python_module("rl_core.trainer.ranks.watcher"), str(os.getpid()), *map(str, descriptors)],
        pass_fds=descriptors,
        env={name: value for name, value in os.environ.items() if name != "RANK"},  # It must not pass for a rank.
        start_new_session=True,  # A signal that stops the rank's process group must not stop the watcher.
    )
    watchers_end.close()
    threading.Thread(target=_answer, args=[own_end], daemon=True).start()


def _answer(watcher: Connection) -> None:
    with suppress(EOFError, OSError):
        while True:
            watcher.recv_bytes()
            wire.send(watcher, stack=_main_stack(), collectives=_count_collectives())


def _main_stack() -> list[str]:
    """Returns the main thread's stack, with the most recent call first."""
    frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    return [f'File "{frame.filename}", line {frame.lineno} in {frame.name}: {frame.line}' for frame in frames[::-1]]


def _count_collectives() -> dict[str, int]:
    """Returns how many collectives this rank has begun in each of its groups.

    Pipeline groups are left out, because their members send and receive unequal numbers of messages.
    """
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    return {
        group.group_name: group._get_sequence_number_for_group()
        for group in groups
        if group.size() > 1 and "PIPELINE" not in group.group_desc
    }
