"""Shows the weights to vLLM's workers on the trainer's own devices, a bucket at a time.

A worker can open only a buffer on its own device, and needs whole tensors. So every rank gets every tensor.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from rl_core.model.vllm_form import in_vllm_form
from rl_core.trainer.protocol import BucketOffer
from rl_core.trainer.state.weights import Weight, WeightMap, is_first_in_stage
from rl_core.vllm_plugin.buckets import describe_tensor, fill_buckets, size_of
from rl_core.vllm_plugin.fingerprints import as_bytes
from rl_core.vllm_plugin.shared_buffer import SharedBuffer, place_of


class Buckets:
    """All ranks must make it, and call `fill`, together."""

    def __init__(self, weights: WeightMap, device: torch.device, bucket_bytes: int) -> None:
        self.weights = weights
        self.device = device
        self._buffer = SharedBuffer(bucket_bytes, device)
        self._filling: Iterator[None] = iter(())
        own = {
            "place": place_of(device),
            "handle": self._buffer.handle,
            "stage": parallel_state.get_pipeline_model_parallel_rank(),
            "is_sender": is_first_in_stage(),
            "weights": [[describe_tensor(*named) for named in self._export(weight)] for weight in weights.weights],
        }
        ranks: list[Any] = [own] * dist.get_world_size()
        if len(ranks) > 1:
            dist.all_gather_object(ranks, own)
        self._senders = {number: rank for number, rank in enumerate(ranks) if rank["is_sender"]}
        self.offer = BucketOffer(
            tensors=[tensor for rank in self._senders.values() for weight in rank["weights"] for tensor in weight],
            buffers={rank["place"]: rank["handle"] for rank in ranks},
        )

    def fill(self, number: int) -> None:
        """Puts the next bucket into the buffer. Number 0 begins again, with the weights as they are now."""
        if number == 0:
            self._filling = fill_buckets(self._all_tensors(), self._buffer.bytes)
        next(self._filling, None)
        torch.cuda.synchronize()

    def _all_tensors(self) -> Iterator[Tensor]:
        stage = parallel_state.get_pipeline_model_parallel_rank()
        for source, sender in self._senders.items():
            for number, descriptions in enumerate(sender["weights"]):
                exported = self._export(self.weights.weights[number]) if sender["stage"] == stage else []
                for index, description in enumerate(descriptions):
                    if exported:
                        data = as_bytes(exported[index][1])
                    else:
                        data = torch.empty(size_of(description), dtype=torch.uint8, device=self.device)
                    if dist.get_world_size() > 1:
                        dist.broadcast(data, source)
                    yield data

    def _export(self, weight: Weight) -> list[tuple[str, Tensor]]:
        """All ranks of the stage take part, and only its first gets the tensors."""
        tensors = self.weights.export_one(weight, self.weights.current(weight, False))
        return list(in_vllm_form(tensors, self.weights.model))
