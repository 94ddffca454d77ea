"""Sends this rank's weights straight to vLLM's workers, through vLLM's own NCCL engine.

The first rank of each pipeline stage is that stage's sender, and the stages take turns. The flow tells the servers what
to receive, so no rank calls a server.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from rl_core.cluster.children import free_port
from rl_core.errors import RunFailed, install_hint
from rl_core.trainer.protocol import Broadcast, Sender, TensorSpec
from rl_core.trainer.state.weights import WeightMap, is_first_in_stage
from rl_core.vllm_plugin.buckets import describe_tensor


class Broadcaster:
    def __init__(self, weights: WeightMap) -> None:
        self.weights = weights
        self._engine: Any = None
        self._joined: Broadcast | None = None

    def describe(self) -> Sender | None:
        """Returns what this rank will send, if anything. All ranks must call it together."""
        tensors = [TensorSpec(**describe_tensor(*named)) for named in self.weights.export_for_vllm()]
        if not is_first_in_stage():
            return None
        _import_vllm("nccl_engine")  # The import is slow and may fail, so it comes before any server waits.
        rendezvous = None
        if dist.get_rank() == 0:
            host = os.environ["MASTER_ADDR"]
            rendezvous = (host, free_port(host))
        stage = parallel_state.get_pipeline_model_parallel_rank()
        return Sender(stage=stage, tensors=tensors, rendezvous=rendezvous)

    def send(self, request: Broadcast) -> None:
        """Sends the weights. A new request also joins a new NCCL group."""
        if not is_first_in_stage():
            for _ in self.weights.export_for_vllm():  # The sender's peers must take part in each gather.
                pass
            return
        # Unless a stream has been chosen, vLLM moves this thread to a new one for good.
        with torch.cuda.stream(torch.cuda.current_stream()):
            if self._engine is None or request != self._joined:
                self.close()
                self._engine = self._join(request)
                self._joined = request
            self._engine.send_weights()

    def close(self) -> None:
        if self._engine is not None:
            self._engine.shutdown()
            self._engine = None

    def _join(self, request: Broadcast) -> Any:
        stage = parallel_state.get_pipeline_model_parallel_rank()
        return open_engine(request, stage, self.weights.export_for_vllm, client=_NoCalls())


def open_engine(
    request: Broadcast, stage: int, weights: Callable[[], Iterator[tuple[str, Tensor]]], client: Any
) -> Any:
    """Returns vLLM's engine for one stage's sender, once all senders and all of the servers' workers have joined."""
    nccl = _import_vllm("nccl_engine")
    metadata = [
        _import_vllm("base").ParamMeta(tensor.name, getattr(torch, tensor.dtype), tensor.shape, owners=(owner,))
        for owner, tensors in enumerate(request.stages)
        for tensor in tensors
    ]
    settings = nccl.NCCLTrainerInitInfo(
        rank=stage,
        master_address=request.host,
        master_port=request.port,
        world_size=request.group_size,
        packed=True,
        packed_buffer_size_bytes=request.bucket_bytes,
    )
    return nccl.NCCLTrainerWeightTransferEngine.trainer_init(settings, client=client, source=_Source(metadata, weights))


@dataclass(frozen=True)
class _Source:
    """Implements vLLM's `WeightSource`. It is no subclass, because this module must import without vLLM."""

    metadata: list[Any]
    iter_full: Callable[[], Iterator[tuple[str, Tensor]]]

    def implements_iter_full(self) -> bool:
        return True


class _NoCalls:
    """Implements vLLM's `VLLMWeightSyncClient` by doing nothing.

    The flow makes these calls. It hears a server's error at once, which a rank that waits in NCCL would not.
    """

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        pass

    def start_weight_update(self) -> None:
        pass

    def update_weights(self, update_info: dict[str, Any]) -> None:
        pass

    def finish_weight_update(self) -> None:
        pass


def _import_vllm(module: str) -> Any:
    try:
        return import_module(f"vllm.distributed.weight_transfer.{module}")
    except ImportError as error:
        raise RunFailed(
            f"weight_transport: nccl needs vLLM in the trainer's environment ({error}). {install_hint('vllm')}"
        ) from None
