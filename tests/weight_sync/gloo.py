"""Lets vLLM's own NCCL engines, on both sides, run on a CPU: gloo carries the buckets, and streams do nothing."""

from contextlib import nullcontext
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist


class GlooCommunicator:
    """Has the interface of vLLM's `PyNcclCommunicator`, and meets its peers at the same store."""

    disabled = False
    device = torch.device("cpu")

    def __init__(self, group, device):
        self.rank = group.rank
        self.store = dist.PrefixStore("gloo", group.store)
        self.gloo = dist.ProcessGroupGloo(self.store, group.rank, group.world_size, timedelta(hours=1))

    def broadcast(self, tensor, src):
        self.gloo.broadcast(tensor, src).wait()

    def destroy(self):
        del self.gloo


class Idle:
    """A stream or an event. Every method does nothing, because work on a CPU is done when its call returns."""

    def __init__(self, *_, **__):
        pass

    def __getattr__(self, name):
        return lambda *_, **__: None


class TorchWithIdleStreams:
    Event = Idle
    cuda = SimpleNamespace(Stream=Idle, current_stream=Idle, stream=lambda _: nullcontext())
    accelerator = SimpleNamespace(
        current_stream=Idle,
        current_device_index=lambda: 0,
        is_available=lambda: False,
        synchronize=Idle,
        empty_cache=Idle,
    )

    def __getattr__(self, name):
        return getattr(torch, name)


def install(communicator=GlooCommunicator, assign=setattr):
    from vllm.distributed.device_communicators import pynccl
    from vllm.distributed.weight_transfer import base, nccl_common, nccl_engine, packed_tensor

    for module in (base, nccl_common, nccl_engine, packed_tensor):
        assign(module, "torch", TorchWithIdleStreams())
    assign(pynccl, "PyNcclCommunicator", communicator)
    assign(torch.Tensor, "record_stream", lambda tensor, stream: None)
