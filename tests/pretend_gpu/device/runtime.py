"""Stands in for `torch.cuda`: one H100, whose streams all run in the order of the calls."""

import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch
from uuid import UUID
from weakref import WeakValueDictionary

import torch
from torch import UntypedStorage
from torch.distributed.checkpoint import filesystem

from .state import CUDA, Gpu

_PROPERTIES = SimpleNamespace(
    name="pretend GPU", major=9, minor=0, total_memory=79 * 2**30, multi_processor_count=132, uuid=UUID(int=100)
)
_CONSTANTS = {
    "is_available": True,
    "device_count": 1,
    "current_device": 0,
    "set_device": None,
    "_lazy_init": None,
    "empty_cache": None,
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "get_device_properties": _PROPERTIES,
    "get_device_name": _PROPERTIES.name,
    "get_device_capability": (_PROPERTIES.major, _PROPERTIES.minor),
    "set_rng_state": None,
    "stream": nullcontext(),
}
_MEGATRON_RANDOM = "megatron.core.tensor_parallel.random"


@contextmanager
def cuda_runtime(gpu: Gpu) -> Iterator[None]:
    queue = _queue_class(gpu)
    allocator = _Allocator(gpu)
    functions = {name: _returning(value) for name, value in _CONSTANTS.items()}
    functions |= {
        "Stream": queue,
        "Event": queue,
        "device": _DeviceGuard,
        "current_stream": _returning(queue()),
        "default_stream": _returning(queue()),
        "synchronize": lambda *_, **__: gpu.wait("synchronize"),
        "get_rng_state": lambda *_, **__: torch.get_rng_state(),
        "memory_allocated": lambda *_, **__: gpu.live,
        "max_memory_allocated": lambda *_, **__: gpu.peak,
        "reset_peak_memory_stats": lambda *_, **__: setattr(gpu, "peak", gpu.live),
        "mem_get_info": lambda *_, **__: (_PROPERTIES.total_memory - gpu.live, _PROPERTIES.total_memory),
        "set_per_process_memory_fraction": lambda fraction, *_: allocator.limit_to(fraction),
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **functions))
        stack.enter_context(patch.object(torch, "Generator", _Generator))
        stack.enter_context(patch.object(torch.accelerator, "current_accelerator", _returning(None)))
        stack.enter_context(patch.object(UntypedStorage, "resize_", _resize_storage))
        stack.enter_context(patch.object(gpu, "hold", allocator.hold))
        stack.enter_context(_shared_memory())
        stack.enter_context(patch.object(filesystem, "_OverlappingCpuLoader", _serial_loader))
        if _MEGATRON_RANDOM in sys.modules:  # Activation recompute reads CUDA's generators directly.
            stubs = dict.fromkeys(("_get_cuda_rng_state", "_set_cuda_rng_state"), _returning(None))
            stack.enter_context(patch.multiple(_MEGATRON_RANDOM, **stubs))
        yield


class _Allocator:
    """Raises as CUDA's allocator does, once a limit is set. Without one, tensors of any size can be measured."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.limit = math.inf
        self._hold = gpu.hold

    def limit_to(self, fraction: float) -> None:
        if not 0 <= fraction <= 1:
            raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
        self.limit = fraction * _PROPERTIES.total_memory

    def hold(self, storage: UntypedStorage) -> None:
        before = self.gpu.live
        self._hold(storage)
        if self.gpu.live > max(before, self.limit):
            raise torch.OutOfMemoryError(f"CUDA out of memory. {self.limit / 2**30:.2f} GiB allowed")


def _shared_memory() -> AbstractContextManager[Any]:
    """Stands in for CUDA IPC, with handles of the real form. This process also plays the one that opens them."""
    shared: WeakValueDictionary[bytes, UntypedStorage] = WeakValueDictionary()

    def share(storage: UntypedStorage) -> tuple[Any, ...]:
        if not hasattr(storage, "allocation"):
            raise RuntimeError("_share_cuda_: only available on CUDA")
        handle = os.urandom(64)
        shared[handle] = storage
        return CUDA.index, handle, storage.nbytes(), 0, b"/torch_counter", 0, os.urandom(64), True

    def open_shared(*arguments: Any) -> UntypedStorage:
        if list(map(type, arguments)) != [int, bytes, int, int, bytes, int, bytes, bool]:
            raise TypeError(f"_new_shared in CUDA mode got an invalid combination of arguments: {arguments}")
        if arguments[1] not in shared:
            raise RuntimeError("CUDA error: invalid resource handle")
        return shared[arguments[1]]

    return patch.multiple(UntypedStorage, _share_cuda_=share, _new_shared_cuda=staticmethod(open_shared))


def _queue_class(gpu: Gpu) -> type:
    class Queue:
        """A stream or an event."""

        device = CUDA

        def __init__(self, *_: Any, **__: Any) -> None:
            self.record()

        def record(self, stream: Any = None) -> None:
            self.seconds = time.perf_counter()

        def record_event(self, event: Any = None) -> "Queue":
            return event or Queue()

        def elapsed_time(self, end: "Queue") -> float:
            return 1000 * (end.seconds - self.seconds)

        def synchronize(self) -> None:
            gpu.wait("synchronize")

        def query(self) -> bool:
            gpu.finish_downloads()
            return True

        def wait(self, other: Any = None) -> None:
            """Does nothing, because the device's work is already in order."""

        def wait_stream(self, stream: Any) -> None:
            self.wait(stream)

        def wait_event(self, event: Any) -> None:
            self.wait(event)

    return Queue


class _DeviceGuard(nullcontext):
    """Stands in for `torch.cuda.device`, which torch also uses as a type."""


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    """A CPU's generator that reports the device that it was made for."""

    def __new__(cls, device: Any = "cpu") -> "_Generator":
        return super().__new__(cls)

    def __init__(self, device: Any = "cpu") -> None:
        self._device = torch.device(device)

    @property
    def device(self) -> torch.device:
        return self._device


def _resize_storage(storage: UntypedStorage, size: int) -> UntypedStorage:
    torch._C.StorageBase.resize_(storage, size)
    if hasattr(storage, "allocation"):
        storage.allocation.resize(size)
    return storage


def _serial_loader(resolve: Any, **_: Any) -> Any:
    return filesystem._SerialCpuLoader(resolve)


def _returning(value: Any) -> Any:
    return lambda *_, **__: value
