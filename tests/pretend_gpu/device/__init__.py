"""A pretend GPU: CPU tensors, or meta tensors, whose storage is marked as being on `cuda:0`.

Code under `with pretend_gpu():` takes its CUDA branches, forward and backward, and gets CUDA's errors. The device
says nothing about compiled kernels, races between streams, NCCL itself or the caching allocator.

This package needs only torch and the standard library, and can be copied anywhere. It uses Triton if that is there.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import overrides
from torch.utils import _python_dispatch

from .collectives import nccl_over_gloo
from .flash import flash_attention
from .functions import Functions
from .interpreter import interpreted_triton
from .libraries import kernel_libraries
from .operators import Operators
from .runtime import cuda_runtime
from .state import Gpu, on_gpu

__all__ = ["Gpu", "on_gpu", "pretend_gpu"]


@contextmanager
def pretend_gpu(backing: str = "cpu", *, has_fla: bool = False) -> Iterator[Gpu]:
    """Gives this thread, and the threads that it starts, a GPU. With `backing="meta"` its tensors have no values.

    Import the code under test first, because some libraries remember at import whether there was a GPU.
    """
    gpu = Gpu(torch.device(backing))
    with ExitStack() as stack:
        stack.enter_context(cuda_runtime(gpu))
        stack.enter_context(nccl_over_gloo(gpu))
        stack.enter_context(flash_attention())
        stack.enter_context(kernel_libraries(gpu, has_fla=has_fla))
        stack.enter_context(interpreted_triton(gpu))
        stack.enter_context(_in_new_threads(gpu))
        stack.enter_context(_in_backward_passes(gpu))
        stack.callback(gpu.remove)
        stack.enter_context(Operators(gpu))
        stack.enter_context(Functions(gpu))
        yield gpu


def _in_new_threads(gpu: Gpu) -> AbstractContextManager[Any]:
    """Enters both modes in each new thread, because a mode belongs to one thread."""
    bootstrap = threading.Thread._bootstrap_inner

    def bootstrap_with_modes(thread: threading.Thread) -> None:
        # `with` would also set torch's process-wide flags, and the thread may outlive the device.
        _python_dispatch._push_mode(Operators(gpu))
        overrides._push_mode(Functions(gpu))
        try:
            bootstrap(thread)
        finally:
            overrides._pop_mode()
            _python_dispatch._pop_mode()

    return patch.object(threading.Thread, "_bootstrap_inner", bootstrap_with_modes)


def _in_backward_passes(gpu: Gpu) -> AbstractContextManager[Any]:
    """Enters the function mode again for a backward pass. Torch leaves a mode while that mode handles `backward`."""
    run_backward = torch.autograd._engine_run_backward

    def run_with_mode(*args: Any, **kwargs: Any) -> Any:
        with Functions(gpu):
            return run_backward(*args, **kwargs)

    return patch.object(torch.autograd, "_engine_run_backward", run_with_mode)
