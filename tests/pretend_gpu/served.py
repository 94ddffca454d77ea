"""A run's engines on the pretend GPU: the real trainer and IPC transport, and a worker that loads but cannot sample."""

from collections import Counter
from contextlib import closing, contextmanager
from types import SimpleNamespace

import torch

from rl_core.cluster.event_loop import EventLoop
from rl_core.generator.protocol import ChecksumRequest, Generator, Sharding
from rl_core.run.engines import Engines
from rl_core.vllm_plugin.buckets import Unpacker
from rl_core.vllm_plugin.shared_buffer import open_buffer, place_of
from rl_core.weight_sync.ipc import IpcTransport
from tests.pretend_gpu.device import on_gpu

DEVICE = torch.device("cuda", 0)


class Worker(Generator):
    """Opens the trainer's buffer and unpacks each bucket, as the extension in vLLM's worker does."""

    wanted_checksums = ChecksumRequest(shardings=(Sharding(),), kinds=("fingerprint",))

    def __init__(self, load):
        super().__init__()
        self.load = load
        self.calls = Counter()
        self.checksums = None

    async def receive_updates(self, offer, updates):
        buffer = open_buffer(offer["buffers"][place_of(DEVICE)], DEVICE)
        unpacker = Unpacker(offer["tensors"], DEVICE)
        async for _ in updates:
            self.calls["bucket"] += 1
            self.load(unpacker.take(buffer))

    async def sleep(self):
        self.calls["sleep"] += 1

    async def _verify(self, version, checksums):
        self.checksums = checksums(Sharding())

    async def load_folder(self, folder):
        raise AssertionError("IPC needs no folder.")

    async def _generate(self, request):
        raise AssertionError("This worker has no model.")


@contextmanager
def engines_of(trainer, layout, load=lambda tensors: None):
    worker = Worker(load)
    with closing(EventLoop()) as loop:
        yield Engines(SimpleNamespace(layout=layout), None, loop, trainer, worker, IpcTransport(trainer, worker))


def watch_downloads(gpu):
    """Returns a list that gets the size of each copy from the GPU to the host."""
    sizes = []

    def note(kernel, arguments, inputs, outputs):
        if kernel is torch.ops.aten.copy_.default and on_gpu(arguments[1]) and not on_gpu(arguments[0]):
            sizes.append(arguments[0].nbytes)

    gpu.on_kernel = note
    return sizes
