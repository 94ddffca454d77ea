"""A real rank whose `save` acts out the fault that the folder's name says."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from rl_core.trainer.megatron import MegatronTrainer
from rl_core.trainer.ranks import rank

SLOW_SECONDS = 8


def wait_for_release(folder):
    while not folder.exists():
        time.sleep(0.1)


def hang_in_python(trainer, folder):
    wait_for_release(folder)


def hang_in_native_code(trainer, folder):
    """Holds the interpreter lock while it opens a pipe, which blocks until the test opens the other end."""
    os.mkfifo(folder)
    while ctypes.PyDLL(None).open(bytes(folder), os.O_RDONLY) < 0:
        pass


def stop(trainer, folder):
    os.kill(os.getpid(), signal.SIGSTOP)


def run_packs_slowly(trainer, folder):
    for _ in range(SLOW_SECONDS * 5):
        trainer.check()
        time.sleep(0.2)


def write_slowly(trainer, folder):
    for _ in range(SLOW_SECONDS * 5):
        folder.write_bytes(bytes(2**17))
        time.sleep(0.2)


def read_slowly(trainer, folder):
    folder.write_bytes(bytes(2**17))
    for _ in range(SLOW_SECONDS * 5):
        folder.read_bytes()
        time.sleep(0.2)


def save(trainer, folder):
    """Rank 1 has the fault. Rank 0 waits for it inside a collective, or outside one as it would with NCCL."""
    fault, _, waiting = folder.name.partition("-")
    if dist.get_rank() == 1:
        globals()[fault](trainer, folder)
    if waiting == "outside" and dist.get_rank() == 0:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        wait_for_release(folder)
        work.wait()
    else:
        dist.all_reduce(torch.ones(1))


if __name__ == "__main__":
    MegatronTrainer.save = save
    sys.exit(rank.serve(Path(sys.argv[1]), sys.argv[2]))
