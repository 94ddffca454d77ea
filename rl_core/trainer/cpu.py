"""All that Megatron-Core needs to run on a CPU, over gloo. None of it is used where there is a GPU."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from megatron.core.tensor_parallel import random as megatron_random
from torch.overrides import TorchFunctionMode

_CPU = torch.device("cpu")
_STAND_INS: list[tuple[Any, str, Any]] = [
    (torch.cuda, "current_device", _CPU),
    (torch.cuda, "current_stream", None),
    (torch.cuda, "synchronize", None),
    # Activation recompute saves and restores the GPU's random state. These models have no dropout.
    (megatron_random, "_get_cuda_rng_state", None),
    (megatron_random, "_set_cuda_rng_state", None),
]


class _Redirect(TorchFunctionMode):
    """Megatron names CUDA outright when it makes, moves and type-checks tensors."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and kwargs.get("device") == "cuda":
            return func(*args, **kwargs | {"device": _CPU})
        if func is torch.Tensor.cuda:
            return args[0]
        result = func(*args, **kwargs or {})
        return result.replace("torch.", "torch.cuda.") if func is torch.Tensor.type and type(result) is str else result


@contextmanager
def megatron_device() -> Iterator[None]:
    """Enter it for each call: a torch function mode belongs to one thread, and tasks may run on any."""
    with ExitStack() as stack:
        if not torch.cuda.is_available():
            for owner, name, value in _STAND_INS:
                stack.enter_context(patch.object(owner, name, lambda *_, value=value, **__: value))
            stack.enter_context(_Redirect())
        yield
