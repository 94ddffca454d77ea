"""Lets Megatron-Core run on a CPU, over gloo. None of this is used where there is a GPU."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from megatron.core.tensor_parallel import random as megatron_random
from torch.overrides import TorchFunctionMode

_CPU = torch.device("cpu")
# Each entry is a module, the name of a CUDA function in it, and what that function's stub returns.
_STUBS: list[tuple[Any, str, Any]] = [
    (torch.cuda, "current_device", _CPU),
    (torch.cuda, "current_stream", None),
    (torch.cuda, "synchronize", None),
    # Activation recompute saves and restores the GPU's random state. These models have no dropout.
    (megatron_random, "_get_cuda_rng_state", None),
    (megatron_random, "_set_cuda_rng_state", None),
]


class _CudaToCpu(TorchFunctionMode):
    """Keeps tensors on the CPU, although Megatron names CUDA when it makes, moves and type-checks them."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("device") == "cuda":
            return func(*args, **(kwargs | {"device": _CPU}))
        if func is torch.Tensor.cuda:
            return args[0]
        result = func(*args, **kwargs)
        if func is torch.Tensor.type and type(result) is str:
            return result.replace("torch.", "torch.cuda.")
        return result


@contextmanager
def megatron_device() -> Iterator[None]:
    """Makes Megatron use the CPU inside the block, if there is no GPU.

    Enter it around each call: a torch function mode belongs to one thread, and tasks may run on any.
    """
    with ExitStack() as stack:
        if not torch.cuda.is_available():
            for owner, name, value in _STUBS:
                stack.enter_context(patch.object(owner, name, lambda *_, value=value, **__: value))
            stack.enter_context(_CudaToCpu())
        yield
