"""A rank whose second snapshot meets the fault in `DISK_FAULT`, on rank 1 and after its first file."""

import errno
import os
import signal
import sys
from pathlib import Path

from torch.distributed.checkpoint import FileSystemWriter

from rl_core.trainer.ranks.rank import serve
from rl_core.trainer.state import checkpoint_files


def write_data(self, *arguments, real=FileSystemWriter.write_data):
    written = real(self, *arguments)
    if os.environ["RANK"] == "1" and "step-000002" in str(self.path):
        if os.environ["DISK_FAULT"] == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return written


if __name__ == "__main__":
    checkpoint_files.PIECE_BYTES = 50_000
    checkpoint_files.FILE_BYTES = 100_000
    FileSystemWriter.write_data = write_data
    sys.exit(serve(Path(sys.argv[1]), sys.argv[2]))
