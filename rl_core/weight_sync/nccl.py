"""Sends weights from the trainer's GPUs to those of vLLM's servers, without files."""

import asyncio
import threading
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from rl_core.errors import RunFailed, describe
from rl_core.generator.protocol import Checksums
from rl_core.generator.vllm.client import VllmGenerator
from rl_core.generator.vllm.inspection import ServerShape
from rl_core.trainer.protocol import Broadcast, Sender
from rl_core.trainer.ranks.remote import RemoteTrainer
from rl_core.weight_sync.transports import BUCKET_BYTES, expected_checksums

_OTHER_SIDE_SECONDS = 3


class NcclTransport:
    """Runs the trainer's broadcast and the servers' receiving at once, in an NCCL group that serves many syncs."""

    reads_trainer_gpus = True

    def __init__(self, trainer: RemoteTrainer, generator: VllmGenerator) -> None:
        self.trainer = trainer
        self.generator = generator
        self._senders: list[Sender] = []
        self._request: Broadcast | None = None
        self._receivers: list[tuple[str, int]] = []
        self._checksums: Checksums | None = None

    def prepare(self, version: int) -> None:
        if not self._senders:
            self._senders = self.trainer.describe_senders()
        self._checksums = expected_checksums(self.trainer, self.generator)

    async def transfer(self, version: int) -> Checksums | None:
        joining = {}
        if self._request is None or self.generator.receivers != self._receivers:
            if self._request:  # A server has left or restarted, so there must be a new group, at a new port.
                self._senders = await asyncio.to_thread(self.trainer.describe_senders)
            servers = self.generator.server_shapes
            self._receivers = self.generator.receivers
            self._request = plan_broadcast(self._senders, list(servers.values()))
            joining = join_requests(self._request, servers)
        abandoned = threading.Event()
        sending = asyncio.create_task(asyncio.to_thread(self.trainer.broadcast, self._request, abandoned))
        receiving = asyncio.create_task(self.generator.receive_weights(joining, update_requests(self._request)))
        try:
            await _both_sides(version, sending, receiving)
        finally:
            abandoned.set()  # Cancelling a task does not end its thread.
            sending.cancel()
            receiving.cancel()
        return self._checksums

    def close(self) -> None:
        """Does nothing. The ranks leave the group when they end, and a server leaves it when it joins another."""


def plan_broadcast(senders: list[Sender], servers: list[ServerShape]) -> Broadcast:
    """Plans a group in which the senders come first, in the order of their stages, and then each server's workers."""
    first, *_ = senders
    assert first.rendezvous
    host, port = first.rendezvous
    return Broadcast(
        host=host,
        port=port,
        group_size=len(senders) + sum(server.workers for server in servers),
        stages=[sender.tensors for sender in senders],
        bucket_bytes=BUCKET_BYTES,
    )


def join_requests(request: Broadcast, servers: Mapping[str, ServerShape]) -> dict[str, dict[str, Any]]:
    """Returns vLLM's `init_info` for each server. They differ in the group rank of the server's first worker."""
    common = {
        "master_address": request.host,
        "master_port": request.port,
        "world_size": request.group_size,
        "packed": True,
        "packed_buffer_size_bytes": request.bucket_bytes,
    }
    offsets = accumulate((server.workers for server in servers.values()), initial=len(request.stages))
    return {url: common | {"rank_offset": offset} for url, offset in zip(servers, offsets, strict=False)}


def update_requests(request: Broadcast) -> list[dict[str, Any]]:
    """Returns vLLM's `update_info` for each stage's turn. The workers work out the buckets from it."""
    return [
        {
            "src": stage,
            "names": [tensor.name for tensor in tensors],
            "dtype_names": [tensor.dtype for tensor in tensors],
            "shapes": [tensor.shape for tensor in tensors],
        }
        for stage, tensors in enumerate(request.stages)
    ]


async def _both_sides(version: int, *sides: asyncio.Task[Any]) -> None:
    """Waits until both sides have finished, or one has failed. The other may then wait in NCCL for ever."""
    await asyncio.wait(sides, return_when=asyncio.FIRST_EXCEPTION)
    # The first error may only be the effect of the other side's, so that side gets a moment to report.
    await asyncio.wait(sides, timeout=_OTHER_SIDE_SECONDS)
    errors = [side.exception() for side in sides if side.done()]
    if causes := [describe(error) for error in errors if error]:
        raise RunFailed("\n".join([f"Weight sync {version} failed.", *causes]))
