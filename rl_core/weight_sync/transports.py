"""The ways in which weights get from the trainer to the generator. A transport drives both sides of the exchange."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import psutil
from torch import Tensor

from rl_core.errors import BadInput
from rl_core.generator.protocol import ChecksumRequest, Checksums, Generator
from rl_core.generator.vllm.checksums import for_sharding, predict_checksums
from rl_core.generator.vllm.client import VllmGenerator
from rl_core.model.families.family import OUTPUT_MODULE
from rl_core.model.files import TensorFolder, write_index, write_tensors
from rl_core.model.naming import locate
from rl_core.model.portable import write_configs
from rl_core.model.source import ModelSpec
from rl_core.model.vllm_form import in_vllm_form
from rl_core.system.files import atomic

if TYPE_CHECKING:
    from rl_core.generator.embedded.engine import EmbeddedGenerator
    from rl_core.trainer.megatron import MegatronTrainer

SHARED_MEMORY = Path("/dev/shm")
BUCKET_BYTES = 2**28
"""Without files, weights travel in buckets of this size. A larger tensor spans buckets."""


class WeightTransport(Protocol):
    reads_trainer_gpus: bool
    """The trainer's weights must stay on its GPUs during `transfer`."""

    def prepare(self, version: int) -> None:
        """Does the work that needs only the trainer. Rollouts may go on meanwhile, and the trainer has its GPUs."""

    async def transfer(self, version: int) -> Checksums | None:
        """Puts the weights into the paused generator, and returns the checksums that it must then report.

        Both engines may work at once here. It returns None if it has checked each tensor itself.
        """

    def close(self) -> None: ...


class Publisher(Protocol):
    """Whatever can write its weights into a folder, as a trainer does."""

    def publish(self, folder: Path) -> None: ...

    def publish_for_vllm(self, folder: Path) -> None: ...

    def checksums(self, request: ChecksumRequest) -> dict[str, str]: ...


def expected_checksums(trainer: Publisher, generator: Generator) -> Checksums | None:
    """Has the trainer work out what each server must report. It reads its own weights, and not what was sent."""
    request = generator.wanted_checksums
    return partial(for_sharding, trainer.checksums(request)) if request.shardings else None


class UntrainedWeights:
    """Publishes a model's own weights, for servers that were started with others."""

    def __init__(self, model: ModelSpec) -> None:
        self.model = model

    def publish(self, folder: Path) -> None:
        folder.mkdir()
        write_tensors(self._tensors(), folder, "model")

    def publish_for_vllm(self, folder: Path) -> None:
        folder.mkdir()
        write_tensors(in_vllm_form(self._tensors(), self.model), folder, "model")

    def checksums(self, request: ChecksumRequest) -> dict[str, str]:
        return predict_checksums(in_vllm_form(self._tensors(), self.model), self.model, request)

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        config = self.model.config
        tensors = TensorFolder(self.model.folder)
        for name in sorted(tensors):  # A module's tensors then follow one another, whichever files they are in.
            place = locate(self.model.family, config, name)
            if place and not (config.tie_word_embeddings and place.rule.megatron == OUTPUT_MODULE):
                yield name, tensors[name] if place.rule.float32 else tensors[name].to(self.model.dtype)


class DirectTransport:
    """Copies each tensor from the trainer to the generator, when both are in this process."""

    reads_trainer_gpus = True

    def __init__(self, trainer: "MegatronTrainer", generator: "EmbeddedGenerator") -> None:
        self.trainer = trainer
        self.generator = generator

    def prepare(self, version: int) -> None:
        pass

    async def transfer(self, version: int) -> None:
        await self.generator.load_tensors(self.trainer.named_weights())

    def close(self) -> None:
        pass


class FolderTransport:
    """Passes the weights through a folder of this run's own, which never holds more than two versions."""

    reads_trainer_gpus = False

    def __init__(self, trainer: Publisher, generator: Generator, model: ModelSpec, parent: Path) -> None:
        self.trainer = trainer
        self.generator = generator
        self.model = model
        self._published: list[Path] = []
        self._checksums: Checksums | None = None
        self.folder = make_weights_folder(parent)

    def prepare(self, version: int) -> None:
        while len(self._published) > 1:
            shutil.rmtree(self._published.pop(0))
        with atomic(self._folder_of(version), durable=False) as unfinished:
            if isinstance(self.generator, VllmGenerator):
                self.trainer.publish_for_vllm(unfinished)
            else:
                self.trainer.publish(unfinished)
            write_index(unfinished)
            write_configs(self.model, unfinished)
        self._published.append(self._folder_of(version))
        self._checksums = expected_checksums(self.trainer, self.generator)

    async def transfer(self, version: int) -> Checksums | None:
        await self.generator.load_folder(self._folder_of(version))
        return self._checksums

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _folder_of(self, version: int) -> Path:
        return self.folder / f"version-{version}"


def make_weights_folder(parent: Path) -> Path:
    try:
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"winnow-weights-{os.getpid()}-", dir=parent))
    except OSError as error:
        raise BadInput(f"policy.generation.weights_dir: cannot write in {parent}: {error.strerror}.") from None
    folder.chmod(0o755)  # A server may run as another user.
    return folder


def shared_memory_folder(needed_bytes: float) -> Path | None:
    """Returns a folder in shared memory, if this host has enough. It first deletes what killed runs left there."""
    if not SHARED_MEMORY.is_dir():
        return None
    # Containers may share this memory, and a process id means something only inside its own namespace.
    pid_namespace = Path("/proc/self/ns/pid").stat().st_ino
    parent = SHARED_MEMORY / f"winnow-{os.getuid()}-{pid_namespace}"
    for folder in parent.glob("winnow-weights-*-*"):
        owner_pid = int(folder.name.split("-")[2])
        if not psutil.pid_exists(owner_pid):
            shutil.rmtree(folder, ignore_errors=True)
    return parent if shutil.disk_usage(SHARED_MEMORY).free > 1.1 * needed_bytes else None
