"""How weights get from the trainer to the generator. A transfer over NCCL would be a third class here."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import psutil

from rl_core.errors import BadInput
from rl_core.generator.protocol import Weights
from rl_core.model.files import TensorFolder, write_description
from rl_core.model.source import ModelSpec
from rl_core.system.files import atomic
from rl_core.trainer.protocol import Trainer

if TYPE_CHECKING:
    from rl_core.trainer.megatron import MegatronTrainer

SHARED_MEMORY = Path("/dev/shm")


class WeightTransfer(Protocol):
    def publish(self, version: int) -> Weights: ...

    def close(self) -> None: ...


class DirectTransfer:
    """Both engines are in this process, so tensors are copied from one to the other."""

    def __init__(self, trainer: "MegatronTrainer") -> None:
        self.trainer = trainer

    def publish(self, version: int) -> Weights:
        return Weights(version, self.trainer.named_weights)

    def close(self) -> None:
        pass


class FolderTransfer:
    """Through a folder of this run's own, which never holds more than two versions."""

    def __init__(self, trainer: Trainer, model: ModelSpec, parent: Path) -> None:
        self.trainer, self.model = trainer, model
        self._published: list[Path] = []
        try:
            parent.mkdir(parents=True, exist_ok=True)
            self.folder = Path(tempfile.mkdtemp(prefix=f"winnow-weights-{os.getpid()}-", dir=parent))
        except OSError as error:
            raise BadInput(f"policy.generation.weights_dir: cannot write in {parent}: {error.strerror}.") from None
        self.folder.chmod(0o755)  # a server may run as another user

    def publish(self, version: int) -> Weights:
        while len(self._published) > 1:
            shutil.rmtree(self._published.pop(0))
        folder = self.folder / f"version-{version}"
        with atomic(folder, durable=False) as partial:
            self.trainer.publish(partial)
            write_description(self.model, partial)
        self._published.append(folder)
        return Weights(version, lambda: TensorFolder(folder).items(), folder)

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def shared_memory(needed_bytes: float) -> Path | None:
    """Shared memory, if this host has enough. First takes back what runs that were killed have left in it."""
    if not SHARED_MEMORY.is_dir():
        return None
    own = SHARED_MEMORY / f"winnow-{os.getuid()}-{Path('/proc/self/ns/pid').stat().st_ino}"  # containers may share it
    for folder in own.glob("winnow-weights-*-*"):
        if not psutil.pid_exists(int(folder.name.split("-")[2])):
            shutil.rmtree(folder, ignore_errors=True)
    return own if shutil.disk_usage(SHARED_MEMORY).free > 1.1 * needed_bytes else None
