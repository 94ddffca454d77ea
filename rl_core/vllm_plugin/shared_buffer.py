"""A buffer that two processes on one device both see: by CUDA IPC on a GPU, and in shared memory on a CPU.

Its handle is plain JSON, so the process that opens it unpickles nothing.
"""

import os
import socket
from typing import Any

import torch
from torch import Tensor

type Handle = dict[str, Any]


def place_of(device: torch.device) -> str:
    """Names a device in a way that every process agrees on, whichever GPUs it can see."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else socket.gethostname()


class SharedBuffer:
    """The owner's side. It must outlive every use of its handle."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.handle: Handle
        if device.type == "cuda":
            torch.cuda.empty_cache()  # A buffer inside a larger cached block would keep all of that for good.
            self.bytes = torch.empty(size, dtype=torch.uint8, device=device)
            _, *parts = self.bytes.untyped_storage()._share_cuda_()  # The first is the GPU's number in this process.
            self.handle = {"cuda": [part.hex() if isinstance(part, bytes) else part for part in parts]}
        else:
            self._file = os.fdopen(os.memfd_create("winnow-weights"), "r+b")  # It has no name, so it cannot be left.
            self._file.truncate(size)
            self.handle = {"process": os.getpid(), "descriptor": self._file.fileno(), "size": size}
            self.bytes = open_buffer(self.handle, device)


def open_buffer(handle: Handle, device: torch.device) -> Tensor:
    if device.type == "cuda":
        parts = [bytes.fromhex(part) if isinstance(part, str) else part for part in handle["cuda"]]
        storage = torch.UntypedStorage._new_shared_cuda(device.index, *parts)
        return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
    path = f"/proc/{handle['process']:d}/fd/{handle['descriptor']:d}"
    return torch.from_file(path, shared=True, size=handle["size"], dtype=torch.uint8)
