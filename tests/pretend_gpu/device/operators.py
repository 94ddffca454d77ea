"""Applies CUDA's rules to each operator, below autograd, and marks its results as being on the pretend GPU."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .collectives import run_collective
from .grouped import grouped_product
from .state import Gpu, bare_torch, caller, is_pinned, on_gpu, require_memory, storage_of, tensors_in

aten = torch.ops.aten
_TOUCH_NO_VALUES = {aten.set_, aten._has_compatible_shallow_copy_type, aten.is_same_size, aten.expand_as, aten.view_as}
_TAKE_HOST_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_REFUSE_HOST_SCALARS = {aten.stack, aten._fused_adam_, aten._fused_adamw_}
_READ_A_VALUE = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal}
_SIZED_BY_VALUES = {aten.nonzero, aten.masked_select, aten._unique2, aten.unique_consecutive, aten.bincount}
_WIDEN_THEIR_RESULT = {aten.mm.dtype, aten.addmm.dtype_out}


class Operators(TorchDispatchMode):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if not self.gpu.present or func.overloadpacket in _TOUCH_NO_VALUES:
                return func(*args, **kwargs)
            if func.namespace == "c10d":
                return run_collective(self.gpu, func, args, kwargs)
            return self._run(func, args, kwargs)

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        inputs = tensors_in((*args, *kwargs.values()))
        on_device = [tensor for tensor in inputs if on_gpu(tensor)]
        if not (on_device or self._puts_on_gpu(inputs)):
            return func(*args, **kwargs)
        if not func.is_view:
            require_memory(on_device, func)
        if func.overloadpacket in (aten.copy_, aten._foreach_copy_):
            self._copy(*args, **kwargs)
            self._record(func, args, inputs, tensors_in(args[:1]))
            return args[0] if func.overloadpacket is aten.copy_ else None
        if on_device and len(on_device) < len(inputs):
            _check_mixed_devices(func, args, kwargs, inputs)
        if _waits(func, args, kwargs):
            self.gpu.wait(func.overloadpacket.__name__)
            if func.overloadpacket in _READ_A_VALUE and args[0].is_meta:
                return torch.ones((), dtype=args[0].dtype).item()
        if func.overloadpacket is aten.histc:  # Only CUDA's kernel takes integers.
            result = func(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
        elif func.overloadpacket is aten._grouped_mm:
            result = grouped_product(self.gpu, *args)
        elif func in _WIDEN_THEIR_RESULT:
            result = _widened_product(func, *args, **kwargs)
        else:
            result = func(*args, **kwargs)
        outputs = tensors_in([result])
        if self.gpu.placement.asked is not False:
            for tensor in outputs:
                self.gpu.hold(storage_of(tensor))
        self._record(func, args, inputs, outputs)
        return result

    def _puts_on_gpu(self, host_inputs: list[Tensor]) -> bool:
        """Says whether an operator with no input on the GPU makes its result there."""
        placement = self.gpu.placement
        if placement.asked is not None:
            return placement.asked
        if host_inputs:
            return False
        if placement.implied is not None:
            return placement.implied
        return torch._C._current_autograd_node() is not None  # Megatron calls autograd's engine directly.

    def _copy(self, targets: Any, sources: Any, non_blocking: bool = False) -> None:
        for target, source in zip(tensors_in([targets]), tensors_in([sources]), strict=True):
            uploads = on_gpu(target) and not on_gpu(source)
            downloads = on_gpu(source) and not on_gpu(target)
            if downloads and source.is_meta and non_blocking and target.dtype == torch.uint8:
                continue  # The bytes of an offload mean nothing here, and would fill this machine's memory.
            if downloads and source.is_meta:
                source = torch.ones((), dtype=source.dtype)
            if downloads and non_blocking and is_pinned(target):
                with bare_torch():
                    self.gpu.start_download(target.detach(), source.detach().clone())
                continue
            if downloads or (uploads and source.dim() and not non_blocking):
                self.gpu.wait("copy")
            elif uploads and is_pinned(source):  # The device does its copies in order.
                self.gpu.finish_downloads()
            target.copy_(source)

    def _record(self, func: Any, args: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self.gpu.kernels[func._schema.name] += 1
        self.gpu.on_kernel(func, args, inputs, outputs)


def _widened_product(func: Any, *args: Any, out: Tensor | None = None) -> Tensor:
    """Multiplies with `out_dtype`, which only CUDA's kernels take."""
    *addends, left, right, dtype = args
    if left.dtype != right.dtype or dtype not in (left.dtype, torch.float32):
        raise RuntimeError(f"out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs ({func})")
    product = sum(addends, left.float() @ right.float()).to(dtype)
    return product if out is None else out.copy_(product)


def _check_mixed_devices(func: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> None:
    """Raises unless CUDA accepts each host tensor here: as an index, or as a scalar that is only read."""
    operator = func.overloadpacket
    if operator in _TAKE_HOST_INDICES:
        if not on_gpu(args[0]):
            raise RuntimeError(
                f"indices should be either on cpu or on the same device as the indexed tensor (cpu) ({caller()})"
            )
        inputs = tensors_in(args[2:])
    written = tensors_in([args[0], kwargs.get("out")]) if func._schema.is_mutable else []
    for tensor in inputs:
        is_scalar = tensor.dim() == 0 and operator not in _REFUSE_HOST_SCALARS
        is_read_only = not any(tensor is target for target in written)
        if not on_gpu(tensor) and tensor.shape != (0,) and not (is_scalar and is_read_only):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu! "
                f"({func} at {caller()})"
            )


def _waits(func: Any, args: Any, kwargs: Any) -> bool:
    """Says whether the host must wait for this operator's values, or for the size of its result."""
    operator = func.overloadpacket
    if operator is aten.repeat_interleave:
        return kwargs.get("output_size") is None
    if operator is aten.index:
        return any(index.dtype == torch.bool or not on_gpu(index) for index in tensors_in(args[1]))
    return operator in _READ_A_VALUE or operator in _SIZED_BY_VALUES
