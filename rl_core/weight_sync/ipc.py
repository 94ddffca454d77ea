"""Passes weights to vLLM's servers on the trainer's own GPUs, through a buffer that both sides see."""

import asyncio
import math
from collections.abc import AsyncIterator

from rl_core.generator.protocol import Checksums
from rl_core.generator.vllm.client import VllmGenerator
from rl_core.trainer.protocol import BucketOffer, Trainer
from rl_core.vllm_plugin.buckets import size_of
from rl_core.weight_sync.transports import BUCKET_BYTES, expected_checksums


class IpcTransport:
    """The trainer fills a bucket, all servers load it, and then the trainer fills the next."""

    reads_trainer_gpus = True

    def __init__(self, trainer: Trainer, generator: VllmGenerator) -> None:
        self.trainer = trainer
        self.generator = generator
        self._offer: BucketOffer | None = None
        self._checksums: Checksums | None = None

    def prepare(self, version: int) -> None:
        self._offer = self._offer or self.trainer.open_buckets(BUCKET_BYTES)
        self._checksums = expected_checksums(self.trainer, self.generator)

    async def transfer(self, version: int) -> Checksums | None:
        assert self._offer
        count = math.ceil(sum(map(size_of, self._offer.tensors)) / BUCKET_BYTES)
        await self.generator.receive_updates(dict(self._offer), self._filled_buckets(count))
        return self._checksums

    def close(self) -> None:
        """Does nothing. The buffers end with the trainer."""

    async def _filled_buckets(self, count: int) -> AsyncIterator[dict[str, int]]:
        for number in range(count):
            await asyncio.to_thread(self.trainer.fill_bucket, number)
            yield {"number": number}
