"""What the pretend GPU knows: which storages it holds, which copies are under way, and what it has counted."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage

CUDA = torch.device("cuda", 0)
_TORCH_FOLDER = Path(torch.__file__).parent
_LIBRARY_FOLDERS = (f"{_TORCH_FOLDER}/", f"{_TORCH_FOLDER.with_name('triton')}/", f"{Path(__file__).parent}/")


class Placement(threading.local):
    """Where the current call of this thread puts new tensors. True is the GPU, and False is the host."""

    asked: bool | None = None
    """The call named this device."""
    implied: bool | None = None
    """The call's arguments are on this device, so the tensors that torch makes inside it are too."""


class Gpu:
    def __init__(self, backing: torch.device) -> None:
        self.backing = backing
        self.present = True
        self.placement = Placement()
        self.live = 0
        """The bytes in this device's storages."""
        self.peak = 0
        self.syncs: Counter[str] = Counter()
        """How often the host waited for the device, by cause and line."""
        self.kernels: Counter[str] = Counter()
        """How often each operator and each Triton kernel ran on the device."""
        self.on_kernel: Callable[[Any, tuple[Any, ...], list[Tensor], list[Tensor]], None] = lambda *_: None
        """It gets each operator, Triton kernel or stand-in's name, with its arguments, its inputs and its outputs."""
        self.nccl_groups: set[str] = set()
        """The names of the process groups that refuse host tensors."""
        self._downloads: list[tuple[Tensor, Tensor]] = []

    def hold(self, storage: UntypedStorage) -> None:
        """Marks a storage as being on this device, and counts its present size."""
        if not hasattr(storage, "allocation"):
            storage.allocation = Allocation(self)
        storage.allocation.resize(storage.nbytes())

    def start_download(self, target: Tensor, values: Tensor) -> None:
        """Queues a non-blocking copy to the host. The target keeps its old values until the host waits."""
        self._downloads.append((target, values))

    def finish_downloads(self) -> None:
        with bare_torch(), torch.inference_mode():
            while self._downloads:
                target, values = self._downloads.pop(0)
                target.copy_(values)

    def wait(self, cause: str) -> None:
        """Records that the host waits for all of the device's work."""
        self.syncs[f"{cause} {caller()}"] += 1
        self.finish_downloads()

    def remove(self) -> None:
        """Turns the modes off in threads that are still running."""
        self.present = False


class Allocation:
    """A storage's share of the device's memory. It is an attribute of the storage, and so dies with it."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.size = 0

    def resize(self, size: int) -> None:
        self.gpu.live += size - self.size
        self.gpu.peak = max(self.gpu.peak, self.gpu.live)
        self.size = size

    def __del__(self) -> None:
        self.resize(0)


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def on_gpu(tensor: Tensor) -> bool:
    return hasattr(storage_of(tensor), "allocation")


def is_pinned(tensor: Tensor) -> bool:
    return hasattr(storage_of(tensor), "pinned")


def pin(tensor: Tensor) -> Tensor:
    storage_of(tensor).pinned = True
    return tensor


def require_memory(tensors: Iterable[Tensor], kernel: object) -> None:
    """Raises if a kernel would touch a tensor whose storage has been emptied."""
    for tensor in tensors:
        if tensor.numel() and not storage_of(tensor).nbytes():
            raise RuntimeError(f"CUDA error: an illegal memory access was encountered ({kernel} at {caller()})")


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Returns the tensors among these values, and those in their lists and tuples."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def caller() -> str:
    """Returns the innermost line outside torch, Triton and this package."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame = frame.f_back
    return f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}"


@contextmanager
def bare_torch() -> Iterator[None]:
    """Turns both modes off, so that tensors show where they really are."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield
