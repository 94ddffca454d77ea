"""Answers Python's questions about a tensor's device, and handles the calls that name a device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from .state import CUDA, Gpu, bare_torch, is_pinned, on_gpu, pin, tensors_in

_ANSWERS = {
    Tensor.device.__get__: CUDA,
    Tensor.is_cuda.__get__: True,
    Tensor.is_cpu.__get__: False,
    Tensor.is_meta.__get__: False,
    Tensor.get_device: 0,
}
_MOVES = {Tensor.to, Tensor.cuda, Tensor.cpu, Tensor.type_as}
_FROM_VALUES = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


class Functions(TorchFunctionMode):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.gpu.present:
            return func(*args, **kwargs)
        if func in _ANSWERS:
            return _ANSWERS[func] if on_gpu(args[0]) else func(*args)
        if func in _MOVES:
            return self._move(func, *args, **kwargs)
        if func is Tensor.is_pinned:
            return is_pinned(args[0])
        if func is Tensor.pin_memory:
            return _pinned(args[0], copy=not is_pinned(args[0]))
        if func is Tensor.record_stream:
            return None
        if kwargs.get("pin_memory"):
            return _pinned(self.__torch_function__(func, types, args, kwargs | {"pin_memory": False}), copy=False)
        if args and isinstance(args[0], Tensor) and on_gpu(args[0]):
            if func in (Tensor.numpy, Tensor.__array__) and not kwargs.get("force"):
                raise TypeError(
                    "can't convert cuda:0 device type tensor to numpy. "
                    "Use Tensor.cpu() to copy the tensor to host memory first."
                )
            if func in (Tensor.numpy, Tensor.tolist):
                return func(self._move(Tensor.cpu, args[0].detach()))
            if func is Tensor.type and len(args) == 1 and not kwargs:
                return torch.empty(0, dtype=args[0].dtype).type().replace("torch.", "torch.cuda.")
        return self._place(func, args, kwargs)

    def _place(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs a function, and tells the operators below it where their results belong."""
        device = kwargs.get("device")
        if device is None and func in _device._device_constructors():
            device = _device.CURRENT_DEVICE
        if device is None and func is Tensor.new_tensor and on_gpu(args[0]):
            device = CUDA
        if device is None or func is torch._C._nn._parse_to:
            implied = any(map(on_gpu, tensors_in((*args, *kwargs.values()))))
            return _placed(self.gpu, None, implied, func, *args, **kwargs)
        to_gpu = _names_gpu(device)
        if func in _FROM_VALUES and isinstance(args[-1], Tensor):
            source = args[-1].detach() if func is torch.tensor else args[-1]
            return self._move(Tensor.to, source, device, kwargs.get("dtype"), copy=func is torch.tensor)
        if func in _FROM_VALUES and to_gpu:
            values = _placed(self.gpu, False, False, func, *args, **kwargs | {"device": "cpu"})
            return self._move(Tensor.cuda, values.detach()).requires_grad_(kwargs.get("requires_grad", False))
        if to_gpu:
            _check_generator(kwargs.get("generator"))
            kwargs = kwargs | {"device": self.gpu.backing}
        return _placed(self.gpu, to_gpu, to_gpu, func, *args, **kwargs)

    def _move(self, func: Any, tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
        to_gpu = func is Tensor.cuda
        dtype = None
        non_blocking = kwargs.get("non_blocking", False)
        if func in (Tensor.to, Tensor.type_as) and args and isinstance(args[0], Tensor):
            to_gpu = on_gpu(args[0])
            dtype = args[0].dtype
        elif func is Tensor.to:
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            if device is not None and device.type == "meta":
                return _placed(self.gpu, False, False, func, tensor, *args, **kwargs)
            to_gpu = on_gpu(tensor) if device is None else _names_gpu(device)
        if to_gpu == on_gpu(tensor):
            layout = kwargs.get("memory_format", torch.preserve_format)
            return tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout)
        return _Transfer.apply(tensor, self.gpu, dtype or tensor.dtype, non_blocking)


class _Transfer(torch.autograd.Function):
    """Copies a tensor to the other device, and its gradient back."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, gpu: Gpu, dtype: torch.dtype, non_blocking: bool) -> Tensor:
        context.way_back = (gpu, tensor.dtype, False)
        with torch._C.DisableTorchFunction():
            to_gpu = not on_gpu(tensor)
            device = gpu.backing if to_gpu else "cpu"
            target = _placed(gpu, to_gpu, to_gpu, torch.empty_like, tensor, dtype=dtype, device=device)
            if non_blocking and not to_gpu:  # CUDA pins the result, whose values arrive later.
                pin(target).fill_(torch.nan if target.is_floating_point() else 0)
            return target.copy_(tensor, non_blocking)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Transfer.apply(gradient, *context.way_back), None, None, None


def _placed(gpu: Gpu, asked: bool | None, implied: bool, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    placement = gpu.placement
    before = (placement.asked, placement.implied)
    placement.asked = asked
    placement.implied = implied
    try:
        return func(*args, **kwargs)
    finally:
        placement.asked, placement.implied = before


def _pinned(tensor: Tensor, *, copy: bool) -> Tensor:
    if on_gpu(tensor):
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    with bare_torch():
        return pin(tensor.clone() if copy else tensor)


def _names_gpu(device: Any) -> bool:
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _check_generator(generator: torch.Generator | None) -> None:
    if generator is not None and generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
