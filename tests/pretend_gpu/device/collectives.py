"""Runs NCCL's process groups over gloo. Like NCCL's own, they refuse host tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_map_only

from .state import Gpu, bare_torch, caller, on_gpu, require_memory, tensors_in

_NCCL_ARGUMENTS = ("device_id", "pg_options")


@contextmanager
def nccl_over_gloo(gpu: Gpu) -> Iterator[None]:
    join = dist.init_process_group
    make_group = dist.new_group
    wait_for_work = dist.Work.wait
    object_device = distributed_c10d._get_object_coll_device

    def is_nccl(group: Any) -> bool:
        return (group or dist.group.WORLD).group_name in gpu.nccl_groups

    def init_process_group(backend: str | None = None, *args: Any, **kwargs: Any) -> None:
        join("gloo", *args, **_for_gloo(kwargs))
        has_values = gpu.backing.type != "meta"  # Pickled objects could not pass through meta tensors.
        gpu.nccl_groups = {dist.group.WORLD.group_name} if backend == "nccl" and has_values else set()

    def new_group(ranks: Any = None, timeout: Any = None, backend: str | None = None, **kwargs: Any) -> Any:
        group = make_group(ranks, timeout, **_for_gloo(kwargs))  # It has the backend of the default group.
        if isinstance(group, dist.ProcessGroup) and (backend == "nccl" or (backend is None and is_nccl(None))):
            gpu.nccl_groups.add(group.group_name)
        return group

    def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
        with bare_torch():  # gloo finishes a reduce-scatter here, with a copy that NCCL does not make.
            return wait_for_work(work, *args, **kwargs)

    def device_for_objects(group: Any = None) -> Any:
        return "cuda" if is_nccl(group) else object_device(group)

    with (
        patch.object(dist.Work, "wait", wait),
        patch.object(dist, "init_process_group", init_process_group),
        patch.object(dist, "new_group", new_group),
        patch.object(distributed_c10d, "_get_object_coll_device", device_for_objects),
    ):
        yield


def run_collective(gpu: Gpu, func: Any, args: Any, kwargs: Any) -> Any:
    tensors = tensors_in(args)
    boxed_group = next(argument for argument in args if isinstance(argument, torch.ScriptObject))
    is_nccl = dist.ProcessGroup.unbox(boxed_group).group_name in gpu.nccl_groups
    if is_nccl and func.overloadpacket is not torch.ops.c10d.barrier and not all(map(on_gpu, tensors)):
        raise RuntimeError(f"No backend type associated with device type cpu ({func} at {caller()})")
    require_memory(tensors, func)
    gpu.kernels[func._schema.name] += 1
    gpu.on_kernel(func, args, tensors, [])
    if any(tensor.is_meta for tensor in tensors):
        args = tree_map_only(Tensor, lambda tensor: torch.empty(0, dtype=tensor.dtype), args)
    return func(*args, **kwargs)


def _for_gloo(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in _NCCL_ARGUMENTS}
